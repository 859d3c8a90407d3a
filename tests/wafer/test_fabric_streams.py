from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from fabric_helpers import MESH

from waferscale.common.errors import InputError
from waferscale.wafer.fabric import lines, streams
from waferscale.wafer.fabric.lines import run_collective
from waferscale.wafer.fabric.streams import Streams, simulate
from waferscale.wafer.ir.collectives import ALGORITHMS, root, sends


def used(links):
    return {(link.x, link.y, link.direction): link.wavelets for link in links.busiest(links.wavelets.size)}


def walk(source, destination, width):
    """The links of an XY route."""
    (y, x), (to_y, to_x) = divmod(source, width), divmod(destination, width)
    yield from ((i, y, "+x") for i in range(x, to_x))
    yield from ((i, y, "-x") for i in range(x, to_x, -1))
    yield from ((to_x, i, "+y") for i in range(y, to_y))
    yield from ((to_x, i, "-y") for i in range(y, to_y, -1))


@pytest.mark.parametrize(("hop", "ramp", "queue"), [(1, 2, 4), (3, 0, 1), (7, 5, 2)])
@pytest.mark.parametrize(("destination", "hops"), [(0, 0), (1, 1), (63, 14)])
def test_a_lone_message_takes_its_hops_its_ramps_and_its_length(hop, ramp, queue, destination, hops):
    hw = replace(MESH, hop_cycles=hop, ramp_cycles=ramp, queue_wavelets=queue)
    assert simulate(Streams(0, destination, 50), hw).cycles == hops * hop + 2 * ramp + 1 + 49


def test_link_counts_equal_a_walk_of_random_routes():
    hw = replace(MESH, width=7, height=5)
    rng = np.random.default_rng(0)
    source, destination, wavelets = rng.integers(35, size=200), rng.integers(35, size=200), rng.integers(1, 30, 200)
    expected = Counter()
    for a, b, count in zip(source, destination, wavelets, strict=True):
        expected.update(dict.fromkeys(walk(a, b, 7), count))
    outcome = simulate(Streams(source, destination, wavelets), hw)
    assert used(outcome.links) == expected
    assert not outcome.stuck
    assert outcome.cycles > max(expected.values())


def test_streams_share_a_link_but_not_its_two_directions():
    # The second stream starts at the shared link, which is then busy for 200 cycles; 2 hops remain after it.
    assert simulate(Streams([0, 1], [2, 3], 100), MESH).cycles == 2 + 5 + 199
    assert simulate(Streams([0, 3], [3, 0], 100), MESH).cycles == 3 + 5 + 99


def test_a_core_sends_and_receives_one_wavelet_a_cycle():
    assert simulate(Streams(9, [8, 10], 100), MESH).cycles == 1 + 5 + 199
    assert simulate(Streams([8, 10], 9, 100), MESH).cycles == 1 + 5 + 199


def test_a_stalled_color_fills_its_queues_and_blocks_no_other():
    # Stream 0 waits for itself, so its receiver never listens. Stream 1 overtakes it on the same links.
    outcome = simulate(Streams([0, 1], [3, 4], 100, after=[0, -1]), MESH)
    assert outcome.stuck == (0,)
    assert used(outcome.links) == {(0, 0, "+x"): 12, (1, 0, "+x"): 108, (2, 0, "+x"): 104, (3, 0, "+x"): 100}


def test_two_cores_that_both_send_first_deadlock_once_the_queues_are_full():
    def exchange(wavelets):
        return simulate(Streams([0, 2], [2, 0], wavelets, after=[1, 0]), MESH).stuck

    three_queues = 3 * MESH.queue_wavelets
    assert exchange(three_queues) == ()
    assert exchange(three_queues + 1) == (0, 1)


def test_a_ring_of_forwarders_never_starts():
    assert simulate(Streams([0, 1], [1, 0], 4, forwards=[1, 0]), MESH).stuck == (0, 1)


