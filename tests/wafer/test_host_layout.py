"""What the host does for its own speed and memory changes no result."""

import functools
import itertools
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from executor_helpers import AT, COLUMNS, ROWS, Bench, close
from mesh_checks import loaded
from small_problems import first_problem
from stateful_configs import STATEFUL

from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.lower import decode_program, prefill_program
from waferscale.mapper.schedule import prefill_phase
from waferscale.models.random_weights import RandomWeights
from waferscale.options.setup import resolve
from waferscale.runtime.decoder import prefill
from waferscale.wafer.executor import Machine, assembler, blocks, communication, host_bytes, patterns, reductions
from waferscale.wafer.executor.partial_sums import sums_by_block
from waferscale.wafer.ir import operations as op
from waferscale.wafer.ir.collectives import ALGORITHMS
from waferscale.wafer.ir.memory import Even, Load, Tile
from waferscale.wafer.ir.program import Group, Region
from waferscale.wafer.ir.steps import Reduce
from waferscale.wafer.kernels.host import interpreter


def linear(tokens, inputs):
    bench = Bench()
    (source, x), (weights, w) = bench.random(tokens, inputs), bench.random(1, 7, inputs, use="weights")
    target = bench.buffer(tokens, 7)
    bench.run(op.Linear(source, Tile(weights), None, target, "y"))
    close(bench[target], np.einsum("rcti,rcoi->rcto", x, w[:, :, 0]), 1e-5)
    return bench[target]


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 6), (5, 3), (2, 14)])
def test_a_kernel_that_is_compiled_for_its_sizes_gives_the_same_bits(monkeypatch, tokens, inputs):
    general = linear(tokens, inputs)
    monkeypatch.setattr(assembler, "_HOT_GROUPS", 1)
    np.testing.assert_array_equal(linear(tokens, inputs), general)


def through_experts(tokens):
    """So many tokens and experts take several lists of hits, and more than one word of bits."""
    bench, held = Bench(), range(3, 73)
    chosen = np.array([bench.rng.permutation([0, 3, 4, 40, 66, 67, 72, 79])[:3] for _ in range(tokens)])
    gates = bench.rng.random(chosen.shape)
    routing = op.Routing("moe", bench.buffer(tokens, 6, values=np.hstack([gates, chosen])), held, 80, 3)
    (source, x), (up, u), (down, d) = bench.random(tokens, 5), bench.random(70, 4, 5), bench.random(70, 7, 4)
    hidden, target = bench.buffer(3 * tokens, 4), bench.buffer(tokens, 7)
    bench.run(
        op.ExpertUp(source, Tile(up), None, hidden, "y", routing),
        op.ExpertDown(hidden, Tile(down), None, target, "x", routing),
    )
    weight = (gates[..., None] * (chosen[..., None] == np.array(held))).sum(axis=1)
    close(bench[target], np.einsum("te,rceoh,rcehi,rcti->rcto", weight, d, u, x, optimize=True), 1e-4)
    return bench[target]


@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_that_are_compiled_for_their_sizes_give_the_same_bits(monkeypatch, tokens):
    general = through_experts(tokens)
    monkeypatch.setattr(assembler, "_HOT_GROUPS", 1)
    np.testing.assert_array_equal(through_experts(tokens), general)


