import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

from waferscale import simulate_collective, simulate_messages
from waferscale.commands.fabric import command
from waferscale.common.errors import InputError


def say(line):
    result = CliRunner().invoke(command, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def ask(line):
    return json.loads(say(line + " --json"))


def test_one_rate_has_its_figures_at_the_top():
    got = ask("--mesh '8 X 8' --pattern Bit_Complement --rate 5% --hop-cycles 3 --queue 8 --cycles 2k")
    assert (got["schema"], got["status"], got["loads"][0]["cycles"], got["idle_latency_cycles"]) == (
        1,
        "stable",
        2048,
        29,
    )
    assert got["latency_cycles"] == pytest.approx(29, rel=0.05)
    assert got["accepted"] == pytest.approx(0.05, rel=0.05)
    assert got["wavelet_hops"] > 0 < got["host_seconds"]


def test_a_sweep_crosses_the_knee_below_the_bound():
    got = ask("--mesh 6x6 --sweep --cycles 1000")
    assert (got["loads"][0]["status"], got["loads"][-1]["status"]) == ("stable", "saturated")
    assert 0.5 < got["highest_stable_rate"] / got["rate_bound"] < 1
    assert [load["rate"] for load in ask("--mesh 2x2 --rates '0.1, 0.2'")["loads"]] == [0.1, 0.2]


def test_the_best_reduction_changes_with_the_length():
    runs = ask("--collective reduce --wavelets 1 --wavelets 1,024")["runs"]
    best = [min(half, key=lambda run: run["simulated_cycles"])["algorithm"] for half in (runs[:4], runs[4:])]
    assert best == ["tree", "chain"]


def test_python_gets_progress_and_the_same_json():
    told = []
    result = simulate_collective("reduce", "tree", mesh="8x1", on_progress=lambda *news: told.append(news))
    assert told[-1] == ("Simulating", 1)
    assert result.to_json()["hardware"] == ask("--collective reduce --mesh 8x1")["hardware"]
    with pytest.raises(InputError, match="Did you mean 'queue'"):
        simulate_collective(queues=2)


def test_messages_report_the_link_that_they_share():
    got = ask("--mesh 4x2 --send 0,0:2,0 --send '(1, 0) (3, 1)' --wavelets 7 --wavelets 100 --links")
    assert got["busiest_links"][0] == {"x": 1, "y": 0, "direction": "+x", "wavelets": 200}
    assert np.array(got["link_wavelets"]).shape == (2, 4, 4)
    assert (got["uncontended_cycles"], got["wavelet_hops"]) == (3 + 5 + 99, 500)
    routes = [((0, 0), (2, 0)), ((1, 0), (3, 1))]
    assert simulate_messages(routes, 100, mesh=(4, 2)).simulated_cycles == got["simulated_cycles"] > 200


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "stable"),
        ("--mesh 1x1 --rate 1e-6 --cycles 1", "No wavelet crossed"),
        ("--mesh 4x4 --rate 1", "Saturated"),
        ("--mesh 8x8 --routing mixed --rate 1", "Deadlock"),
        ("--collective allreduce", "More colors than the 24"),
        ("--collective multicast --mesh 3x3", "multicast"),
        ("--send 0,0:7,0", "Simulated together: 27 cycles"),
    ],
)
def test_the_terminal_report_names_what_happened(line, words):
    assert words in say(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--pattern unifrom", "Did you mean 'uniform'"),
        ("--pattern transpose --mesh 4x8", "square"),
        ("--rate 1.5", "--rate"),
        ("--rate nan", "--rate"),
        ("--rate 0", "--rate"),
        ("--rates ,", "at least one"),
        ("--rate 0.1 --sweep", "its own rates"),
        ("--rate 0.1 --rates 0.2", "one of them"),
        ("--queue 0", "--queue"),
        ("--hop-cycles 0", "--hop-cycles"),
        ("--cycles -5", "--cycles"),
        ("--mesh 8000x8000", "too large"),
        ("--collective reduce --rate 0.1", "different experiments"),
        ("--collective multicast --algorithm tree", "no reduction"),
        ("--collective reduce --wavelets 0", "--wavelets"),
        ("--send 0,0", "two cores"),
        ("--send 0,0:16,0", "off the 16x16 mesh"),
    ],
)
def test_bad_input_names_the_cause(line, words):
    with pytest.raises(InputError, match=words):
        say(line)


@pytest.mark.parametrize(("cores", "root", "ramp"), [(2, "end", 2), (64, "END", 2), (33, "32,0", 5)])
def test_a_chain_to_the_end_of_a_line_follows_the_published_formula(cores, root, ramp):
    line = f"--collective reduce --algorithm chain --mesh {cores}x1 --root {root} --ramp-cycles {ramp}"
    for run in ask(f"{line} --wavelets 1 --wavelets 500")["runs"]:
        published = run["wavelets"] + (2 * ramp + 2) * (cores - 1)
        assert run["simulated_cycles"] + 1 == run["analytic_cycles"] + 1 == run["published_cycles"] == published
    assert "Luczynski" in say(line)
    assert "Luczynski" not in say("--collective reduce")


def test_any_core_can_be_the_root():
    result = simulate_collective("allreduce", wavelets=[1, 40], mesh="9x6", root=(7, 0))
    assert result.root == (7, 0)
    assert all(run.simulated_cycles == run.analytic_cycles for run in result.runs)
    for root, words in (("9,0", "off the 9x6 mesh"), ("ned", "--root"), ("3", "not a core")):
        with pytest.raises(InputError, match=words):
            simulate_collective(mesh="9x6", root=root)


@pytest.mark.parametrize(
    ("line", "title"),
    [
        ("--mesh 4x4 --cycles 100", "Uniform traffic"),
        ("--collective reduce --algorithm tree --mesh 8x2", "Tree reduce of 16 wavelets"),
        ("--send 1,1:1,1", "1 message of 16 wavelets"),
    ],
)
def test_every_experiment_has_an_image(line, title, tmp_path):
    assert "Simulated" in say(f"{line} --image {tmp_path}/links.svg")
    assert title in (tmp_path / "links.svg").read_text(encoding="utf-8")
    with pytest.raises(InputError, match=r"\.png or an \.svg"):
        say(f"{line} --image {tmp_path}/links.jpg")
