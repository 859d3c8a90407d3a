import errno
import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from waferscale.common.errors import InputError
from waferscale.models.catalog import CATALOG
from waferscale.models.checkpoint.hub import fetch_checkpoint, fetch_config, fetch_tokenizer
from waferscale.models.load import load_model

REPO = "someone/tiny-fp8"
COMMIT = "ab" * 20
INDEX = "model.safetensors.index.json"


class FakeHub:
    """Stands in for the two calls that use the network, and fills a real cache folder."""

    def __init__(self, cache):
        self.root = cache / "models--someone--tiny-fp8"
        self.files = {"config.json": "{}"}
        self.failure = self.revision = None
        self.downloads = []

    def snapshot_download(self, repo_id, revision, allow_patterns):
        assert revision == (self.revision if "hf_quant_config.json" in allow_patterns[1:] else COMMIT)
        folder = self.root / "snapshots" / COMMIT
        if self.failure and folder.exists():
            return str(folder)  # The library falls back on whatever is cached.
        if self.failure:
            raise errors.LocalEntryNotFoundError("not cached") from self.failure
        folder.mkdir(parents=True, exist_ok=True)
        (self.root / "refs").mkdir(exist_ok=True)
        (self.root / "refs" / (self.revision or "main")).write_text(COMMIT)
        for name in allow_patterns:
            if name in self.files and not (folder / name).exists():
                (folder / name).write_text(self.files[name])
                self.downloads.append(name)
        return str(folder)

    def list_repo_files(self, repo_id, revision):
        assert (repo_id, revision) == (REPO, self.revision)
        if self.failure:
            raise self.failure
        return list(self.files)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for call in ("snapshot_download", "list_repo_files"):
        monkeypatch.setattr(huggingface_hub, call, getattr(fake, call))
    return fake


def http_error(kind, status):
    # The constructors differ between versions of the library.
    error = kind.__new__(kind)
    error.response = SimpleNamespace(status_code=status)
    return error


def index_of(*shards):
    return json.dumps({"weight_map": dict(zip("abc", shards, strict=False))})


def test_only_the_files_needed_are_downloaded(hub):
    hub.files |= dict.fromkeys(["model.safetensors", "pytorch_model.bin", "tokenizer.json", "model.onnx"], "")
    assert fetch_config(REPO).read_text() == "{}"
    assert hub.downloads == ["config.json"]
    assert fetch_tokenizer(REPO) == fetch_checkpoint(REPO) == fetch_config(REPO).parent
    assert hub.downloads == ["config.json", "tokenizer.json", "model.safetensors"]


def test_shards_follow_the_index_and_then_need_no_network(hub):
    hub.files |= {INDEX: index_of("1.safetensors", "2.safetensors", "1.safetensors"), "tokenizer.json": ""}
    hub.files |= dict.fromkeys(["1.safetensors", "2.safetensors", "consolidated.safetensors"], "")
    folders = fetch_checkpoint(REPO), fetch_tokenizer(REPO)
    assert hub.downloads == ["config.json", INDEX, "1.safetensors", "2.safetensors", "tokenizer.json"]
    hub.failure = ConnectionError("no route")
    assert (fetch_checkpoint(REPO), fetch_tokenizer(REPO)) == folders


@pytest.mark.parametrize("fetch", [fetch_checkpoint, lambda repo: fetch_tokenizer(repo, required=True)])
def test_a_cached_config_is_not_mistaken_for_the_rest(fetch, hub):
    fetch_config(REPO)
    hub.failure = ConnectionError("no route")
    with pytest.raises(InputError, match="Cannot reach"):
        fetch(REPO)


def test_a_cached_model_with_no_tokenizer_works_offline(hub):
    hub.files["model.safetensors"] = ""
    folder = fetch_checkpoint(REPO)
    hub.failure = errors.OfflineModeIsEnabled()
    assert fetch_tokenizer(REPO) == fetch_checkpoint(REPO) == folder


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (http_error(errors.GatedRepoError, 401), "gated. Accept its licence.*HF_TOKEN"),
        (http_error(errors.RepositoryNotFoundError, 401), "not found.*spelling"),
        (http_error(errors.HfHubHTTPError, 503), "HTTP 503.*try again"),
        (errors.OfflineModeIsEnabled(), "Unset HF_HUB_OFFLINE"),
        (TimeoutError(), "Cannot reach.*TimeoutError.*network"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left.*HF_HOME"),
    ],
)
def test_a_failure_says_what_to_do(failure, message, hub):
    hub.failure = failure
    with pytest.raises(InputError, match=message):
        fetch_config(REPO)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": ""}, "pickle"),
        ({}, "no weights.*--random-weights"),
        ({INDEX: index_of("gone.safetensors")}, "lacks the shard 'gone.safetensors'"),
        ({INDEX: index_of("../other.safetensors")}, "outside its folder"),
    ],
)
def test_a_repository_without_usable_weights(files, message, hub):
    hub.files |= files
    with pytest.raises(InputError, match=message):
        fetch_checkpoint(REPO)
    assert set(hub.downloads) <= {"config.json", INDEX}


FP8_BESIDE = json.dumps({"quantization": {"quant_algo": "FP8"}})


@pytest.mark.parametrize("given", [f"{REPO}@v1.0", f"https://huggingface.co/{REPO}/tree/v1.0"])
def test_a_revision_is_read_whole(given, hub):
    hub.revision = "v1.0"
    hub.files = {"config.json": json.dumps(CATALOG["llama-2-7b"].config), "hf_quant_config.json": FP8_BESIDE}
    hub.files["model.safetensors"] = ""
    model = load_model(given)
    assert (model.repo, model.spec.dtype) == (f"{REPO}@v1.0", "fp8 (modelopt)")
    assert (fetch_checkpoint(model.repo) / "model.safetensors").is_file()


def test_a_config_that_was_cached_alone_gets_its_quantisation_or_a_warning(hub):
    hub.files = {"config.json": json.dumps(CATALOG["llama-2-7b"].config)}
    fetch_config(REPO)
    hub.files["hf_quant_config.json"], hub.failure = FP8_BESIDE, ConnectionError("no route")
    assert "--dtype" in load_model(REPO).spec.warnings[0]
    hub.failure = None
    assert load_model(REPO).spec.dtype == "fp8 (modelopt)"


def test_a_gguf_repository_is_recognised(hub):
    hub.files = {"tiny-q4.gguf": ""}
    with pytest.raises(InputError, match=r"no config\.json.*GGUF"):
        fetch_config(REPO)


def test_a_malformed_id_is_refused(hub):
    with pytest.raises(InputError, match="not a Hugging Face id"):
        fetch_config("some one/tiny/model")
