"""The kernels that a core can run, as descriptions: their operands, their meaning and the work that they take.

A kernel sees one core's buffers, that core's row and column, and the sequence and position of each token of the pass.
It covers every token slot of its buffers. It computes in fp32 and rounds to the storage type when it writes.
`wafer.kernels` implements them.
"""

from waferscale.wafer.ir.operations.attention import ApplyRope, KVUpdate, Scores, Softmax, Values
from waferscale.wafer.ir.operations.base import Approximate, Operation, Routing, Work
from waferscale.wafer.ir.operations.elementwise import Activate, Add, Moments, Normalise
from waferscale.wafer.ir.operations.matmul import ExpertDown, ExpertUp, Linear, Lookup
from waferscale.wafer.ir.operations.selection import Gate, TopK

Matmul = Lookup | Linear | Scores
"""The operations that make partial sums, and so can be the kernel of a distributed GEMM."""

__all__ = [
    "Activate",
    "Add",
    "ApplyRope",
    "Approximate",
    "ExpertDown",
    "ExpertUp",
    "Gate",
    "KVUpdate",
    "Linear",
    "Lookup",
    "Matmul",
    "Moments",
    "Normalise",
    "Operation",
    "Routing",
    "Scores",
    "Softmax",
    "TopK",
    "Values",
    "Work",
]