def reduced(axis, algorithm, runs, dtype, combine):
    """Nineteen elements are a whole block of a row's and a part of one, and for a column an odd number."""
    bench = Bench(Region(0, 0, 0, 19, 19))
    (buffer, _), group = bench.random(1, 19, dtype=dtype), Group(axis, 18 // runs, runs)
    moved = bench.run(Reduce(buffer=buffer, group=group, algorithm=algorithm, combine=combine, **AT)).moved()
    return np.take(bench[buffer], [*group.roots, 18], axis=int(axis == "x")), moved.byte_hops


@pytest.mark.parametrize(
    "how",
    [
        ("x", "tree", 2, "fp32", "sum"),
        ("x", "two-phase", 1, "bf16", "sum"),
        ("y", "chain", 1, "fp16", "sum"),
        ("y", "tree", 1, "fp32", "sum"),
        ("y", "star", 1, "fp32", "max"),
    ],
)
def test_a_reduction_that_is_compiled_for_its_tree_gives_the_same_bits(monkeypatch, how):
    general, hops = reduced(*how)
    monkeypatch.setattr(assembler, "_HOT_GROUPS", 1)
    monkeypatch.setattr(reductions, "_TREE_USES", 1)
    monkeypatch.setattr(reductions, "_tree", trees := Mock(wraps=reductions._tree))
    compiled, compiled_hops = reduced(*how)
    np.testing.assert_array_equal(compiled, general)
    assert (compiled_hops, trees.call_count) == (hops, 1)


def attended(sequences, heads, members, features):
    bench, tokens, shape = Bench(), len(sequences), (heads, members, features)
    (queries, q), (cache, kv) = (
        bench.random(tokens, math.prod(shape)),
        bench.random(2, 6, 2, heads, features, use="cache"),
    )
    scores, mixed = bench.buffer(tokens, heads * members * 5), bench.buffer(*queries.shape)
    steps = op.Scores(queries, cache, scores, members, 5), op.Values(scores, cache, mixed, members, 5)
    bench.run(*steps, positions=range(tokens), sequences=sequences)
    keys, values = np.moveaxis(kv[:, :, sequences, :5], 4, 0)
    expected = np.einsum("rcthmf,rctshf,rctshg->rcthmg", q.reshape(ROWS, COLUMNS, tokens, *shape), keys, values)
    close(bench[mixed], expected.reshape(q.shape), 1e-4)
    return bench[mixed]


@pytest.mark.parametrize("how", [([1] * 5, 2, 3, 4), ([0, 1, 0, 1, 1], 2, 3, 4), ([1], 1, 1, 3)])
def test_attention_that_is_compiled_for_its_heads_gives_the_same_bits(monkeypatch, how):
    general = attended(*how)
    monkeypatch.setattr(assembler, "_HOT_GROUPS", 1)
    np.testing.assert_array_equal(attended(*how), general)


def test_cores_whose_tile_is_all_padding_give_only_their_part_of_the_bias():
    bench = Bench()
    (source, x), (bias, b) = bench.random(2, 3), bench.random(1, 1, 1, use="weights")
    tile, target = Tile(bench.buffer(1, 3, 3, use="weights")), bench.buffer(2, 3)
    load = Load(tile, (("w", Even("x", 0, 20, 3)),), Even("y", 0, 5, 3))  # The last row and the last panel pad.
    program = bench.program(op.Linear(source, tile, Tile(bias), target, "y"), loads=[load])
    machine, w = Machine(program), bench.rng.standard_normal((20, 5)).astype(np.float32)
    machine.load(lambda _: w)
    for buffer in (source, bias, target):
        machine.poke(buffer, bench.values[buffer])
    machine.run(program, [0], [0], [0])
    tiles = np.pad(w, ((0, 3 * COLUMNS - 20), (0, 3 * ROWS - 5))).reshape(COLUMNS, 3, ROWS, 3)
    close(machine.peek(target), np.einsum("rcti,cori->rcto", x, tiles) + b[..., 0] * np.eye(3)[:, None, None], 1e-5)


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


@pytest.mark.parametrize(("seed", "family"), list(enumerate([None] * 12 + [*STATEFUL])))
def test_fused_and_interleaved_passes_give_what_they_would_step_by_step(monkeypatch, seed, family):
    rng = random.Random(seed)
    while (problem := first_problem(rng, True, family)).batch == 1:
        pass
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", rng.choice([1, 3000, 20_000]))
    monkeypatch.setattr(blocks, "_WHOLE_BYTES", 1)
    program = decode_program(map_problem(problem), 1, problem.context)
    alone, together = machines = Machine(program), Machine(program)
    for machine in machines:
        machine.load(RandomWeights(problem.spec, seed).read)
    batch = [(sequence, 0) for sequence in range(problem.batch)]
    for tokens in (batch, [(1, position) for position in range(1, problem.context)], [(0, 1)]):
        inputs = [([rng.randrange(problem.spec.vocab)], [sequence], [position]) for sequence, position in tokens]
        together._sram.threads_area[:100_000] = 0xFF  # Whatever is read there before it is written is NaN.
        for given, outcome in zip(inputs, together.run_together(program, inputs, logits=True), strict=True):
            expected = alone.run(program, *given, logits=True)
            np.testing.assert_array_equal(outcome.logits, expected.logits)
            assert (outcome.tokens, outcome.trace) == (expected.tokens, expected.trace)
            assert outcome.moved().byte_hops == expected.moved().byte_hops


@pytest.mark.parametrize(("algorithm", "region"), [("meshgemm", "19x5"), ("meshgemm", "4x9"), ("cannon", "11x11")])
def test_a_gemm_that_follows_its_blocks_gives_what_its_rounds_would(monkeypatch, algorithm, region):
    monkeypatch.setattr(communication, "_ROUNDS_TOGETHER", 4)
    options = {"mesh": "20x40", "region": region, "sram": "1MiB", "context": 64, "set": ["num_hidden_layers=2"]}
    mapping = resolve("toy", options, "run").mapping()
    program, last = prefill_program(mapping, 45, 45, algorithm), decode_program(mapping, 1, 46)
    results = []
    for run in (lambda m, given: m.run(program, *given), lambda m, given: m.run_together(program, [given])[0]):
        machine = Machine(last)
        machine.load(RandomWeights(mapping.problem.spec, 0).read)
        moved = run(machine, (range(45), [0] * 45, range(45))).moved()
        results.append((moved.link_bytes(0), machine.run(last, [1], [0], [45], logits=True).logits))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_sum_by_blocks_adds_in_the_order_of_its_messages(algorithm):
    """A sum is written as the set of its two terms, so that only their order may differ."""
    for rows, height in itertools.product((2, 3, 10, 37), (1, 2, 5, 40)):
        pattern, expected = patterns.reduction(group := Group("y", rows), algorithm), dict(enumerate(range(rows)))
        for sender, _, receiver, _ in pattern.table[0].tolist():
            expected[receiver] = frozenset({expected[receiver], expected[sender]})
        tops, middle = range(0, rows, height), group.root // height
        table, _ = sums_by_block(pattern, height, order := (*tops[:middle], *reversed(tops[middle:])))
        flight = {}
        for top in order:
            words, block = iter(table[table[top] :].tolist()), {row: row for row in range(top, top + height)}
            for _ in range(next(words)):
                place, terms = next(words), [(block | flight)[next(words)] for _ in range(next(words))]
                flight[~place] = functools.reduce(lambda a, b: frozenset({a, b}), terms)
        assert flight[~place] == expected[group.root]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_threads_that_share_every_task_give_the_same_bits(monkeypatch, family):
    problem = first_problem(random.Random(1), fitting=True, family=family)
    mapping, last = map_problem(problem), problem.context - 1
    program = decode_program(mapping, 1, problem.context)

    def logits(least_work):
        monkeypatch.setattr(interpreter, "_WORK_FOR_THREADS", least_work)
        work = prefill(prefill_phase(mapping, last), 0, [n % problem.spec.vocab for n in range(last)])
        emulator = loaded(program, RandomWeights(problem.spec, 0))
        *_, (_, outcome) = emulator.run([*work, (program, [([1], [0], [last])])], logits=True)
        return outcome.logits

    np.testing.assert_array_equal(logits(0), logits(math.inf))
