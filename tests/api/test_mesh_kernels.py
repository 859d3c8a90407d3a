"""Users' own kernels, against the same functions run by Python on NumPy arrays."""

import math
from types import ModuleType, SimpleNamespace

import numba
import numpy as np
import pytest

from waferscale import InputError, Mesh

WEIGHTS, OFFSETS = np.array([0.5, 2.0]), [1.0, 10.0]
helpers = ModuleType("helpers")
helpers.twice = lambda value: 2 * value


def poke(values, index):
    values[index] = 1


unchecked_poke = numba.njit(poke)


def mixed(core, block, cube, scale):
    """Helpers, constants, a matmul, a number, and an in-place operand that overlaps its output."""
    for j in range(3):
        cube[1, 0, j] = helpers.twice(core.x) + math.sqrt(core.y) * OFFSETS[1] + WEIGHTS[1] * scale
    cube[0, 1, 2] = (block @ block.T)[1, 0] + block[0].dot(block[1]) + np.max(block)
    poke(block[0], 0)
    later = block[1, 1:]
    later += block[1, :-1]


def test_a_kernel_computes_what_python_does_on_each_core():
    mesh, values = Mesh(11, 2), np.random.default_rng(0).normal(size=(4, 33)).astype(np.float32)
    block, cube = mesh.scatter("block", values), mesh.array("cube", (2, 2, 3))
    free = mesh.free_bytes
    mesh.compute(mixed, block, cube, 0.25, flops=100)
    mesh.compute(mixed, block, cube, 3.0, flops=100)
    result = mesh.run()
    assert free - mesh.free_bytes == WEIGHTS.nbytes
    for y, x in np.ndindex(2, 11):
        twins = values[2 * y : 2 * y + 2, 3 * x : 3 * x + 3], np.zeros((2, 2, 3), np.float32)
        for scale in (0.25, 3.0):
            mixed(SimpleNamespace(x=x, y=y), *twins, scale)
        for array, twin in zip((block, cube), twins, strict=True):
            np.testing.assert_allclose(result.read(array, core=(x, y)), twin, rtol=1e-5, atol=1e-5)
    assert result.traffic.bytes == 0


def test_a_closure_keeps_the_values_that_it_had_and_an_equal_one_is_compiled_once():
    mesh = Mesh(2)
    total = mesh.array("total", 1)
    for digit in (1, 2, 1, 2):

        def append(core, source, target):
            target[0] = 10 * source[0] + digit  # noqa: B023

        mesh.compute(append, total, total, flops=2)
    assert mesh.run().read(total) == 1212
    assert len({id(step.kernel) for step in mesh._steps}) == 2


def idle(core, values):
    pass


def test_a_kernel_costs_what_a_built_in_matvec_of_as_many_flops_does():
    own, built_in = Mesh(1), Mesh(1)
    own.compute(idle, own.array("a", 1), flops=2 * 20 * 30)
    built_in.matvec("y", built_in.matrix("W", np.ones((20, 30))), built_in.vector("x", np.ones(30)))
    assert own.run().by_cause["compute"] == pytest.approx(built_in.run().by_cause["compute"])


def overrun(core, values):
    unchecked_poke(values, 3 + core.y)


def short_operand(core, values):
    np.add(values[:2], values[:2], out=values)


def picky(core, values):
    if core.x == 1:
        raise ValueError("not here")


def untyped(core, values):
    values[0] = core.z


def returning(core, values):
    return values[0]


def recursive(core, values):
    recursive(core, values)


def flat(core, values):
    values.flat[99] = 1


def hoarding(core, values, table=np.ones(10_000)):  # noqa: B008
    pass


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (overrun, r"overrun overran an array on core 0,1.*index 4 is out of bounds.*\n.*values\[index\] = 1"),
        (short_operand, "short_operand raised ValueError on core 0,0.*broadcast"),
        (picky, "picky raised ValueError on core 1,0.*not here"),
        (untyped, r"untyped does not compile: Unknown attribute 'z'.*\n.*values\[0\] = core.z"),
        (returning, "returning returns a value"),
        (recursive, "recursive calls itself"),
        (flat, "uses flat"),
        (hoarding, "kernel hoarding names does not fit"),
        (lambda values: None, "must take the core and then"),
        ("relu", "plain function"),
    ],
)
def test_a_faulty_kernel_is_named_with_the_cause(kernel, words):
    mesh = Mesh(2, 2)
    with pytest.raises(InputError, match=words):
        mesh.compute(kernel, mesh.array("values", 4), flops=1)
        mesh.run()


def test_bounds_are_checked_even_if_the_environment_turns_them_off(monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 0)
    mesh = Mesh(1)
    mesh.compute(lambda core, values: poke(values, -2), mesh.array("values", 1))
    with pytest.raises(InputError, match="overran"):
        mesh.run()
    assert numba.config.BOUNDSCHECK == 0


def test_a_kernel_needs_a_vector_on_every_core():
    mesh = Mesh(2, 2)
    with pytest.raises(InputError, match=r"multicast\(x, along='y'\)"):
        mesh.compute(idle, mesh.vector("x", [1, 2]))
