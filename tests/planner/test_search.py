"""The search's answers against what a user could do to beat them, and what a plan says beside its answer."""

import random

import pytest
from command_line import ask, call

from waferscale import DoesNotFit, InputError, largest_models, plan, sweep
from waferscale.planner.search.best_first import Search

SMALL_WAFER = {"model": "dense-30m", "hw": "wse3", "mesh": "64x64", "prompt_len": 300, "output_len": 100}
GPU = {"model": "llama-3.1-8b", "hw": "h100", "prompt_len": 2000, "output_len": 100}
QUESTIONS = [
    {"model": "llama-3.1-70b", "hw": "h200", "request_rate": 12, "output_len": 200, "max_ttft": 1, "min_speed": 30},
    {"model": "qwen3-30b-a3b", "hw": "h100", "request_rate": 30, "output_len": 100, "max_ttft": 2, "min_speed": 80},
    {"model": "llama-3.1-8b", "hw": "wse3", "request_rate": 50, "output_len": 100, "max_ttft": 0.5, "min_speed": 600},
]


def words(result):
    return " ".join(str(result).split())


def test_only_attempts_that_may_win_are_carried_on():
    search, worked = Search(), []

    def attempt(name, bounds, cost):
        for bound in bounds:
            yield bound
            worked.append((name, bound))
        search.offer(name, cost)

    assert search.run([attempt("a", [1, 6], 7), attempt("b", [2, 3], 5), attempt("c", [5], 5)]) == "b"
    assert worked == [("a", 1), ("b", 2), ("b", 3)]


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda each: each["model"])
def test_random_options_find_nothing_cheaper_and_the_winner_holds_on_other_arrivals(question):
    question, rng = {**question, "prefill_hw": "none"}, random.Random(0)
    won, on_gpus = plan(**question), question["hw"] != "wse3"
    assert won.target.met and won.target.max_rate >= 1.1 * question["request_rate"] and won.total_devices > 1
    for _ in range(4):
        devices = rng.choice([size for size in (1, 2, 3, 4, 8) if size < won.total_devices])
        rival = {
            "devices": devices,
            "replicas": (won.total_devices - 1) // devices,
            "batch": round(2 ** rng.uniform(2, 9)),
        }
        rival |= {"max_batched_tokens": 2 ** rng.randint(8, 14)} if on_gpus else {}
        try:
            assert not plan(**question, **rival).target.met, rival
        except DoesNotFit:
            continue
    targets = ["--max-ttft", question["max_ttft"], "--min-speed", question["min_speed"]]
    for more in (["--seed", 1], ["--seed", 2, "--num-requests", 12_000]):
        again = ask(*won.command[1:], *targets, *more)
        assert again["meets_targets"] and again["total_devices"] == won.total_devices


