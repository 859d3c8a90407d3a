from dataclasses import replace

import numpy as np
import pytest
from fabric_helpers import MESH

from waferscale.wafer.ir.collectives import ALGORITHMS, multicast_cycles, reduce_colors, reduce_cycles, root, sends

pytestmark = pytest.mark.parametrize("algorithm", ALGORITHMS)


def walk(algorithm, cores, wavelets, hw, at=None):
    """The slow twin of `reduce_cycles`: when each core has its last wavelet, send by send."""
    done = {}
    for source, destination in sends(algorithm, cores, at).tolist():
        flight = abs(source - destination) * hw.hop_cycles + 2 * hw.ramp_cycles + 1
        arrival = done.get(source, wavelets - 1) + flight
        done[destination] = max(arrival, done[destination] + wavelets) if destination in done else arrival
    return done.get(root(cores, at), 0)


def test_sends_sum_every_core_once_at_the_root(algorithm):
    for cores in range(1, 70):
        held = {core: [core] for core in range(cores)}
        for source, destination in sends(algorithm, cores).tolist():
            held[destination] += held.pop(source)
        assert list(held) == [root(cores)]
        assert sorted(held[root(cores)]) == list(range(cores))
    assert not sends(algorithm, 5).flags.writeable


@pytest.mark.parametrize("hw", [MESH, replace(MESH, hop_cycles=3, ramp_cycles=0)])
def test_closed_form_equals_a_walk_of_the_sends(algorithm, hw):
    cores, wavelets = [*range(1, 70), 255, 512, 755, 1170], [1, 2.5, 7, 40, 4096]
    expected = [[walk(algorithm, p, b, hw) for b in wavelets] for p in cores]
    assert [[reduce_cycles(algorithm, p, b, hw) for b in wavelets] for p in cores] == expected
    assert reduce_cycles(algorithm, np.array(cores)[:, None], np.array(wavelets), hw).tolist() == expected


@pytest.mark.parametrize("hw", [MESH, replace(MESH, hop_cycles=3, ramp_cycles=0)])
def test_any_root_gets_every_core_once_in_the_cycles_of_the_closed_form(algorithm, hw):
    for cores in range(1, 24):
        assert np.array_equal(sends(algorithm, cores), sends(algorithm, cores, root(cores)))
        for at in range(cores):
            held = {core: [core] for core in range(cores)}
            for source, destination in sends(algorithm, cores, at).tolist():
                held[destination] += held.pop(source)
            assert sorted(held[at]) == list(range(cores))
            for wavelets in (1, 2, 7, 100):
                assert reduce_cycles(algorithm, cores, wavelets, hw, at) == walk(algorithm, cores, wavelets, hw, at)


def test_nothing_to_move_takes_no_time(algorithm):
    assert reduce_cycles(algorithm, 1, 8, MESH) == reduce_cycles(algorithm, 8, 0, MESH) == 0
    assert multicast_cycles(1, 8, MESH) == multicast_cycles(8, 0, MESH) == 0


def test_colors_of_sixteen_cores(algorithm):
    # The root takes two chains; log2(16) inputs; its group, its leaders and the other half; every other core.
    assert reduce_colors(algorithm, 16) == {"chain": 2, "tree": 4, "two-phase": 3, "star": 15}[algorithm]
    assert reduce_colors(algorithm, 1) == 0
