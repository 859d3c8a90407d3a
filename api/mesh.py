"""`Mesh`: a mesh program written by hand, with the mapper's verifier and the real executor."""

from waferscale.api import summaries
from waferscale.api.describe import list_steps
from waferscale.api.mesh_results import MeshResult
from waferscale.api.results import StageSummary
from waferscale.common.errors import InputError
from waferscale.mapper.lowering.verify import verify
from waferscale.runtime.host import check_memory
from waferscale.runtime.mesh.program import MeshProgram
from waferscale.wafer.analysis.colors import count_colors
from waferscale.wafer.analysis.timing import time_pass
from waferscale.wafer.analysis.traffic import Passes


class Mesh(MeshProgram):
    """A rectangle of cores, and a program for it. Each step is taken by every core, on its own SRAM.

    Place data with `array`, `scatter`, `matrix`, `vector`, `allocate` and `put`. Compute with a kernel of your own, by
    `compute`, or with `matvec`, `add` and `activate`. Communicate with `shift`, `permute`, `send`, `multicast` and
    `reduce`. Then `run`. A mistake raises `InputError` and leaves the program as it was.
    """

    def run(self, *, simulate: bool = False) -> MeshResult:
        """Verify the program, and execute it from its start. `simulate` also replays its messages as wavelets."""
        from waferscale.wafer.executor import Machine, host_bytes

        if not self._buffers:
            raise InputError("The program has no data and no steps yet: start with mesh.array or mesh.scatter.")
        program, hardware = self._program(), self._hardware
        verify(program)
        # The result keeps a copy of the SRAM, and reading an array out takes one more.
        check_memory(3 * host_bytes([program]), advice="fewer cores or smaller arrays.")
        with Machine(program) as machine:
            machine.prepare(program)
            for buffer, values in self._placed.items():
                machine.poke(buffer, values)
            outcome = machine.run(program, ids=[0], sequences=[0], positions=[0])
            data = {each: (holders, machine.peek(each._buffer)) for each, holders in self._holders.items()}
        passes, time, stage = (Passes(program),), time_pass(program), program.stages[0]
        summary = StageSummary(
            **vars(summaries.rectangle(stage.name, stage.region)),
            weight_bytes=stage.bytes_of("weights"),
            cache_bytes=0,
            buffer_bytes=stage.bytes_of("buffers"),
            used_bytes=stage.end,
            busy_cycles=time.cycles,
        )
        replayed = None
        if simulate:
            from waferscale.wafer.fabric.replay import replay

            replayed = replay(program)
        return MeshResult(
            hardware=hardware.name,
            mesh=(self.width, self.height),
            sram_bytes=hardware.sram_bytes,
            code_reserve_bytes=hardware.code_reserve_bytes,
            stages=(summary,),
            traffic=summaries.executed(passes, 0, [outcome]),
            cycles=time.cycles,
            by_cause=time.by_cause,
            limit=summaries.limit(time.by_cause),
            colors=count_colors(program),
            program=list_steps(program, time),
            simulation=replayed.to_json() if replayed else None,
            _hardware=hardware,
            _passes=passes,
            _data=data,
            _replay=replayed,
        )
