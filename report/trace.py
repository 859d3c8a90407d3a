"""Writes one pass as a trace for Perfetto, in Chrome's JSON format, with a track for each stage."""

import json
from itertools import groupby
from typing import Any

from waferscale.common.files import PathLike, write_atomic
from waferscale.report.scene.floor import Programmed, floor_plan
from waferscale.report.scene.timeline import Event, timeline

FORMAT = 1


def write_trace(result: Programmed, path: PathLike) -> None:
    stages, steps = floor_plan(result).stages, timeline(result)
    # Perfetto keeps the number 0 for the idle task.
    tracks = [{"pid": 1, "tid": index + 1} for index in range(len(stages))]

    def span(name: str, category: str, first: Event, last: Event, **details: Any) -> dict[str, Any]:
        # Both ends go to whole nanoseconds, as the viewer's do, so that slices nest and never overlap.
        start_ns, end_ns = (
            round(cycles / steps.clock_hz * 1e9) for cycles in (first.start_cycles, last.start_cycles + last.cycles)
        )
        times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        return {"ph": "X", "name": name, "cat": category, **tracks[first.stage], **times, "args": details}

    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "stages"}}]
    for index, (track, stage) in enumerate(zip(tracks, stages, strict=True)):
        # The padded number keeps the tracks in order when they are sorted by name.
        name = f"{index:0{len(str(len(stages)))}} {stage.name} (wafer {stage.wafer})"
        events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": name}})
    taken = (event for event in steps.events if not event.skipped)
    for (_, operator), group in groupby(taken, lambda event: (event.stage, event.operator)):
        run = list(group)
        events.append(span(operator, "operator", run[0], run[-1]))
        events += [span(each.kind, "step", each, each, what=each.description, cycles=each.cycles) for each in run]
    about = {"format": FORMAT, "times": "modelled", "clock_hz": steps.clock_hz, "tokens": steps.tokens}
    write_atomic(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}))
