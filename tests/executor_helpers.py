"""Small Programs built by hand, for the executor's tests."""

import numpy as np

from waferscale.wafer.executor import Machine
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.memory import BITS, Buffer
from waferscale.wafer.ir.operations import Operation
from waferscale.wafer.ir.program import Origin, Program, Region, Stage
from waferscale.wafer.ir.steps import Compute

HARDWARE = Hardware(
    name="test",
    width=24,
    height=20,
    clock_hz=1e9,
    sram_bytes=1 << 20,
    code_reserve_bytes=1024,
    sram_read_bytes_per_cycle=8,
    fmac_16=4,
    fmac_mixed=2,
    fmac_32=1,
    link_bytes_per_s=1e9,
    link_latency_s=1e-6,
)
AT = {"origin": Origin("test", "test"), "stage": 0}
ROWS, COLUMNS = 3, 11  # two groups of eight cores in a row, the second padded


class Bench:
    """Hands out buffers one after another, and runs steps on them."""

    def __init__(self, *regions):
        self.regions = regions or (Region(0, 2, 1, COLUMNS, ROWS),)
        self.values = {}
        self.rng = np.random.default_rng(0)

    def buffer(self, *shape, values=np.nan, dtype="fp32", use="buffers", stage=0, token_sharding=None):
        """Unless it is given values it holds NaN, which stands for whatever an earlier buffer left there."""
        buffer = Buffer(f"b{len(self.values)}", stage, use, dtype, BITS[dtype], shape, token_sharding)
        self.values[buffer] = values
        return buffer

    def random(self, *shape, stage=0, **options):
        region = self.regions[stage]
        values = self.rng.standard_normal((region.rows, region.columns, *shape)).astype(np.float32)
        return self.buffer(*shape, values=values, stage=stage, **options), values

    def program(self, *steps, tokens=1, loads=(), span=1 << 20):
        stages = []
        for number, region in enumerate(self.regions):
            own = sorted((b for b in self.values if b.stage == number), key=lambda b: b.use == "buffers")
            starts = np.cumsum([HARDWARE.code_reserve_bytes] + [b.bytes for b in own]).tolist()
            stages.append(Stage(f"s{number}", region, dict(zip(own, starts, strict=False))))
        steps = tuple(Compute(operation=s, **AT) if isinstance(s, Operation) else s for s in steps)
        return Program(HARDWARE, tuple(stages), tuple(loads), steps, tokens, span)

    def run(self, *steps, positions=(0,), sequences=None, ids=None, **options):
        program = self.program(*steps, tokens=len(positions))
        self.machine = Machine(program)
        for buffer, values in self.values.items():
            self.machine.poke(buffer, values)
        zeros = [0] * len(positions)
        return self.machine.run(program, ids or zeros, sequences or zeros, positions, **options)

    def __getitem__(self, buffer):
        return self.machine.peek(buffer)


def close(actual, expected, tolerance=2e-6):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=tolerance, atol=tolerance)
