"""The simulator on step times that are simple enough to work by hand, and against queueing theory."""

from dataclasses import dataclass

import numpy as np
import pytest

from waferscale.planner.platform import Workload
from waferscale.planner.serving.prefix_cache import PrefixCache
from waferscale.planner.serving.replica import Server
from waferscale.planner.serving.simulation import Pool, simulate
from waferscale.planner.serving.statistics import mean_between, mean_users, request_s, tpot_s, ttft_s
from waferscale.planner.serving.steps import PrefillCost, Table
from waferscale.planner.serving.traffic import Traffic, closed_loop, poisson
from waferscale.planner.speed import Speed


@dataclass(frozen=True)
class OneStage:
    """One stage: a step takes 10 ms, 1 ms for each user and 0.1 ms for each of at most `budget` prompt tokens."""

    budget: int = 1000
    per_context: float = 0.0

    def decode(self, users, context):
        return 0.01 + users * (0.001 + self.per_context * context), 0.0

    def prefill(self, tokens, prefix_len, users, ahead):
        return PrefillCost(1e-4 * tokens, 0.0, tokens / self.budget)


class Pipelined:
    """Twenty stages, each of which takes 0.1 ms for a user's token or for a chunk of 4 prompt tokens."""

    def decode(self, users, context):
        step = max(20, users) * 1e-4 if users else 0.0
        return step, step - users * 1e-4

    def prefill(self, tokens, prefix_len, users, ahead):
        return PrefillCost(tokens / 4 * 1e-4, 19e-4, tokens / 80)


def server(times=None, tokens=10**9, **more):
    more["has_token_budget"] = not isinstance(times, Pipelined)
    return Server(times=times or OneStage(), kv_bytes=lambda length: length, kv_capacity_bytes=tokens, **more)


def requests(*rows, blocks=None):
    arrival, prompt, output = map(np.array, zip(*rows, strict=True))
    return Traffic(arrival.astype(float), prompt, output, np.zeros_like(prompt), blocks)


def step_by_step(traffic, times, tokens):
    """Run continuous batching one step at a time, with none of the simulator's code."""
    now, waiting, running, first, done = 0.0, list(range(len(traffic))), [], {}, {}
    todo, made = traffic.prompt_len.tolist(), [0] * len(traffic)
    size = (traffic.prompt_len + traffic.output_len).tolist()
    while waiting or running:
        if not running:
            now = max(now, traffic.arrival_s[waiting[0]])
        while (
            waiting and traffic.arrival_s[waiting[0]] <= now and sum(size[i] for i in [*running, waiting[0]]) <= tokens
        ):
            running.append(waiting.pop(0))
        budget = times.budget
        for i in running:
            taken = min(budget, todo[i])
            todo[i], budget = todo[i] - taken, budget - taken
        decoding = [i for i in running if not todo[i]]
        now += 0.01 + 0.001 * len(decoding) + 1e-4 * (times.budget - budget)
        for i in decoding:
            made[i] += 1
            first.setdefault(i, now)
            if made[i] == traffic.output_len[i]:
                done[i] = now
                running.remove(i)
    return [[times[i] for i in range(len(traffic))] for times in (first, done)]


@pytest.mark.parametrize(("seed", "tokens"), [(0, 10**9), (1, 6000), (2, 12_000)])
def test_skipping_ahead_gives_the_times_of_a_simulation_of_every_step(seed, tokens):
    rng = np.random.default_rng(seed)
    rows = np.cumsum(rng.exponential(0.3, 150)), rng.integers(1, 3500, 150), rng.integers(1, 120, 150)
    traffic = requests(*zip(*rows, strict=True))
    outcome = simulate(traffic, Pool(server(tokens=tokens), 1))
    first, done = step_by_step(traffic, OneStage(), tokens)
    assert outcome.first_token_s == pytest.approx(first) and outcome.done_s == pytest.approx(done)


@pytest.mark.parametrize("times", [OneStage(), Pipelined()], ids=["one stage", "pipeline"])
@pytest.mark.parametrize("load", [0.3, 0.7])
def test_one_slot_and_fixed_lengths_wait_as_in_m_d_1(times, load):
    pool, workload = Pool(server(times, most_users=1), 1), Workload(1, 400, 20, 420)
    service_s = request_s(simulate(requests((0, 400, 20)), pool))[0]
    outcome = simulate(poisson(load / service_s, 20_000, workload, seed=0), pool)
    wait_s = request_s(outcome).mean() - service_s
    assert wait_s == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.05)
    assert mean_users(outcome) == pytest.approx(load + load**2 / (2 * (1 - load)), rel=0.05)


def test_a_lone_request_on_a_pipeline_fills_it_drains_it_and_decodes():
    outcome = simulate(requests((5, 400, 11)), Pool(server(Pipelined()), 1))
    assert ttft_s(outcome) == pytest.approx([(100 + 19 + 20) * 1e-4]) and tpot_s(outcome) == pytest.approx([20e-4])


