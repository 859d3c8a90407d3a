"""The page of a hand-written program draws its messages where they go."""

import json

import numpy as np

import waferscale
from waferscale.report import palette
from waferscale.report.scene.timeline import timeline


def test_messages_and_roots_are_drawn_on_their_own_lines(show):
    mesh = waferscale.Mesh(6, 6)
    array = mesh.array("a", 4)
    mesh.send(array, array, (0, 0), (5, 0))
    mesh.send(array, array, (0, 5), (5, 5))
    mesh.shift(array, array, dx=-2, dy=1)
    mesh.reduce(array, along="x", root=5, algorithm="chain")
    result = mesh.run()
    _, _, shift, reduce = (event.groups for event in timeline(result).events)
    assert [(leg.along_x, leg.lines, leg.sends[0].tolist()) for leg in shift] == [
        (True, (0, 5), [2, 0]),
        (False, (0, 4), [0, 1]),
    ]
    assert (reduce[0].root, reduce[0].sends[-1].tolist()) == (5, [4, 5])

    report, painted = show(result), []
    for step in (0, 1):
        report.seek(step)
        painted.append(np.array(report.painted("#motion", palette.KINDS["send"])))
    top_only, bottom_only = np.flatnonzero(painted[0] > painted[1]), np.flatnonzero(painted[1] > painted[0])
    assert np.median(top_only) < len(painted[0]) / 3 < 2 * len(painted[0]) / 3 < np.median(bottom_only)
    report.seek(2)
    assert "20 sent" in report.text("#step") and "one round" not in report.text("#step")
    report.seek(3)
    assert report.text("#step").endswith("5 sends, depth 5")


def test_a_program_without_steps_has_a_page_an_image_and_a_trace(show, tmp_path):
    mesh = waferscale.Mesh(2, 2)
    mesh.scatter("a", np.eye(3))
    result = mesh.run()
    assert not show(result).page.locator("#play").is_visible()
    result.save_image(tmp_path / "links.svg", "links")
    result.save_trace(tmp_path / "trace.json")
    assert "A mesh program" in (tmp_path / "links.svg").read_text(encoding="utf-8")
    assert {event["ph"] for event in json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]} == {"M"}
