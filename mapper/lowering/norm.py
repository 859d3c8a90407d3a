"""A norm on a rectangle. Only the roots that hold the activation work."""

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.results import result
from waferscale.models.ops import Norm
from waferscale.wafer.ir.operations import (
    Moments,
    Normalise,
)


def lower_norm(b: Builder, op: Norm) -> None:
    sums = b.vector("moments", 1 + op.centred, b.along("x"), "fp32")
    moments = Moments(b.activation(op.reads), sums, 1, b.hidden.size, op.centred)
    gain = b.values([("gain", b.hidden)])
    bias = b.values([("bias", b.hidden)]) if op.bias else None
    with result(b, op) as output, b.on_roots(b.along("x")):
        b.compute(moments)
        b.allreduce(sums, b.along("y"))
        b.compute(Normalise(moments, gain, bias, output, op.hidden, op.eps, split=1))
