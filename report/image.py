"""Draws the mesh map as a PNG or an SVG for a slide, with a title and a legend."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from waferscale.api.mesh_results import MeshResult
from waferscale.api.results import MapResult, StageSummary
from waferscale.common.errors import InputError
from waferscale.common.files import PathLike, write_atomic
from waferscale.common.format import counted, excerpt, format_bytes, format_seconds, plain_text
from waferscale.common.names import choose
from waferscale.report.palette import IDLE, INK, MUTED, SHADES, STAGES
from waferscale.report.scene.floor import Floor, floor_plan, pooled_link_bytes
from waferscale.report.slide import HEIGHT_PX, WIDTH_PX, Patch, Shape, Words, as_png, as_svg

_MARGIN, _TOP, _LEGEND_Y = 60, 150, HEIGHT_PX - 56
_GAP, _CAPTION, _MOST_CAPTIONS = 20, 36, 40
_CLOSE_UP_PITCH = 22
"""From this many pixels a core, cores and links are drawn one by one."""
_CORE_SIDE, _LINK_THICKNESS = 0.56, 0.15
"""Both are fractions of the pitch."""
_HEADINGS = ((1, 0), (-1, 0), (0, 1), (0, -1))
_RAMP_WIDTH, _LOCATOR_SIDE = 420, 130
_LINK_FILLS = (IDLE, *SHADES)


@dataclass(frozen=True)
class _Scale:
    """The colour ramp stands for values from 0 up to `most`."""

    title: str
    most: float
    words: Callable[[float], str]
    of_stage: Callable[[StageSummary], float] | None = None
    """It is None when the links are coloured, and not the stages."""

    def shade(self, value: ArrayLike) -> NDArray[np.int64]:
        return np.rint(np.multiply(value, (len(SHADES) - 1) / (self.most or 1))).astype(np.int64)


@dataclass(frozen=True)
class _Frame:
    """A frame maps one wafer's core coordinates to pixels of the slide."""

    x: float
    y: float
    pitch: float

    def box(self, x: float, y: float, width: float, height: float, fill: str | Image.Image | None) -> Patch:
        return Patch(self.x + x * self.pitch, self.y + y * self.pitch, width * self.pitch, height * self.pitch, fill)


def write_image(result: MapResult | MeshResult, path: PathLike, colour: str = "stage") -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".svg"):
        raise InputError(f"A picture's name must end in .png or .svg, and {excerpt(Path(path).name)} does not.")
    scales = _scales(result)
    scale, floor = scales[choose(colour, tuple(scales), "--colour")], floor_plan(result)
    shapes = [*_title(result), *_legend(scale), *_locator(floor)]
    for wafer, frame in enumerate(_frames(floor)):
        shapes += _wafer(result, floor, wafer, frame, scale)
    write_atomic(path, as_png(shapes) if suffix == ".png" else as_svg(shapes))


def _scales(result: MapResult | MeshResult) -> dict[str, _Scale | None]:
    hardware, busiest = result._hardware, max(stage.busy_cycles for stage in result.stages)

    def time(cycles: float) -> str:
        return format_seconds(cycles / hardware.clock_hz)

    return {
        "stage": None,
        "sram": _Scale("SRAM used on each core", hardware.sram_bytes, format_bytes, lambda stage: stage.used_bytes),
        "busy": _Scale("busy time (modelled)", busiest, time, lambda stage: stage.busy_cycles),
        "links": _Scale("link load (modelled)", result.traffic.max_link_bytes, format_bytes),
    }


def _title(result: MapResult | MeshResult) -> list[Shape]:
    hardware = result._hardware
    mesh = f"{hardware.width} x {hardware.height} cores of {format_bytes(hardware.sram_bytes)}"
    if isinstance(result, MeshResult):
        title, detail = "A mesh program", f"{mesh}; {result.cycles:,.0f} cycles (modelled)"
    else:
        speed = f"{result.timing.tokens_per_s:,.0f} tokens/s in {result.timing.phase} (modelled)"
        title = plain_text(f"{result.settings.model} on {hardware.name}").replace("\n", " ")
        detail = f"{counted(result.wafers, 'wafer')} of {mesh}; {result.cores_used:,} cores used; {speed}"
    return [Words(_MARGIN, 62, title, 52), Words(_MARGIN, 118, detail, 28, MUTED)]


def _legend(scale: _Scale | None) -> Iterator[Shape]:
    if scale:
        ramp = _raster(np.arange(1, len(SHADES) + 1, dtype=np.uint8)[None])
        yield Words(_MARGIN, _LEGEND_Y, "0", 28)
        yield Patch(_MARGIN + 30, _LEGEND_Y - 14, _RAMP_WIDTH, 28, ramp)
        yield (most := Words(_MARGIN + _RAMP_WIDTH + 44, _LEGEND_Y, scale.words(scale.most), 28))
        words = Words(most.x + most.width + 40, _LEGEND_Y, scale.title, 28)
    else:
        yield from (Patch(_MARGIN + 34 * index, _LEGEND_Y - 14, 28, 28, fill) for index, fill in enumerate(STAGES[:3]))
        words = Words(_MARGIN + 110, _LEGEND_Y, "stages, with their size in cores", 28)
    yield words
    yield Patch(words.x + words.width + 60, _LEGEND_Y - 14, 28, 28, IDLE, MUTED)
    idle = "no traffic" if scale and not scale.of_stage else "unused cores"
    yield Words(words.x + words.width + 100, _LEGEND_Y, idle, 28)


