"""Loading, host memory, and the guards that stand in for Numba's missing bounds checks."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numba
import numpy as np
import pytest
from executor_helpers import AT, COLUMNS, ROWS, Bench, close

from waferscale.common.errors import InputError
from waferscale.wafer.executor import Machine, host_bytes
from waferscale.wafer.ir import operations as op
from waferscale.wafer.ir.memory import Even, Load, Tile
from waferscale.wafer.ir.program import Group, Region
from waferscale.wafer.ir.steps import Multicast, Reduce
from waferscale.wafer.kernels.host.throttle import ThreadThrottle

MATRIX = np.random.default_rng(1).standard_normal((20, 22)).astype(np.float32)


def loaded(tensor, dtype, scales=None, **options):
    """A 20 x 22 matrix in tiles of 2 x 8, and what the cores hold as one padded matrix."""
    bench = Bench()
    values = bench.buffer(1, 2, 8, dtype=dtype, use="weights")
    tile = Tile(values, bench.buffer(1, 2, 2, dtype=scales, use="weights"), 4) if scales else Tile(values)
    load = Load(tile, (("w", Even("x", 0, 20, 2)),), Even("y", 0, 22, 8))
    machine = Machine(bench.program(loads=[load]), **options)
    machine.load({"w": tensor}.pop)

    def whole():
        held = machine.peek(values) * (np.repeat(machine.peek(tile.scales), 4, -1) if scales else 1)
        return held[:, :, 0].transpose(1, 2, 0, 3).reshape(22, 24)

    return machine, whole


@pytest.mark.parametrize("given", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_loads_strided_tensors_and_pads_with_zeros(given):
    tensor = np.asfortranarray(MATRIX.astype(given))[::-1]
    _, whole = loaded(tensor, "fp16")
    np.testing.assert_array_equal(whole(), np.pad(tensor.astype(np.float16), ((0, 2), (0, 2))))


@pytest.mark.parametrize(
    ("dtype", "scales", "largest", "twin"),
    [
        ("int8", "bf16", 127, None),
        ("int4", "bf16", 7, None),
        ("fp8", "fp32", 448, ml_dtypes.float8_e4m3fn),
        ("mxfp4", "e8m0", 6, ml_dtypes.float4_e2m1fn),
    ],
)
def test_quantises_each_group_with_its_rounded_scale(dtype, scales, largest, twin):
    _, whole = loaded(MATRIX, dtype, scales)
    grouped = np.pad(MATRIX, ((0, 0), (0, 2))).reshape(20, 6, 4)
    scale = np.abs(grouped).max(-1, keepdims=True) / np.float32(largest)
    scale = {"fp32": scale, "bf16": scale.astype(ml_dtypes.bfloat16), "e8m0": 2 ** np.ceil(np.log2(scale))}[scales]
    steps = np.clip(grouped / scale.astype(np.float32), -largest, largest)
    steps = steps.astype(twin).astype(np.float32) if twin else np.rint(steps)
    np.testing.assert_array_equal(whole()[:20], (steps * scale.astype(np.float32)).reshape(20, 24))
    assert not whole()[20:].any()


def test_loads_parts_experts_and_constants_and_reports_progress():
    bench = Bench(Region(0, 0, 0, 2, 1))
    experts, constant = Tile(bench.buffer(2, 3, 1, use="weights")), Tile(bench.buffer(1, 1, 1, use="weights"))
    loads = (
        Load(experts, (("a{}", Even("x", 0, 4, 2)), ("b{}", Even("x", 1, 3, 1))), experts=range(4, 6)),
        Load(constant, (("c", Even("x", 0, 2, 1)),), constant=(0.5, 0.25)),
    )
    tensors = {name: np.arange(4.0, dtype=np.float32) + 10 * n for n, name in enumerate(["a4", "b4", "a5", "b5"])}
    machine = Machine(bench.program(loads=loads))
    steps = list(machine.loading(tensors.pop))
    assert machine.peek(experts.values)[0, 1, ..., 0].tolist() == [[2, 3, 12], [22, 23, 32]]
    assert machine.peek(constant.values).ravel().tolist() == [0.5, 0.25]
    assert sum(steps) == machine.load_bytes == 2 * 7 * 4


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(np.nan, "fp32", "w holds NaN"), (-np.inf, "fp16", "w holds NaN"), (65520, "fp16", "w has .* --dtype bf16")],
)
def test_refuses_weights_that_cannot_be_stored(value, dtype, message):
    tensor = MATRIX.copy()
    tensor[19, 21] = value
    with pytest.raises(InputError, match=message):
        loaded(tensor, dtype)


def test_refuses_a_tensor_that_is_too_small():
    with pytest.raises(InputError, match=r"w has the shape \(20, 21\)"):
        loaded(MATRIX[:, :21], "fp32")


@pytest.mark.parametrize(("dtype", "scales"), [("bf16", None), ("int4", "bf16")])
def test_wiping_a_core_loses_its_tile_alone(dtype, scales):
    machine, whole = loaded(MATRIX, dtype, scales)
    expected = whole()
    expected[18:20, 8:16] = 0
    assert machine.wipe(0, 2 + 9, 1 + 1)
    assert not machine.wipe(0, 0, 0)
    np.testing.assert_array_equal(whole(), expected)


def test_spill_leaves_no_file(tmp_path):
    machine, whole = loaded(MATRIX, "fp32", spill=tmp_path)
    np.testing.assert_array_equal(whole()[:20, :22], MATRIX)
    machine.close()
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="--spill"):
        loaded(MATRIX, "fp32", spill=tmp_path / "missing")


def test_weights_outlast_programs_with_other_buffers():
    bench = Bench()
    weights, values = bench.random(1, 4, use="weights")
    small = bench.program(op.add(weights, weights))
    bench.buffer(1000, 4)
    large = bench.program(op.add(weights, weights))
    assert host_bytes([small, large]) == ROWS * 16 * (16 + 16_000)
    with Machine(small) as machine:
        machine.poke(weights, values)
        for program in (small, large, small, large):
            machine.run(program, [0], [0], [0])
        close(machine.peek(weights), 16 * values)
        other = Bench()
        other.buffer(1, 5, use="weights")
        with pytest.raises(ValueError, match="another mapping"):
            machine.run(other.program(), [0], [0], [0])


def test_a_strip_that_runs_ahead_spoils_no_buffer_of_another():
    bench = Bench()
    (early, values), kept, late = bench.random(1, 4), bench.buffer(1, 4, values=0), bench.buffer(1, 9)
    other, _ = bench.random(1, 9)
    program = bench.program(op.add(early, kept), op.add(other, late))
    addresses = {early: 1024, late: 1024, kept: 2000, other: 3000}
    program = replace(program, stages=(replace(program.stages[0], addresses=addresses),))
    machine = Machine(program)
    machine.poke(other, 1)
    machine.poke(early, values)
    machine.run(program, [0], [0], [0])
    close(machine.peek(kept), values)


def test_buffers_that_overlap_on_a_core_overlap_on_the_host():
    bench = Bench()
    first, second = bench.buffer(1, 4), bench.buffer(1, 4)
    program = bench.program()
    machine = Machine(replace(program, stages=(replace(program.stages[0], addresses={first: 1024, second: 1036}),)))
    machine.poke(first, 1)
    machine.poke(second, 2)
    assert (machine.peek(first) == 2).any()


@pytest.mark.parametrize(
    ("sequences", "positions", "message"), [([2], [0], "2 sequences"), ([0], [8], "0 to 7"), ([0, 1], [0, 0], "1 ids")]
)
def test_refuses_tokens_that_the_program_has_no_room_for(sequences, positions, message):
    bench = Bench()
    program = bench.program(op.KVUpdate(bench.buffer(1, 2), 0, bench.buffer(2, 3, 2, 1, 1, use="cache"), False), span=8)
    with pytest.raises(ValueError, match=message):
        Machine(program).run(program, [0], sequences, positions)


def test_refuses_steps_that_would_overrun():
    bench = Bench()
    buffer = bench.buffer(1, 2)
    with pytest.raises(ValueError, match="do not agree"):
        bench.run(op.add(buffer, bench.buffer(1, 3)))
    with pytest.raises(ValueError, match="leave its rectangle"):
        bench.run(Multicast(buffer=buffer, group=Group("x", 6, 2), **AT))


def test_results_do_not_depend_on_the_threads():
    def result(threads):
        numba.set_num_threads(threads)
        bench = Bench()
        (source, _), (weights, _), target = bench.random(16, 90), bench.random(1, 90, 90), bench.buffer(16, 90)
        lines = Group("x", COLUMNS), Group("y", ROWS)
        reduces = [Reduce(buffer=target, group=each, algorithm="tree", **AT) for each in lines]
        bench.run(op.Linear(source, Tile(weights), None, target, "y"), *reduces)
        return bench[target]

    np.testing.assert_array_equal(result(1), result(numba.config.NUMBA_NUM_THREADS))


def test_threads_that_get_too_little_time_stand_down_for_a_while():
    throttle = ThreadThrottle()
    throttle.record(8, started=0, now=1, cpu_seconds=7)
    assert throttle.size(8, now=1) == 8
    throttle.record(8, started=1, now=2, cpu_seconds=3)
    assert (throttle.size(8, now=2), throttle.size(2, now=2)) == (3, 2)
    assert throttle.size(8, now=7) == 8, "The rest ends even for a worker that has had nothing to do."


def python(script, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]), **variables}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_compiling_is_announced_once_and_only_while_the_cache_lacks_a_whole_kernel(tmp_path):
    script = """
