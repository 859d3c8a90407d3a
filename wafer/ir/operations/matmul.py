"""Matmuls with a core's tile of weights."""

from dataclasses import dataclass

from waferscale.wafer.ir.memory import Axis, Buffer, Size, Tile, least
from waferscale.wafer.ir.operations.base import KernelCall, Operation, Routing, Work


@dataclass(frozen=True, slots=True)
class Lookup(Operation):
    """target[t] = the table's row for id source[t], or zeros if another core owns it. Column 0 begins at `start`."""

    source: Buffer
    table: Tile
    target: Buffer
    start: int

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (Work(rows, self.table.inputs),)

    def in_bounds(self) -> bool:
        return bool(self.source.width == 1 and self.target.width == self.table.inputs)

    def kernel(self) -> KernelCall:
        return KernelCall("matmul.lookup", rows=_common_rows(self))


@dataclass(frozen=True, slots=True)
class Linear(Operation):
    """target[t] = weights @ source[t, :inputs], a partial sum to reduce along `axis`.

    The bias is sharded along that axis, and so stored once: core p adds those from p x `bias.inputs`, counted through
    the outputs of all the experts.
    """

    source: Buffer
    weights: Tile
    bias: Tile | None
    target: Buffer
    axis: Axis

    def work(self, rows: Size) -> tuple[Work, ...]:
        tile = self.weights
        scaling = tuple(Work(rows * each.width, tile.outputs) for each in tile.buffers[1:])
        adding = (Work(rows, least(self.bias.inputs, tile.outputs)),) if self.bias else ()
        return Work(rows * tile.inputs, tile.outputs, tile.values), *scaling, *adding

    def in_bounds(self) -> bool:
        tile = self.weights
        biased = self.bias is None or self.bias.values.shape[:2] == (1, 1)
        return bool(self.source.width >= tile.inputs and self.target.width == tile.outputs and biased)

    def kernel(self) -> KernelCall:
        return KernelCall(
            "matmul.linear",
            rows=_common_rows(self),
            target_width=self.target.width,
            filled=self.weights,
            **self._operands(),
        )

    def _operands(self) -> dict[str, object]:
        bias = self.bias.inputs if self.bias else 0, self.axis == "y"
        return {"width": self.source.width, "biases": self.bias, "bias": bias}


@dataclass(frozen=True, slots=True)
class ExpertUp(Linear):
    """For each hit i: target[i] = weights[its expert] @ source[its token], and that expert's bias as in `Linear`."""

    routing: Routing
    weighted: bool = False
    """The expert's weight multiplies the source."""

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (*Linear.work(self, rows), Work(rows if self.weighted else 0, self.weights.inputs))

    def in_bounds(self) -> bool:
        routing = self.routing
        room = self.target.tokens >= self.source.tokens * min(routing.chosen, len(routing.held))
        return Linear.in_bounds(self) and room and self.weights.values.shape[0] == len(routing.held)

    def covers(self, tokens: int, stage_rows: int) -> bool:
        return self.routing.fits(self.source, self.target)

    def kernel(self) -> KernelCall:
        return _experts(self, down=False)


@dataclass(frozen=True, slots=True)
class ExpertDown(Linear):
    """target[t] = the sum over token t's hits i of its weight x (weights[its expert] @ source[i] + bias), or zeros."""

    routing: Routing
    weighted: bool = True
    """Otherwise every weight is taken as one."""

    def work(self, rows: Size) -> tuple[Work, ...]:
        return (*Linear.work(self, rows), Work(rows if self.weighted else 0, self.weights.inputs))

    def in_bounds(self) -> bool:
        return Linear.in_bounds(self) and self.weights.values.shape[0] == len(self.routing.held)

    def covers(self, tokens: int, stage_rows: int) -> bool:
        return self.routing.fits(self.target, self.source)

    def kernel(self) -> KernelCall:
        return _experts(self, down=True)


def _experts(matmul: ExpertUp | ExpertDown, down: bool) -> KernelCall:
    route = matmul.routing.route
    tokens = {"total": route.tokens, "passes": (0, 0, 0), "route": route, "choice": matmul.routing}
    gates = route if matmul.weighted else None
    return KernelCall("experts.experts", gates=gates, down=down, **tokens, **matmul._operands())


@dataclass(frozen=True, slots=True)
class Reshard(Operation):
    """Take a vector that is sharded along `axis` to the other axis, as a matmul with the identity would.

    target[t] is a partial sum to reduce along `axis`: the elements that both of the core's shards have, and else zeros.
    The source's shards begin at element `start` of the target.
    """

    source: Buffer
    target: Buffer
    axis: Axis
    start: int = 0

    def work(self, rows: Size) -> tuple[Work, ...]:
        return Work(1, rows * self.target.width), Work(rows, least(self.source.width, self.target.width))

    def in_bounds(self) -> bool:
        return True

    def kernel(self) -> KernelCall:
        widths = {"width": self.source.width, "size": self.target.width}
        return KernelCall("matmul.reshard", rows=_common_rows(self), along_y=self.axis == "y", **widths)


def _common_rows(matmul: Lookup | Linear | Reshard) -> Size:
    return min(matmul.source.tokens, matmul.target.tokens)