def _locator(floor: Floor) -> Iterator[Shape]:
    """Draw the whole wafer as an inset, when only a corner of it is drawn."""
    if floor.view != (floor.width, floor.height):
        pitch = _LOCATOR_SIDE / max(floor.width, floor.height)
        frame = _Frame(WIDTH_PX - _MARGIN - floor.width * pitch, 30, pitch)
        yield replace(frame.box(0, 0, floor.width, floor.height, IDLE), outline=MUTED)
        yield frame.box(0, 0, *floor.view, INK)
        yield Words(frame.x - 12, 42, "the part that is drawn", 24, MUTED, "r")


def _frames(floor: Floor) -> list[_Frame]:
    """Lay the wafers out in the centred grid that makes them largest."""
    width, height = WIDTH_PX - 2 * _MARGIN, _LEGEND_Y - 40 - _TOP
    gap, caption = (_GAP, _CAPTION) if floor.wafers <= _MOST_CAPTIONS else (1, 1)

    def pitch_with(columns: int) -> float:
        rows = math.ceil(floor.wafers / columns)
        return min(((width + gap) / columns - gap) / floor.view[0], (height / rows - caption) / floor.view[1])

    columns = max(range(1, floor.wafers + 1), key=pitch_with)
    pitch = pitch_with(columns)
    across, down = floor.view[0] * pitch + gap, floor.view[1] * pitch + caption
    left = (WIDTH_PX + gap - columns * across) / 2
    top = _TOP + caption + (height - math.ceil(floor.wafers / columns) * down) / 2
    return [_Frame(left + n % columns * across, top + n // columns * down, pitch) for n in range(floor.wafers)]


def _wafer(
    result: MapResult | MeshResult, floor: Floor, wafer: int, frame: _Frame, scale: _Scale | None
) -> Iterator[Shape]:
    whole = frame.box(0, 0, *floor.view, None)
    if 1 < floor.wafers <= _MOST_CAPTIONS:
        yield Words(frame.x, frame.y - 16, f"wafer {wafer}", 24, MUTED)
    if scale and not scale.of_stage:
        loads = pooled_link_bytes(result, wafer, floor.view, math.ceil(2 / frame.pitch))
        shades = np.where(loads, 1 + scale.shade(loads), 0).astype(np.uint8)
        if frame.pitch >= _CLOSE_UP_PITCH:
            yield from _links(shades, frame)
        else:
            yield replace(whole, fill=_raster(shades.max(axis=0)))
    else:
        yield replace(whole, fill=IDLE)
        for index, stage in enumerate(result.stages):
            if stage.wafer == wafer:
                yield from _stage(stage, index, floor.labels[index], frame, scale)
    yield replace(whole, outline=MUTED)


def _stage(stage: StageSummary, index: int, label: str, frame: _Frame, scale: _Scale | None) -> Iterator[Shape]:
    fill, ink, value = STAGES[index % len(STAGES)], INK, f"{stage.width} x {stage.height}"
    if scale and scale.of_stage:
        shade = int(scale.shade(scale.of_stage(stage)))
        fill, value = SHADES[shade], scale.words(scale.of_stage(stage))
        ink = "white" if shade > 0.45 * len(SHADES) else INK
    box = frame.box(stage.x, stage.y, stage.width, stage.height, fill)
    yield replace(box, outline="white") if min(box.width, box.height) > 5 else box
    if frame.pitch >= _CLOSE_UP_PITCH:
        for y in range(stage.y, stage.y + stage.height):
            for x in range(stage.x, stage.x + stage.width):
                yield replace(frame.box(x, y, 1, 1, None), outline="white")
    for size_px, lines in ((30, (label, value)), (22, (label, value)), (22, (label,)), (15, (label,))):
        first_y = box.y + box.height / 2 - 0.65 * size_px * (len(lines) - 1)
        words = [
            Words(box.x + box.width / 2, first_y + 1.3 * size_px * row, line, size_px, ink, "m")
            for row, line in enumerate(lines)
        ]
        width, height = max(each.width for each in words) + 10, 1.3 * size_px * len(lines)
        if width < box.width and height < box.height:
            # A plain patch keeps the lines between cores out of the words.
            yield Patch(box.x + (box.width - width) / 2, box.y + (box.height - height) / 2, width, height, fill)
            yield from words
            return


def _links(shades: NDArray[np.uint8], frame: _Frame) -> Iterator[Shape]:
    """Two directed links join each pair of cores, and traffic keeps to its left."""
    _, height, width = shades.shape
    for y, x in np.ndindex(height, width):
        yield frame.box(x + (1 - _CORE_SIDE) / 2, y + (1 - _CORE_SIDE) / 2, _CORE_SIDE, _CORE_SIDE, "#c9d3e1")
        for (step_x, step_y), shade in zip(_HEADINGS, shades[:, y, x], strict=True):
            if 0 <= x + step_x < width and 0 <= y + step_y < height:
                wide, tall = (1 - _CORE_SIDE, _LINK_THICKNESS)[:: 1 if step_x else -1]
                middle_x, middle_y = x + 0.5 + step_x / 2 + 0.12 * step_y, y + 0.5 + step_y / 2 - 0.12 * step_x
                yield frame.box(middle_x - wide / 2, middle_y - tall / 2, wide, tall, _LINK_FILLS[shade])


def _raster(shades: NDArray[np.uint8]) -> Image.Image:
    image = Image.fromarray(shades)
    image.putpalette(b"".join(bytes.fromhex(fill[1:]) for fill in _LINK_FILLS))
    return image
