"""A slide is a list of patches, polygons and words, which is rendered as either a PNG or an SVG."""

import base64
import io
from dataclasses import dataclass
from functools import cache
from xml.sax.saxutils import escape

from PIL import Image, ImageDraw, ImageFont

from waferscale.report.palette import INK

WIDTH_PX, HEIGHT_PX = 1920, 1080
_SVG_ANCHORS = {"l": "start", "m": "middle", "r": "end"}


@dataclass(frozen=True)
class Patch:
    x: float
    y: float
    width: float
    height: float
    fill: str | Image.Image | None
    """A raster is stretched over the box, without blending."""
    outline: str | None = None
    outline_px: int = 1


@dataclass(frozen=True)
class Words:
    x: float
    y: float
    """It is the height of the middle of the line."""
    text: str
    size_px: int
    colour: str = INK
    align: str = "l"
    """The text is anchored at its left (`l`), middle (`m`) or right (`r`)."""

    @property
    def width(self) -> float:
        return _font(self.size_px).getlength(self.text)


@dataclass(frozen=True)
class Polygon:
    points: tuple[tuple[float, float], ...]
    fill: str


Shape = Patch | Words | Polygon


def arrow(tail: complex, tip: complex, thickness: float, fill: str) -> Polygon:
    """Draw an arrow between two points, which are given as x + yj."""
    along = (tip - tail) / abs(tip - tail)
    across, neck = along * 0.5j * thickness, tip - along * 1.7 * thickness
    corners = (
        tail - across,
        neck - across,
        neck - 2.2 * across,
        tip,
        neck + 2.2 * across,
        neck + across,
        tail + across,
    )
    return Polygon(tuple((corner.real, corner.imag) for corner in corners), fill)


def as_png(shapes: list[Shape]) -> bytes:
    image = Image.new("RGB", (WIDTH_PX, HEIGHT_PX), "white")
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        if isinstance(shape, Words):
            pen.text((shape.x, shape.y), shape.text, shape.colour, _font(shape.size_px), f"{shape.align}m")
            continue
        if isinstance(shape, Polygon):
            pen.polygon(shape.points, shape.fill)
            continue
        left, top = round(shape.x), round(shape.y)
        right, bottom = max(round(shape.x + shape.width), left + 1), max(round(shape.y + shape.height), top + 1)
        if isinstance(shape.fill, Image.Image):
            image.paste(shape.fill.resize((right - left, bottom - top), Image.Resampling.NEAREST), (left, top))
        else:
            pen.rectangle((left, top, right - 1, bottom - 1), shape.fill, shape.outline, shape.outline_px)
    return _encoded(image)


def as_svg(shapes: list[Shape]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" width="{WIDTH_PX}" '
            f'height="{HEIGHT_PX}" viewBox="0 0 {WIDTH_PX} {HEIGHT_PX}" font-family="Helvetica, Arial, sans-serif">',
            *map(_element, [Patch(0, 0, WIDTH_PX, HEIGHT_PX, "white"), *shapes]),
            "</svg>\n",
        ]
    )


def _element(shape: Shape) -> str:
    if isinstance(shape, Words):
        place = f'x="{shape.x:.1f}" y="{shape.y + 0.35 * shape.size_px:.1f}" text-anchor="{_SVG_ANCHORS[shape.align]}"'
        return f'<text {place} font-size="{shape.size_px}" fill="{shape.colour}">{escape(shape.text)}</text>'
    if isinstance(shape, Polygon):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points)
        return f'<polygon points="{points}" fill="{shape.fill}"/>'
    place = f'x="{shape.x:.1f}" y="{shape.y:.1f}" width="{max(shape.width, 1):.1f}" height="{max(shape.height, 1):.1f}"'
    if isinstance(shape.fill, Image.Image):
        source = f"data:image/png;base64,{base64.b64encode(_encoded(shape.fill)).decode()}"
        return f'<image {place} preserveAspectRatio="none" style="image-rendering:pixelated" xlink:href="{source}"/>'
    stroke = f'stroke="{shape.outline or "none"}" stroke-width="{shape.outline_px}"'
    return f'<rect {place} fill="{shape.fill or "none"}" {stroke}/>'


def _encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@cache
def _font(size_px: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Use Pillow's own font, so that a picture is the same on every machine."""
    return ImageFont.load_default(size_px)
