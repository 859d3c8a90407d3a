"""Each promise of the verifier, broken on purpose."""

from dataclasses import replace

import pytest
from small_problems import mesh

from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.lowering.verify import InvalidProgram, verify
from waferscale.mapper.problem import MappingProblem
from waferscale.models.load import load_model
from waferscale.wafer.ir.operations import Linear
from waferscale.wafer.ir.program import Group
from waferscale.wafer.ir.steps import Compute, Multicast, Reduce

SPEC = load_model("toy").spec


@pytest.fixture(scope="module")
def program():
    return decode_program(
        map_problem(MappingProblem(SPEC, mesh(8, 8, code_reserve_bytes=64), 32, layers_per_stage=2)), 1, 32
    )


def with_stage(program, **changes):
    return replace(program, stages=(replace(program.stages[0], **changes), *program.stages[1:]))


def moved(program, name, address):
    addresses = program.stages[0].addresses
    return with_stage(program, addresses={b: address if b.name == name else at for b, at in addresses.items()})


def address_of(program, name):
    return next(at for buffer, at in program.stages[0].addresses.items() if buffer.name == name)


def with_first(program, matches, change):
    index = next(index for index, step in enumerate(program.steps) if matches(step))
    return replace(program, steps=(*program.steps[:index], change(program.steps[index]), *program.steps[index + 1 :]))


def is_linear(step):
    return isinstance(step, Compute) and isinstance(step.operation, Linear)


FAULTS = {
    "needs .* of SRAM": lambda p: moved(p, "x", 49150),
    "code reserve": lambda p: moved(p, "embed.table", 0),
    "overlap in stage": lambda p: moved(p, "h", address_of(p, "x")),
    "overlap on wafer": lambda p: with_stage(p, region=p.stages[1].region),
    "off the 8x8 mesh": lambda p: with_stage(p, region=replace(p.stages[0].region, x=8)),
    "before anything writes it": lambda p: replace(p, steps=p.steps[1:]),
    "has no address": lambda p: with_stage(
        p, addresses={b: a for b, a in p.stages[0].addresses.items() if b.name != "h"}
    ),
    "another stage": lambda p: with_first(p, is_linear, lambda step: replace(step, stage=1)),
    "do not agree": lambda p: with_first(
        p, is_linear, lambda step: replace(step, operation=replace(step.operation, target=step.operation.source))
    ),
    "leaves its region": lambda p: with_first(
        p, lambda s: isinstance(s, Reduce), lambda s: replace(s, group=Group("x", 9))
    ),
    "no copy of it": lambda p: with_first(p, lambda s: s.roots_of, lambda s: replace(s, roots_of=None)),
    "sends more than": lambda p: with_first(p, lambda s: isinstance(s, Multicast), lambda s: replace(s, front=99)),
    "are on no core": lambda p: replace(
        p, loads=tuple(replace(load, parts=load.parts[:1]) if len(load.parts) > 1 else load for load in p.loads)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(program, message):
    with pytest.raises(InvalidProgram, match=message):
        verify(FAULTS[message](program), SPEC)


def test_operators_reuse_the_same_scratch(program):
    stage = program.stages[0]
    assert stage.bytes_of("buffers") < sum(buffer.bytes for buffer in stage.addresses if buffer.use == "buffers") / 2