@pytest.mark.parametrize("seed", range(8))
def test_no_layout_gives_users_their_speed_on_fewer_gpus(seed):
    rng = random.Random(seed)
    question = {"model": rng.choice(["llama-3.1-70b", "gpt-oss-120b"]), "hw": rng.choice(["h100", "b200"])}
    question |= {"batch": rng.randint(1, 900), "min_speed": rng.uniform(10, 70)}
    won = plan(**question)
    assert won.target.met and ask(*won.command[1:])["tokens_per_s"] == won.tokens_per_s
    for _ in range(20):
        tensor, stages = rng.choice([1, 2, 4, 8]), rng.choice([1, 2])
        if (replicas := min((won.total_devices - 1) // (tensor * stages), question["batch"])) and tensor * stages <= 8:
            rival = {"tensor_parallel": tensor, "devices": tensor * stages, "replicas": replicas, "min_speed": None}
            try:
                assert plan(**question | rival).tokens_per_s < question["min_speed"], rival
            except DoesNotFit:
                continue


def test_replicas_at_the_edge_meet_the_targets_but_not_with_headroom():
    options = {**GPU, "devices": 1, "max_ttft": 60, "num_requests": 1000}
    most = plan(**GPU, request_rate=1, num_requests=1000).workload.max_rate
    edge = plan(**options, request_rate=0.96 * 2 * most, replicas=2)
    assert edge.meets_targets and not edge.target.met and "without 10% of headroom" in words(edge)
    assert plan(**options, request_rate=0.96 * 2 * most, prefill_hw="none").replicas == 3
    assert plan(**options, request_rate=0.96 * 2 * most, prefill_hw="none", headroom=0).replicas == 2


def test_a_high_percentile_is_run_until_it_is_known():
    found = plan(**GPU, request_rate=5, max_ttft=1, percentile=99.9, prefill_hw="none")
    assert found.workload.requests >= 20_000 and f"{found.workload.requests:,} Poisson" in found.source
    assert ask(*found.command[1:])["ttft_ms"] == found.to_json()["ttft_ms"]


@pytest.mark.parametrize("options", [GPU, SMALL_WAFER, {**GPU, "prefill_hw": "h100"}], ids=["gpu", "wafer", "split"])
def test_an_overloaded_plan_keeps_its_capacity_and_gives_the_replicas_that_it_needs(options):
    light = plan(**options, request_rate=0.5, num_requests=500).workload.max_rate
    heavy = plan(**options, request_rate=4.2 * light, num_requests=500)
    assert heavy.workload.max_rate == pytest.approx(light, rel=0.05) and not heavy.workload.sustained
    enough = ask(*heavy.advice[0].command[1:])
    assert enough["workload"]["sustained"] and max(enough["replicas"], (enough["prefill"] or enough)["replicas"]) == 5


def test_a_target_out_of_reach_gives_the_best_and_what_would_help():
    missed = plan(**GPU, request_rate=2, num_requests=500, min_speed=600)
    lone = plan(**GPU, devices=8).tokens_per_s
    assert not missed.target.met and 1000 / missed.at_best.tpot_ms == pytest.approx(lone, rel=0.02)
    assert missed.total_devices <= 8 and "The best that can be reached is" in words(missed)
    assert missed.advice[0].description.startswith("On wse3") and "--draft-head" in words(missed)
    assert ask(*missed.advice[0].command[1:])["target"]["met"]


def test_the_memo_has_each_choice_with_its_range_price_and_command():
    options = {**SMALL_WAFER, "hw": "wse3,h100", "request_rate": 40, "num_requests": 400, "max_ttft": 1}
    found = plan(**options, acceptance=0.7)
    rows = found.target.candidates
    assert len({(row.hardware, bool(row.prefill), bool(row.speculation)) for row in rows}) == len(rows) == 8
    assert [row.usd_per_hour for row in rows] == sorted(row.usd_per_hour for row in rows)
    assert {row.price_basis for row in rows} == {"market rent", "rent from price"}
    for row in rows:
        low, high = row.range.total_devices
        assert (
            low <= row.total_devices <= high
            and row.range.tail_ttft_ms[0] < row.tail_ttft_ms < row.range.tail_ttft_ms[1]
        )
    for row in rows[::3]:
        again = ask(*row.command[1:])
        assert (again["usd_per_hour"], again["tail_ttft_ms"]) == (row.usd_per_hour, row.tail_ttft_ms)
    assert ask(*found.advice[0].command[1:])["replicas"] == found.replicas + 1


def test_a_sweeps_row_is_the_choice_that_labels_it_and_has_its_range():
    options = {**GPU, "request_rate": 30, "num_requests": 400, "min_speed": 50, "acceptance": 0.01, "jobs": 1}
    drafted, plain = sweep(**options, vary={"draft_head": [True, False]}).rows
    assert drafted["total_devices"] > plain["total_devices"]
    assert plain["tokens_per_s_low"] < plain["tokens_per_s"] < plain["tokens_per_s_high"]


def test_the_range_of_devices_is_what_a_slower_or_quicker_machine_would_need():
    question = {"model": "llama-3.1-8b", "hw": "b200", "batch": 2000}
    found = plan(**question, min_speed=100)
    speeds = [100 * ms / found.ms_per_token for ms in found.range.ms_per_token]
    needed = tuple(plan(**question, min_speed=speed).total_devices for speed in speeds)
    assert found.range.total_devices == needed and needed[0] < found.total_devices < needed[1]
    assert found.range.usd_per_hour == pytest.approx([5.5 * devices for devices in needed])
    assert f"({needed[0]} to {needed[1]} in all)" in words(found)


def test_the_evidence_names_what_was_not_measured(tmp_path):
    (trace := tmp_path / "long.csv").write_text("time,input,output\n" + "1.5,1000,10\n" * 99 + "2.5,100000,10\n")
    assert "which cover this case" in words(plan(**GPU))
    assert plan("llama-3.1-8b", hw="h100", requests=trace).projection == ("requests of over 33,792 tokens",)
    assert plan(**GPU, draft_head=True, acceptance=0.7).projection == ("speculative decoding",)
    short, full = (call("plan", "toy", "--hw", "teach", *flag).out for flag in ([], ["--explain"]))
    assert "--explain lists" in " ".join(short.split()) and "smaller layers" in " ".join(full.split())


def test_the_services_plan_has_the_mappers_best_beside_it():
    served = plan(**SMALL_WAFER, batch=8)
    best = plan(**SMALL_WAFER, batch=8, devices=served.devices, schedule="best")
    assert (served.best_schedule.tokens_per_s, served.best_schedule.first_token_s) == (
        best.tokens_per_s,
        best.first_token_s,
    )
    assert best.best_schedule is None and "--schedule best" in words(served)


def test_the_largest_model_keeps_a_ttft_too():
    options = {"hw": "h100", "dtype": "fp8", "context": "32k", "min_speed": 50}
    free, held = (largest_models(**options, max_ttft=limit).ceilings[0].dense for limit in (None, "1s"))
    assert held.first_token_s <= 1 < free.first_token_s and held.params < free.params
    assert ask(*held.command[1:])["first_token_s"] == held.first_token_s


@pytest.mark.parametrize("more", [{"request_rate": 1}, {"simulate": True, "max_ttft": 1}], ids=str)
def test_headroom_that_would_change_nothing_is_refused(more):
    with pytest.raises(InputError, match="--headroom"):
        plan(**GPU, headroom=0.2, **more)
