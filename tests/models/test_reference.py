import dataclasses
import json

import numpy as np
import pytest
from hf_checkpoints import POSITIONS, RECORDING, TOKEN_IDS, recorded_cases, seeded_tensors, write_checkpoint

from waferscale.common.errors import InputError
from waferscale.models.checkpoint.reader import open_checkpoint
from waferscale.models.load import load_model
from waferscale.models.random_weights import RandomWeights
from waferscale.models.reference import logits

CASES = recorded_cases()
SIZED = json.loads(RECORDING.with_name("transformers_sizes.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_those_of_transformers(name, tmp_path):
    case = CASES[name]
    spec = load_model(str(write_checkpoint(tmp_path, case["config"], seeded_tensors(case["shapes"])))).spec
    result = logits(spec, open_checkpoint(tmp_path, spec), TOKEN_IDS)
    assert result.dtype == np.float32
    assert result.shape == (len(TOKEN_IDS), spec.vocab)
    np.testing.assert_allclose(result[POSITIONS], case["logits"], atol=1e-4, rtol=0)


def test_every_family_that_executes_has_a_recording():
    executed = {spec.family for each in SIZED if (spec := load_model(each["config"]).spec).executable}
    assert executed <= {load_model(case["config"]).spec.family for case in CASES.values()}


def test_a_model_that_is_only_mapped_is_refused(tmp_path):
    spec = load_model(str(write_checkpoint(tmp_path, CASES["llama"]["config"], {}))).spec
    with pytest.raises(InputError, match="mapped but not executed"):
        logits(dataclasses.replace(spec, executable=False), RandomWeights(spec, 0), [1])
