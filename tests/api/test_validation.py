import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from waferscale import plan
from waferscale.api import predictions, validation
from waferscale.api.mapping import map_model
from waferscale.api.validation import validate
from waferscale.commands.validate import command
from waferscale.common.errors import InputError
from waferscale.models.load import load_model
from waferscale.planner.evidence import LAYERS, SERVICE, TENSTORRENT, beyond_reported
from waferscale.planner.published import LAYER_RUNS, MESHRT_RUNS

ROOT = Path(__file__).parents[2]
FIT = runpy.run_path(str(ROOT / "scripts" / "fit_wafer.py"))


@pytest.fixture(scope="module")
def result():
    return validate(["layers", "service", "prompts", "requests", "fabric", "gpu"])


def suite(result, name):
    return next(each for each in result.suites if each.name == name)


def test_the_papers_speeds_become_cycles_per_layer():
    decode, prefill = LAYER_RUNS[0], LAYER_RUNS[3]
    assert (round(decode.cycles_per_layer), round(prefill.cycles_per_layer)) == (12_732, 6_928_929)


def test_layers_are_predicted_as_well_for_the_models_that_were_held_out(result):
    layers = suite(result, "layers")
    for errors in (layers.fitted, layers.held_out):
        assert errors.points == 12
        assert errors.mean < 0.05
        assert errors.worst < 0.12
    assert len(result.constants) <= 6


def test_the_launch_speeds_are_predicted_without_fitting_to_them(result):
    service = suite(result, "service")
    assert service.fitted is None
    assert all(1 / 1.5 < point.predicted / point.published < 1.5 for point in service.points)
    assert all(point.best >= point.predicted for point in service.points)


def test_a_default_plan_gives_the_services_prompt_times(result):
    factors = sorted(max(1 + point.error, 1 / (1 + point.error)) for point in suite(result, "prompts").points)
    assert factors[len(factors) // 2] < 1.45 and factors[-2] < 1.75 and factors[-1] < 2.5


def test_llama_70b_on_four_wafers_serves_the_vendors_32_users_at_full_speed():
    short = {"devices": 4, "prompt_len": 128, "output_len": 256}
    alone, full = (plan("llama-3.1-70b", batch=users, **short) for users in (1, 32))
    assert full.tokens_per_s > 0.95 * alone.tokens_per_s


def test_whole_requests_follow_from_the_layers(result):
    assert suite(result, "requests").held_out.worst < 0.15


def test_decode_agrees_with_meshrt_and_a_sold_speed_gives_its_gap(monkeypatch):
    for name, count in (("meshrt", 3), ("sold", 1)):
        title, method, tasks = validation._SUITES[name]
        monkeypatch.setitem(validation._SUITES, name, (title, method, tasks[:count]))
    meshrt, sold = validate(["meshrt", "sold"]).suites
    assert all(1 / 1.5 < 1 + point.error < 1.5 for point in meshrt.points)
    assert sold.points[0].predicted * sold.points[0].tokens_per_round == pytest.approx(2100)


def test_the_simulator_and_the_gpu_model_are_close(result):
    assert suite(result, "fabric").held_out.worst < 0.1
    assert suite(result, "gpu").held_out.worst < 0.2


def test_the_manual_shows_todays_errors(result):
    manual = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("timing.md", "validation.md"))
    for point in suite(result, "layers").points:
        assert f"{point.published:,.0f} ({point.error:+.1%})" in manual
    assert all(f"| `{name}` | {value:g} " in manual for name, value in result.constants.items())
    assert all(f"{1 + point.error:.2f}" in manual for point in suite(result, "prompts").points)
    for point in suite(result, "service").points:
        assert all(f"{ours:,.0f} ({ours / point.published:.2f}x)" in manual for ours in (point.predicted, point.best))


def test_the_readmes_headlines_are_todays(result):
    readme, (small, large) = (ROOT / "README.md").read_text(encoding="utf-8"), suite(result, "service").points
    assert f"[{1 + small.error:.2f} and {1 + large.error:.2f} times]" in readme
    assert f"{small.best / small.published:.2f} and {large.best / large.published:.2f} times" in readme
    least, second, *_, most = sorted(1 + point.error for point in suite(result, "prompts").points)
    assert f"[{second:.2f} to {most:.2f} times]" in readme and f"Llama 8B at {least:.2f}" in readme
    assert f"mean error is [{suite(result, 'layers').held_out.mean:.1%}]" in readme


def test_the_command_prints_the_same_points_as_text_and_as_json(result):
    text, data = (CliRunner().invoke(command, ["GPU", *flags]).stdout for flags in ([], ["--json"]))
    (printed,) = json.loads(data)["suites"]
    for shown, point in zip(printed["points"], suite(result, "gpu").points, strict=True):
        assert shown == vars(point)
        assert f"{point.error:+.1%}" in text


