"""Nearly full wafers still give a quick mapping."""

import random

import numpy as np
import pytest
from small_problems import mesh, random_config

import waferscale as ws
from waferscale.mapper.driver import Mapper
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.partition import strip_packing, unequal_strips
from waferscale.mapper.problem import MappingProblem
from waferscale.models.load import load_model
from waferscale.models.sizes import weight_bytes
from waferscale.wafer.analysis.timing import time_pass


def unequal(candidates, wafers):
    return filter(None, [unequal_strips.search(candidates, wafers)])


def test_unequal_strips_fit_where_the_tightest_packing_does_and_are_quicker():
    gains = []
    for seed in range(20):
        rng = random.Random(seed)
        spec, width, height = load_model(random_config(rng), dtype="fp32").spec, rng.randint(5, 24), rng.randint(5, 24)
        hardware = mesh(width, height, weight_bytes(spec) // rng.randint(1, 3) // (width * height) + 200)
        problem = MappingProblem(spec, hardware, 8, wafers=None)
        if wafers := Mapper(problem).fewest():
            packed, searched = (Mapper(problem, [each]).map(wafers) for each in (strip_packing.pack, unequal))
            assert searched.wafers <= wafers
            slow, quick = (time_pass(decode_program(each, 1, 8)).cycles for each in (packed, searched))
            gains.append(slow / quick)
    assert len(gains) >= 10 and min(gains) > 0.97 and np.mean(gains) > 1.02


@pytest.mark.parametrize(("name", "wafers", "speed"), [("llama-3.1-70b", 4, 697.6), ("deepseek-v3", 19, 150)])
def test_the_fewest_wafers_are_not_left_slow(name, wafers, speed):
    assert ws.map_model(name, wafers=wafers).timing.tokens_per_s >= speed