def test_a_prompt_in_idle_stages_does_not_delay_another_users_tokens():
    outcome = simulate(requests((0, 4, 500), (0, 4, 500), (0.1, 4000, 500)), Pool(server(Pipelined()), 1))
    assert tpot_s(outcome) == pytest.approx([20e-4] * 3, rel=0.005)
    assert ttft_s(outcome)[2] == pytest.approx(0.1 * 20 / 18 + 39e-4, abs=40e-4)


@pytest.mark.parametrize("users", [1, 4, 12, 19, 64])
@pytest.mark.parametrize("prompt", [100, 1000])
def test_a_closed_loop_on_a_pipeline_follows_the_utilisation_law(users, prompt):
    step_s, idle_s = Pipelined().decode(users, 0)
    speed = Speed(users, 200, step_s, (prompt / 4 + 19) * 1e-4, prompt / 4 * 1e-4, idle_s=idle_s)
    outcome = simulate(closed_loop(Workload(users, prompt, 200, 0), 10 * users), Pool(server(Pipelined()), 1))
    assert request_s(outcome).mean() == pytest.approx(speed.request_s, rel=0.1)


def test_a_step_is_timed_at_the_growing_context():
    outcome = simulate(requests((0, 100, 2000)), Pool(server(OneStage(per_context=1e-6)), 1))
    assert request_s(outcome) == pytest.approx([0.01 + sum(0.011 + 1e-6 * (100 + made) for made in range(2000))])


def test_a_speculative_step_gives_several_tokens():
    outcome = simulate(requests((0, 100, 100)), Pool(server(tokens_per_step=2.5), 1))
    assert request_s(outcome) == pytest.approx([0.01 + 40 * 0.011])


def test_the_router_sends_a_request_to_the_least_loaded_replica():
    outcome = simulate(requests((0, 100, 1000), (0, 100, 2), (1, 100, 10)), Pool(server(), 2))
    assert tpot_s(outcome) == pytest.approx([0.011] * 3)


def test_the_router_follows_a_prefix_to_its_replica():
    traffic = requests((0, 1024, 1000), (0, 1024, 2000), (1, 1500, 1), blocks=[[1, 2], [3, 4], [3, 4, 5]])
    assert simulate(traffic, Pool(server(), 3)).cached_len.tolist() == [0, 0, 1024]


@pytest.mark.parametrize(
    ("tokens", "host", "cached", "loaded"), [(4096, 0, 1024, 0), (1600, 0, 512, 0), (1600, 512, 1024, 512)]
)
def test_a_prefix_is_evicted_from_its_end_and_comes_back_from_the_host(tokens, host, cached, loaded):
    traffic = requests((0, 1024, 1), (10, 1024, 1), (20, 1100, 1), blocks=[[1, 2], [3, 4], [1, 2, 5]])
    outcome = simulate(traffic, Pool(server(tokens=tokens, host_bytes=host, io_bytes_per_s=1000), 1))
    assert (outcome.cached_len.tolist(), outcome.host_loaded_bytes) == ([0, 0, cached], loaded)
    assert ttft_s(outcome)[2] == pytest.approx(loaded / 1000 + 0.011 + 1e-4 * (1100 - cached))


def test_blocks_in_use_are_never_evicted():
    cache = PrefixCache(host_blocks=0)
    cache.pin([1, 2])
    cache.pin([1, 3])
    cache.unpin([1, 2])
    cache.evict(0)
    assert (cache.match([1, 2]), cache.match([1, 3]), cache.match([9, 1])) == ((1, 0), (2, 0), (0, 0))


def test_disaggregated_prompts_queue_for_the_link_and_never_stall_decoding():
    decode, prefill = server(io_bytes_per_s=1e4, io_latency_s=0.005), server(io_bytes_per_s=1e6)
    outcome = simulate(requests((0, 500, 100), (0, 500, 100)), Pool(decode, 1), Pool(prefill, 1))
    # The first prompt ends after 60 ms and the second after 110 ms, and each transfer takes 50 ms and 5 ms of latency.
    assert outcome.first_token_s[0] == pytest.approx(0.06 + 0.055 + 0.011)
    assert outcome.first_token_s[1] == pytest.approx(0.11 + 0.055 + 0.012, abs=0.011)
    assert outcome.transfer_bytes == 1000 and tpot_s(outcome).max() <= 0.012


def test_one_seed_gives_one_pattern_at_the_exact_rate():
    first, again, other = (poisson(7, 100, Workload(1, 1, 1, 2), seed) for seed in (1, 1, 2))
    assert first.rate == pytest.approx(7) and (first.arrival_s == again.arrival_s).all()
    assert (first.arrival_s != other.arrival_s).any() and first.faster(2).rate == pytest.approx(14)


def test_load_is_averaged_over_time():
    assert mean_between(np.array([0.0, 1]), np.array([4.0, 2]), np.array([0.0, 2, 4, 8])) == pytest.approx([1.5, 1, 0])


def test_a_table_is_exact_for_a_bilinear_function_and_asks_only_for_what_it_needs():
    asked = []
    table = Table(lambda x, y: (asked.append((x, y)) or 1 + x * y, x), [1, 4, 16], [0, 10, 100])
    assert table(4, 10) == (41, 4) and asked == [(4, 10)]
    assert table(7, 55) == pytest.approx((386, 7)) and len(asked) == 4
