from pathlib import Path

import pytest

from waferscale.models.checkpoint.reader import open_checkpoint
from waferscale.models.checkpoint.tokenizer import load_tokenizer
from waferscale.models.load import load_model
from waferscale.models.reference import logits

ROOT = Path(__file__).parents[2]
TOY = ROOT / "models" / "toy"
PARAGRAPHS = (ROOT / "scripts" / "toy_text.txt").read_text(encoding="utf-8").strip().split("\n\n")


@pytest.mark.parametrize("paragraph", PARAGRAPHS, ids=lambda paragraph: paragraph[:16])
def test_three_words_bring_back_the_paragraph_and_its_end(paragraph):
    spec, tokenizer = load_model(str(TOY)).spec, load_tokenizer(TOY)
    prompt = tokenizer.encode(" ".join(paragraph.split()[:3]))
    ids = [*tokenizer.encode(paragraph), *tokenizer.eos_ids]
    predicted = logits(spec, open_checkpoint(TOY, spec), ids[:-1]).argmax(axis=1).tolist()
    assert prompt + predicted[len(prompt) - 1 :] == ids


def test_the_model_is_small_and_its_first_paragraph_long():
    assert sum(file.stat().st_size for file in TOY.iterdir()) < 1_100_000
    assert len(load_tokenizer(TOY).encode(PARAGRAPHS[0].removeprefix("A wafer is"))) >= 60
