"""Every result reads well when it is printed, and in a notebook."""

import html

import pytest

import waferscale as ws


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ws.inspect("gpt2"), "124,439,808"),
        (ws.list_builtins, "wse3"),
        (lambda: ws.validate("fabric"), "mean error"),
        (lambda: ws.simulate_pattern(mesh="4x4", cycles=100), "uniform traffic"),
        (lambda: ws.simulate_collective("reduce", mesh="8x1"), "two-phase"),
        (lambda: ws.simulate_messages("0,0:3,1"), "Simulated together"),
        (lambda: ws.sweep("llama-3.1-70b", hw="h100", vary={"devices": [1, 4]}, jobs=1), "does not fit"),
        (lambda: ws.map_model("toy", hw="teach", core=(0, 0)).core, "Address"),
    ],
)
def test_a_result_shows_its_view_and_not_its_fields(call, words):
    result = call()
    for shown in (str(result), html.unescape(result._repr_html_()), result._repr_mimebundle_()["text/plain"]):
        assert words in shown
        assert f"{type(result).__name__}(" not in shown