def test_forwarding_is_pipelined():
    assert simulate(Streams([0, 1, 2], [1, 2, 3], 100, forwards=[-1, 0, 1]), MESH).cycles == 3 * (1 + 5) + 99


def test_a_multicast_crosses_each_link_once_and_waits_for_its_slowest_branch():
    fan = simulate(Streams(2, 11, 40, via=10, multicast=True, other_end=8), MESH)
    assert used(fan.links) == {(2, 0, "+y"): 40, (2, 1, "+x"): 40, (2, 1, "-x"): 40, (1, 1, "-x"): 40}
    assert fan.cycles == 3 + 5 + 39
    blocked = simulate(Streams(2, 3, 40, multicast=True, other_end=0, after=0), MESH)
    assert used(blocked.links)[1, 0, "-x"] == 2 * MESH.queue_wavelets


@pytest.mark.parametrize(("core", "listens"), [(8, True), (9, True), (10, True), (11, True), (12, False)])
def test_every_core_under_a_multicast_gets_a_copy(core, listens):
    # A long message from the south competes for the core's ramp only if the multicast comes down it too.
    both = Streams([2, core + 8], [11, core], [40, 100], via=[10, -1], multicast=[True, False], other_end=[8, -1])
    assert simulate(both, MESH).cycles == 1 + 5 + 99 + 40 * listens


def test_pausing_the_kernel_changes_nothing(monkeypatch):
    whole = run_collective(MESH, "tree", 9, multicast=True)
    monkeypatch.setattr(streams, "MOVES_A_CALL", 1)
    monkeypatch.setattr(lines, "BAND_CORES", 24)
    shards = []
    assert run_collective(MESH, "tree", 9, multicast=True, progress=shards.append) == whole
    assert len(shards) > 100
    assert shards == sorted(shards)
    assert shards[-1] == 1


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        (Streams(0, 64, 1), "destination"),
        (Streams(0, 1, 0), "wavelets"),
        (Streams(0, 1, 1, after=1), "after"),
        (Streams([0, 2], [1, 3], 1, forwards=[-1, 0]), "ends at its source"),
        (Streams([0, 2], [1, 3], 1, after=[-1, 0]), "at its destination"),
        (Streams([0, 2, 3], 1, 1, after=[-1, 0, 0]), "sequence"),
    ],
)
def test_malformed_streams_are_refused(bad, word):
    with pytest.raises(InputError, match=word):
        simulate(bad, MESH)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, None])
def test_analytic_collectives_agree_with_the_simulator(algorithm):
    rng = np.random.default_rng(1)
    sample = np.rint(2 ** rng.uniform((1, 0), (9, 12), (40, 2))).astype(int).tolist()
    for cores, wavelets in [(2, 1), (3, 4096), (511, 1), (512, 4096), *sample]:
        if algorithm == "star":  # its work grows with the square of the line
            wavelets = min(wavelets, 2**21 // cores**2)
        hop, ramp, queue = rng.integers((1, 0, 1), (5, 4, 9)).tolist()
        hw = replace(MESH, width=cores, height=1, hop_cycles=hop, ramp_cycles=ramp, queue_wavelets=queue)
        run = run_collective(hw, algorithm, wavelets, multicast=algorithm is None)
        assert run.analytic_cycles == run.simulated_cycles, (cores, wavelets, hw)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_mesh_reduces_along_every_row_and_then_the_middle_column(algorithm):
    width, height, expected = 11, 6, Counter()
    routes = [(y * width + a, y * width + b) for y in range(height) for a, b in sends(algorithm, width)]
    routes += [(a * width + root(width), b * width + root(width)) for a, b in sends(algorithm, height)]
    for route in routes:
        expected.update(dict.fromkeys(walk(*route, width), 3))
    run = run_collective(replace(MESH, width=width, height=height), algorithm, 3, multicast=False)
    assert used(run.links) == expected
    assert run.simulated_cycles == run.analytic_cycles