from waferscale.wafer.executor import when_compiling
from waferscale.wafer.kernels.arithmetic.elementwise import clear
said = []
with when_compiling(lambda: said.append(1)):
    clear.address([0, 0, 0, 0, 1, 0])
assert len(said) == {}
"""
    for damaged, length in ((None, 0), ("*.nbi", 0), ("*.nbc", 20)):
        for path in tmp_path.rglob(damaged) if damaged else ():
            path.write_bytes(path.read_bytes()[:length])
        python(script.format(1), NUMBA_CACHE_DIR=str(tmp_path))
    python(script.format(0), NUMBA_CACHE_DIR=str(tmp_path))


def test_sizing_needs_no_numba():
    python("import sys; from waferscale.wafer.executor import host_bytes; assert 'numba' not in sys.modules")


def test_fp16_on_a_cpu_without_conversion_instructions():
    script = """
import numpy as np
from executor_helpers import Bench
exact = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
values = np.concatenate([exact, exact[:-1] / 2 + exact[1:] / 2, exact * 1.0003, [65519, 65520, 1e-9]]).astype("f4")
bench = Bench()
buffer = bench.buffer(len(values), values=values, dtype="fp16")
bench.run()
np.testing.assert_array_equal(bench[buffer][0, 0], values.astype(np.float16))
"""
    python(script, NUMBA_CPU_NAME="generic", PYTHONWARNINGS="ignore")
