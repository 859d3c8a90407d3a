"""What the host does for its own speed and memory changes no result."""

import math
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from executor_helpers import COLUMNS, ROWS, Bench, close
from small_problems import first_problem

from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.schedule import prefill_phase
from waferscale.models.random_weights import RandomWeights
from waferscale.runtime.decoder import prefill
from waferscale.wafer.executor import Machine, assembler, host_bytes
from waferscale.wafer.ir import operations as op
from waferscale.wafer.ir.memory import Tile
from waferscale.wafer.ir.program import Region
from waferscale.wafer.kernels import interpreter


def linear(tokens, inputs):
    bench = Bench()
    (source, x), (weights, w) = bench.random(tokens, inputs), bench.random(1, 7, inputs, use="weights")
    target = bench.buffer(tokens, 7)
    bench.run(op.Linear(source, Tile(weights), None, target, "y"))
    close(bench[target], np.einsum("rcti,rcoi->rcto", x, w[:, :, 0]), 1e-5)
    return bench[target]


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 6), (5, 3)])
def test_a_kernel_that_is_compiled_for_its_sizes_gives_the_same_bits(monkeypatch, tokens, inputs):
    general = linear(tokens, inputs)
    monkeypatch.setattr(assembler, "_HOT_GROUPS", 1)
    np.testing.assert_array_equal(linear(tokens, inputs), general)


def test_a_matmul_on_a_processor_with_narrow_vectors():
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "NUMBA_CPU_NAME": "generic"}
    script = "from test_host_layout import linear; linear(5, 3)"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize(("dtype", "lanes"), [("fp16", 11), ("int4", 12)])
def test_a_packed_panel_holds_only_real_cores(dtype, lanes):
    bench = Bench()
    weights, after = (bench.buffer(1, 8, 8, dtype=dtype, use="weights") for _ in range(2))
    source, x = bench.random(2, 8)
    program = bench.program(op.Linear(source, Tile(weights), None, target := bench.buffer(2, 8), "y"))
    assert host_bytes([program], padding_bytes=0) == ROWS * (lanes * 2 * weights.bytes + 16 * 2 * 64)
    w = bench.rng.integers(-7, 8, (ROWS, COLUMNS, 1, 8, 8))
    machine = Machine(program, padding_bytes=0)
    for buffer, values in ((after, 1), (weights, w), (source, x)):
        machine.poke(buffer, values)
    machine.wipe(0, 2 + 9, 1 + 2)
    w[2, 9] = 0
    machine.run(program, [0], [0], [0])
    close(machine.peek(target), np.einsum("rcti,rcoi->rcto", x, w[:, :, 0]), 1e-5)
    assert machine.peek(after).sum() == (ROWS * COLUMNS - 1) * 64


def test_the_buffers_of_many_stages_take_the_room_of_two():
    bench = Bench(*(Region(0, 0, row, 8, 1) for row in range(9)))
    for stage in range(9):
        bench.buffer(1, 100 + 4 * stage, stage=stage)
    assert host_bytes([bench.program()]) == 8 * 4 * (132 + 128)


@pytest.mark.parametrize("seed", range(12))
def test_interleaved_passes_give_what_they_would_one_after_another(seed):
    rng = random.Random(seed)
    while (problem := first_problem(rng, fitting=True)).batch == 1:
        pass
    program = decode_program(map_problem(problem), 1, problem.context)
    alone, together = machines = Machine(program), Machine(program)
    for machine in machines:
        machine.load(RandomWeights(problem.spec, seed).read)
    batch = [(sequence, 0) for sequence in range(problem.batch)]
    for tokens in (batch, [(1, position) for position in range(1, problem.context)]):
        inputs = [([rng.randrange(problem.spec.vocab)], [sequence], [position]) for sequence, position in tokens]
        for given, outcome in zip(inputs, together.run_together(program, inputs, logits=True), strict=True):
            expected = alone.run(program, *given, logits=True)
            np.testing.assert_array_equal(outcome.logits, expected.logits)
            assert (outcome.tokens, outcome.trace) == (expected.tokens, expected.trace)
            assert outcome.moved().byte_hops == expected.moved().byte_hops


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_threads_that_share_every_task_give_the_same_bits(monkeypatch, family):
    problem = first_problem(random.Random(1), fitting=True, family=family)
    mapping, last = map_problem(problem), problem.context - 1
    program = decode_program(mapping, 1, problem.context)

    def logits(least_work):
        monkeypatch.setattr(interpreter, "_WORK_FOR_THREADS", least_work)
        machine = Machine(program)
        machine.load(RandomWeights(problem.spec, 0).read)
        list(prefill(machine, prefill_phase(mapping, last), 0, [n % problem.spec.vocab for n in range(last)]))
        return machine.run(program, [1], [0], [last], logits=True).logits

    np.testing.assert_array_equal(logits(0), logits(math.inf))
