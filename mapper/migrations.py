"""Bring a saved mapping of an older format up to date, so that it means what it meant when it was written."""

from typing import Any


def from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Return the document in format 2. Its tables have been checked, but not its stages, and it is left unchanged."""
    options, model = dict(document["options"]), document["model"]
    # In format 1, `dtype` covered the embedding and the LM head too.
    if options.get("dtype") is not None:
        options["embedding_dtype"] = options["dtype"]
    # These keys were not read: every model had an LM head, and only `quantization_config` quantised it.
    unread = ("architectures", "compression_config", "quantization")
    config = {key: value for key, value in model["config"].items() if key not in unread}
    return {**document, "format": 2, "model": {**model, "config": config}, "options": options}
