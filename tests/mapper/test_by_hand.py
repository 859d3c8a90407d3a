"""One token of a tiny Llama on a 2x2 mesh, counted with pencil and paper."""

import numpy as np
from small_problems import mesh

from waferscale.mapper.problem import Mapping, MappingProblem, PlacedStage, Shard
from waferscale.models.load import load_model
from waferscale.models.random_weights import RandomWeights
from waferscale.runtime.decoder import Decoder
from waferscale.wafer.analysis.traffic import Passes, analyse, link_bytes
from waferscale.wafer.executor import Machine
from waferscale.wafer.ir.program import Region

CONFIG = {
    "model_type": "llama",
    "hidden_size": 4,
    "intermediate_size": 6,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": 10,
    "max_position_embeddings": 8,
    "rms_norm_eps": 1e-5,
}

# Over two cores, a reduce is one message to core 0 and a multicast one from it. These are their fp32 wavelets at
# position 5. A core holds 2 hidden features, 2 of the head's 4, 3 of 6 cached tokens, 3 inner features and 5 logits.
REDUCED_X = {"embedding": 2, "scores": 3, "attention output": 2, "mlp output": 2, "argmax": 2}
MULTICAST_X = {"token id": 1, "three norms": 6, "attention weights": 3, "argmax": 2}
REDUCED_Y = {"q, k and v": 6, "values": 2, "up and gate": 6, "logits": 5}
MULTICAST_Y = {"q, k and v": 6, "values": 2, "gate times up": 3, "logits": 5}
BOTH_WAYS_IN_COLUMN_0 = {"three norms": 3, "softmax maximum and sum": 2}


def test_traffic_equals_the_count_by_hand():
    spec = load_model(CONFIG, dtype="fp32").spec
    shards = tuple(Shard.whole(index, op) for index, op in enumerate(spec.ops))
    mapping = Mapping(
        MappingProblem(spec, mesh(2, 2), 8, kv_dtype="fp32"), (PlacedStage("all", Region(0, 0, 0, 2, 2), shards),)
    )
    program = Decoder(mapping, 1, 6).program(1, 5)

    expected = np.zeros((4, 2, 2), int)
    expected[0, :, 0], expected[1, :, 1] = 4 * sum(MULTICAST_X.values()), 4 * sum(REDUCED_X.values())
    expected[2, 0, :], expected[3, 1, :] = 4 * sum(MULTICAST_Y.values()), 4 * sum(REDUCED_Y.values())
    expected[[2, 3], [0, 1], 0] += 4 * sum(BOTH_WAYS_IN_COLUMN_0.values())
    assert expected.sum() == 504

    analysed = analyse([Passes(program)])
    assert (analysed.bytes, analysed.byte_hops, analysed.max_link_bytes) == (504, 504, 96)
    np.testing.assert_array_equal(link_bytes([Passes(program)], 0), expected)
    with Machine(program) as machine:
        machine.load(RandomWeights(spec, 0).read)
        np.testing.assert_array_equal(machine.run(program, [3], [0], [5]).moved().link_bytes(0), expected)