def test_progress_rises():
    reports = []
    validate("gpu", on_progress=lambda task, done: reports.append(done))
    assert reports == sorted(set(reports))
    assert 0 == reports[0] < reports[-1] < 1


def test_an_unknown_suite_is_refused():
    with pytest.raises(InputError, match="Did you mean 'layers'"):
        validate("layer")


def test_a_speed_beyond_the_reported_one_is_noted_by_shape_and_hardware():
    mapping = map_model("llama-3.1-8b")._mapping
    problem = mapping.problem

    def note(speed=2700, **changes):
        return beyond_reported(replace(mapping, problem=replace(problem, **changes)), speed)

    assert "1.50 times the 1,800" in note()
    assert (
        note(spec=replace(problem.spec, name="my-finetune"), hardware=replace(problem.hardware, name="mine")) == note()
    )
    assert note(speed=1800) is None
    assert note(hardware=replace(problem.hardware, clock_hz=2e9)) is None
    assert note(spec=load_model("llama-3.1-8b", overrides=["vocab_size=128000"]).spec) == note()
    assert "times the 3,600" in note(4000, spec=load_model("llama-3.1-8b", overrides=["num_hidden_layers=16"]).spec)
    assert "times the 450" in note(spec=load_model("llama-3.1-70b").spec)
    assert note(10**6, spec=load_model("gpt2").spec) is None


def test_a_timing_says_what_makes_it_a_projection():
    run = LAYER_RUNS[0]
    measured = {"hw": "wse2", "dtype": "fp16", "region": "420x420", "layers_per_stage": 1, "schedule": "waferllm"}

    def timing(**changes):
        return map_model(run.config, **measured | changes).timing

    assert (timing().evidence, timing().projection) == (LAYERS.runs, ())
    assert timing(batch=2).evidence == SERVICE.runs and "several users at once" in timing(batch=2).projection
    served = {"schedule": "service", "prompt_len": 2000, "output_len": 100}
    assert map_model("llama-3.1-8b", **served).timing.projection == plan("llama-3.1-8b", **served).projection == ()
    free = map_model("llama-3.1-8b", prompt_len=20_000, output_len=100).timing.projection
    assert {"the mapper's own schedule", "requests of over 11,019 tokens", "fp32 activations"} <= set(free)


def test_the_ranges_are_the_errors_that_were_measured(result):
    def spread(points):
        return pytest.approx(
            np.percentile([point.published / point.predicted for point in points], (10, 90)), abs=0.011
        )

    layers = suite(result, "layers").points
    assert LAYERS.prompt == spread(each for each in layers if "prefill" in each.case)
    assert LAYERS.decode == spread(each for each in layers if "decode" in each.case)
    assert SERVICE.prompt == spread(suite(result, "prompts").points)
    slower = [point.predicted / point.published for point in suite(result, "service").points]
    for run in MESHRT_RUNS:
        token_us, over_h200 = predictions.meshrt_decode(run)
        slower += [over_h200 / run.decode_over_h200, *([run.token_us / token_us] if run.token_us else [])]
    assert SERVICE.decode == pytest.approx(np.percentile(slower, (10, 90)), abs=0.011)


def test_tenstorrents_errors_are_those_of_its_range_and_of_the_manual():
    ratios = [point.predicted / point.published for point in validate(["tenstorrent"]).suites[0].points]
    manual = (ROOT / "docs" / "validation.md").read_text(encoding="utf-8").partition("## Tenstorrent")[2]
    assert all(f"{ratio:.2f}" in manual for ratio in ratios)
    assert TENSTORRENT.decode == pytest.approx(np.percentile(ratios, (10, 90)), abs=0.05)


def test_the_fit_recovers_the_constants_that_made_the_data():
    # Small layers, whose measurements are the model's own predictions with other constants.
    runs = [
        replace(LAYER_RUNS[0], hidden=hidden, inner=inner, phase=phase, side=side)
        for hidden, inner, side in ((256, 2048, 90), (512, 512, 120))
        for phase in ("decode", "prefill")
    ]
    part, truth = FIT["FITS"][0], {"vector_cycles": 7, "loop_cycles": 0.5, "reduce_cycles": 300, "shift_cycles": 200}
    errors = FIT["errors"](part, runs, truth)
    runs = [replace(run, tokens_per_s=run.tokens_per_s / (1 + error)) for run, error in zip(runs, errors, strict=True)]
    assert FIT["fit"](part, runs, {})[0] == pytest.approx(truth, rel=0.01)
