"""Random models on random meshes: the cores compute what NumPy does, and move what the analysis and the oracle say."""

import random
from dataclasses import replace

import numpy as np
import pytest
from family_variants import VARIANTS
from hop_oracle import Oracle
from small_problems import FAMILIES, first_problem, mesh
from stateful_configs import STATEFUL, stateful_config

from waferscale.mapper.diagnose import NoFit
from waferscale.mapper.driver import map_problem
from waferscale.mapper.problem import Mapping, MappingProblem, PlacedStage, Shard
from waferscale.mapper.schedule import prefill_phase
from waferscale.models import reference
from waferscale.models.load import load_model
from waferscale.models.ops import Indexer, LatentAttention, Recurrent
from waferscale.models.random_weights import RandomWeights
from waferscale.runtime.decoder import Decoder, prefill
from waferscale.wafer.analysis.traffic import Passes, analyse, link_bytes
from waferscale.wafer.executor import Machine
from waferscale.wafer.ir.program import Region


def assert_counted_alike(program, outcome):
    passes, moved = [Passes(program, trace=outcome.trace)], outcome.moved()
    analysed, oracle = analyse(passes), Oracle(program, outcome.trace)
    assert (moved.bytes, moved.wafer_link_bytes) == (oracle.bytes, oracle.wafer_link_bytes)
    assert moved.byte_hops == oracle.links.total()
    for key in ("bytes", "byte_hops", "max_link_bytes", "wafer_link_bytes"):
        assert getattr(moved, key) == getattr(analysed, key), key
    for wafer in {stage.region.wafer for stage in program.stages}:
        np.testing.assert_array_equal(moved.link_bytes(wafer), link_bytes(passes, wafer))
        loads = moved.link_bytes(wafer)
        assert all(loads[link[1:]] == size for link, size in oracle.links.items() if link[0] == wafer)
    assert all(stage.end <= program.hardware.sram_bytes for stage in program.stages)


@pytest.mark.parametrize("seed", range(40))
def test_a_problem_that_does_not_fit_fails_with_numbers(seed):
    with pytest.raises(NoFit) as caught:
        map_problem(first_problem(random.Random(seed), fitting=False))
    assert caught.value.failure.needed_bytes > caught.value.failure.available_bytes >= 0


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS, *STATEFUL])
def test_a_mapping_computes_the_reference(family, seed):
    rng = random.Random(f"{family} {seed}")
    problem = first_problem(rng, True, family)
    assert_computes_the_reference(map_problem(problem).for_length(problem.context), rng, seed)


def in_pieces(spec, pieces):
    """Give every operator a wafer of its own, or several for those that `pieces` splits."""
    shards = [piece for each in enumerate(spec.ops) for piece in pieces(Shard.whole(*each))]
    return tuple(PlacedStage(s.name, Region(wafer, 0, 0, 3 + wafer % 8, 5), (s,)) for wafer, s in enumerate(shards))


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "qwen3_next", "nemotron_h"])
def test_stateful_operators_split_by_heads_groups_and_sequences(family):
    def pieces(whole):
        if not isinstance(whole.op, LatentAttention | Indexer | Recurrent):
            return [whole]
        parts = (range(22), range(22, 64)) if whole.op.shards_batch else [whole.inner]
        outers = filter(None, (whole.outer[:1], whole.outer[1:]))
        return [replace(whole, outer=outer, inner=inner) for outer in outers for inner in parts]

    rng = random.Random(family)
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 3, "index_topk": 4, "n_groups": 3, "mamba_num_heads": 6}
    sizes |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    spec = load_model(stateful_config(rng, family) | sizes, dtype="fp32").spec
    problem = MappingProblem(spec, mesh(10, 5, 8192), 60, batch=3, wafers=None, kv_dtype="fp32")
    assert_computes_the_reference(Mapping(problem, in_pieces(spec, pieces)), rng, 0)


def assert_computes_the_reference(mapping, rng, seed):
    problem = mapping.problem
    weights = RandomWeights(problem.spec, seed)
    texts = [
        [rng.randrange(problem.spec.vocab) for _ in range(rng.randint(3, problem.context))]
        for _ in range(problem.batch)
    ]
    expected = [reference.logits(mapping.problem.spec, weights, text) for text in texts]

    decoder = Decoder(mapping, problem.batch, problem.context)
    machine = Machine(decoder.program(1, 0))
    machine.load(weights.read, None)
    for sequence, text in enumerate(texts):
        passes = list(prefill(machine, prefill_phase(mapping, len(text) - 3), sequence, text))
        for program, outcome in passes[-2:]:
            assert_counted_alike(program, outcome)
    for back in (3, 2, 1):
        positions = [len(text) - back for text in texts]
        step = decoder.step(machine, [text[-back] for text in texts], range(problem.batch), positions, logits=True)
        np.testing.assert_allclose(step.logits, [rows[-back] for rows in expected], atol=2e-4)
        assert step.tokens == step.logits.argmax(axis=1).tolist()
    for run, outcome in zip(step.phase.passes, step.outcomes, strict=True):
        assert_counted_alike(run.program, outcome)
