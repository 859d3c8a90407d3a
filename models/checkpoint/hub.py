"""Fetch files from the Hugging Face Hub into its usual cache. A file already there costs no request."""

import contextlib
from pathlib import Path

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt, plain_text
from waferscale.models.checkpoint.files import INDEX_FILE, SINGLE_FILE, no_weights_error, shard_names

_OPTIONAL_FILES = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja")


def fetch_config(repo_id: str) -> Path:
    config = _fetch(repo_id, "config.json", revision=None)
    if config is None:
        gguf = any(name.lower().endswith(".gguf") for name in _file_names(repo_id))
        raise InputError(
            f"{repo_id} has no config.json{' (it holds a GGUF model)' if gguf else ''}. "
            "Name a repository with a checkpoint in the Hugging Face layout."
        )
    return config


def fetch_tokenizer(repo_id: str) -> Path:
    """A folder with those of the tokenizer's files that the repository has."""
    folder = fetch_config(repo_id).parent
    was_cached = (folder / "tokenizer.json").is_file()
    try:
        for name in (*_OPTIONAL_FILES, "tokenizer.json"):  # last, so that an interrupted download is resumed
            _fetch(repo_id, name, folder.name)
    except InputError:
        # The cache does not always know which optional files are absent, and a cached model must work offline.
        if not was_cached:
            raise
    return folder


def fetch_checkpoint(repo_id: str) -> Path:
    """A folder with the config and the safetensors files. Downloads show their progress on standard error."""
    # A snapshot's folder is named after its commit: asking for that keeps all the files of one revision.
    folder = fetch_config(repo_id).parent
    if not (folder / INDEX_FILE).is_file() and _fetch(repo_id, SINGLE_FILE, folder.name):
        return folder
    index = _fetch(repo_id, INDEX_FILE, folder.name)
    if index is None:
        raise no_weights_error(repo_id, _file_names(repo_id))
    for name in shard_names(index):
        if _fetch(repo_id, name, folder.name) is None:
            raise InputError(f"{repo_id} lacks the shard {excerpt(name)} that its index lists. Use another copy of it.")
    return folder


def _fetch(repo_id: str, name: str, revision: str | None) -> Path | None:
    """The cached file, or None if the repository has no such file."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    try:
        cached = hub.try_to_load_from_cache(repo_id, name, revision=revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        # A download retries a dead network for a long while; this request fails at once.
        # A missing file still goes on to the download, which notes its absence in the cache.
        with contextlib.suppress(EntryNotFoundError):
            url = hub.hf_hub_url(repo_id, name, revision=revision)
            hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hub.hf_hub_download(repo_id, name, revision=revision))
    except Exception as error:  # which HTTP library's errors come through depends on huggingface_hub's version
        absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        # A mirror may answer with a bare 404. Once the revision is known to exist, that can only mean the file.
        if absent or (revision and type(error) is HfHubHTTPError and _status(error) == 404):
            return None
        raise _explain(error, repo_id, name) from error


def _explain(error: Exception, repo_id: str, name: str) -> InputError:
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, HFValidationError, OfflineModeIsEnabled

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, HFValidationError):
        return InputError(f"{excerpt(repo_id)} is not a Hugging Face id, which looks like openai-community/gpt2.")
    if isinstance(error, GatedRepoError):
        return InputError(
            f"{repo_id} is gated. Accept its licence at https://huggingface.co/{repo_id}, then {log_in}. "
            "The built-in models (`waferscale list`) can be mapped without either."
        )
    status = _status(error)
    if status in (401, 403, 404):
        return InputError(
            f"{repo_id} was not found on the Hugging Face Hub, or is closed to you (HTTP {status} for {name}). "
            f"Check the spelling; for a private model, {log_in}."
        )
    if isinstance(error, OfflineModeIsEnabled):
        return InputError(f"{name} of {repo_id} is not in the cache. Unset HF_HUB_OFFLINE to download it.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return InputError(
            f"Cannot store {name} of {repo_id} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Set HF_HOME to a writable folder with room for it."
        )
    cause = f"HTTP {status}" if status else plain_text(str(error)).partition("\n")[0] or type(error).__name__
    return InputError(
        f"Cannot reach the Hugging Face Hub for {name} of {repo_id} ({cause}). "
        "Check the network and try again, or use a local folder or a built-in model (`waferscale list`)."
    )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _file_names(repo_id: str) -> list[str]:
    """Only sharpens a message, so a failure to list is no error."""
    import huggingface_hub as hub

    try:
        return hub.list_repo_files(repo_id)
    except Exception:
        return []
