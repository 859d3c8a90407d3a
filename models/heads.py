"""Embedding and reward models are a language model's layers without its LM head."""

import re
from dataclasses import replace

from waferscale.models.config import Config
from waferscale.models.ops import LMHead
from waferscale.models.spec import ModelSpec

_SCORER = re.compile(r"For(Sequence|Token)Classification$|RewardModel$")
_BACKBONE = re.compile(r"(?<!LMHead)(?<!LM)Model$")


def with_declared_head(spec: ModelSpec, config: Config) -> ModelSpec:
    """Replace the LM head with what the config's `architectures` has in its place."""
    head, classes = spec.ops[-1], config.texts("architectures")
    if not classes or not isinstance(head, LMHead):
        return spec
    if scorer := _SCORER.search(classes[0]):
        labels = len(config.section("id2label").values) or config.size("num_labels", 2 if scorer[1] else 1)
        head = replace(head, vocab=labels, tied_to=None, bias=scorer[1] == "Token")
        note = f"This is a reward model or a classifier: a head with {labels:,} output(s) replaces the LM head."
    elif _BACKBONE.search(classes[0]) and not head.tied_to:
        # A pass must end in a record for the host. One row of the embedding gives it, and adds no parameter.
        head = replace(head, vocab=1, tied_to=spec.ops[0].name, bias=False)
        note = "This is an embedding model, with no LM head. Sending its vector to the host is not timed."
    else:
        return spec
    return replace(spec, ops=(*spec.ops[:-1], head), executable=False, notes=(*spec.notes, note))
