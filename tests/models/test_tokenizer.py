import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waferscale.common.errors import InputError
from waferscale.models.checkpoint.tokenizer import TextStream, load_tokenizer

TOY = Path(__file__).parents[2] / "models" / "toy"
END = "<|endoftext|>"
TURNS = "{% for m in messages %}\n<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
ANSWER = "{% if add_generation_prompt %}{% generation %}<assistant>{% endgeneration %}{% endif %}"
ADDS_START = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": END, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {END: {"id": END, "ids": [0], "tokens": [END]}},
}


def tokenizer_with(folder, changes=None, **files):
    files["tokenizer"] = json.loads((TOY / "tokenizer.json").read_bytes()) | (changes or {})
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return load_tokenizer(folder)


def test_any_text_comes_back_whole_and_in_whole_characters():
    tokenizer = load_tokenizer(TOY)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
    def round_trip(text):
        ids, stream = tokenizer.encode(text), tokenizer.stream(tokenizer.encode("Zoë:"))
        assert tokenizer.decode(ids) == text
        assert "".join(map(stream.push, ids)) == text
        assert stream.finish() == ""

    round_trip()


def test_half_a_character_waits_until_the_end():
    tokenizer = load_tokenizer(TOY)
    stream = tokenizer.stream()
    assert [stream.push(token) for token in tokenizer.encode("a€€")[:-1]] == ["a", "", "", "€", "", ""]
    assert stream.finish() == "\ufffd"


def test_a_stream_keeps_the_space_that_a_decoder_strips_from_the_start():
    stream = TextStream(lambda ids: "".join([" the", " end"][i] for i in ids).lstrip(), [0])
    assert [stream.push(1), stream.push(0)] == [" end", " the"]


def test_special_tokens_are_spelt_out_and_padding_ids_are_silent():
    assert load_tokenizer(TOY).decode([0, 100_000]) == END


def test_a_prompt_is_never_truncated(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = tokenizer_with(tmp_path, {"truncation": truncation})
    assert tokenizer.decode(tokenizer.encode("A wafer is thin")) == "A wafer is thin"


def test_the_settings_name_the_end_token(tmp_path):
    assert tokenizer_with(tmp_path, tokenizer_config={"eos_token": {"content": END}}).eos_ids == (0,)


STRIPPING = {"content": "<|y|>", "special": True, "normalized": False, "rstrip": True}
LISTED = {"added_tokens_decoder": {"11": STRIPPING}, "pad_token": "<|x|>"}


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        (
            {"legacy": False, "additional_special_tokens": ["<|x|>", "<|y|>"]},
            [1, 6, 4, 7, 8, 3, 5, 2, 4, 10, 4, 11, 3, 5],
        ),
        ({"legacy": False, **LISTED}, [1, 6, 4, 7, 8, 3, 5, 2, 4, 10, 4, 11, 5]),
        ({"legacy": True, **LISTED}, [1, 9, 4, 7, 8, 3, 5, 2, 8, 10, 8, 11, 3, 5]),
    ],
)
def test_a_llama_2_style_chat_has_the_ids_of_apply_chat_template(settings, ids, tmp_path):
    """The ids are those of transformers 5.27.1 on the same files."""
    vocab = ["<unk>", "<s>", "</s>", "▁", "a", "b", "[", "]", "▁a", "▁[", "<|x|>"]
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    description = {
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        **dict.fromkeys(("pre_tokenizer", "post_processor", "decoder")),
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(vocab)}, "merges": ["▁ a", "▁ ["]},
    }
    template = "{{ bos_token }}[a] {{ messages[0].content }}{{ eos_token }}a<|x|>a<|y|> b"
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    assert tokenizer_with(tmp_path, description, tokenizer_config=config | settings).chat("a b") == ids


@pytest.mark.parametrize("place", ["settings", "list", "file"])
def test_chat_renders_the_template_and_adds_no_start_token_of_its_own(place, tmp_path):
    template = TURNS + ANSWER
    stored = {"settings": template, "list": [{"name": "default", "template": template}], "file": "superseded"}[place]
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(template)
    config = {"chat_template": stored, "eos_token": END}
    tokenizer = tokenizer_with(tmp_path, {"post_processor": ADDS_START}, tokenizer_config=config)
    assert tokenizer.decode(tokenizer.chat("{{ 1 }} é")) == "<user>{{ 1 }} é" + END + "<assistant>"
    assert tokenizer.decode(tokenizer.encode("raw")) == END + "raw"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template.*--chat"),
        ("{% if %}", "failed: Expected an expression"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for i in range(99999) %}{{ 'word ' * 99 }}{% endfor %}", "writes more than"),
    ],
)
def test_a_bad_template_is_refused(template, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tokenizer_with(tmp_path, tokenizer_config={"chat_template": template}).chat("Hello")


def test_a_template_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("waferscale.models.checkpoint.tokenizer._TEMPLATE_SECONDS", 0.5)
    template = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(InputError, match=r"more than 0\.5 seconds"):
        tokenizer_with(tmp_path, tokenizer_config={"chat_template": template}).chat("Hello")


def test_a_missing_tokenizer_is_none_and_a_broken_one_an_error(tmp_path):
    assert load_tokenizer(tmp_path) is None
    with pytest.raises(InputError, match=r"tokenizer\.json is not a valid tokenizer"):
        tokenizer_with(tmp_path, {"model": {"type": "Unheard"}})


def test_a_prompt_in_another_encoding_is_refused():
    with pytest.raises(InputError, match="UTF-8"):
        load_tokenizer(TOY).encode(b"caf\xe9".decode(errors="surrogateescape"))
