"""Pictures for a person to look at: an image turned upright, and boxes and points drawn on it."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from lit_mm.samples import ImageRef, Object, corners
from lit_mm.vision import rendering
from lit_mm.vision.geometry import View

_LONGEST_LABEL = 48


def upright(image: ImageRef, scale: float = 1.0) -> Image.Image:
    """The image, whose size must be known, turned as its EXIF tag says and resized by `scale`."""
    view = View.of(image.size, image.size).scaled(scale)
    return Image.fromarray(rendering.render(rendering.load(image, view), view, (0, 0, 0)).copy())


def font_of(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's monospaced font, with Pillow's basic layout: the other raises on some of what a model writes."""
    from matplotlib import get_data_path

    file = Path(get_data_path()) / "fonts/ttf/DejaVuSansMono.ttf"
    return ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)


def wrapped(text: str, width: int, most: int) -> list[str]:
    """The start of the text in up to `most` lines of `width` printable characters."""
    start = "".join(character if character.isprintable() else " " for character in text[: 2 * width * most])
    return textwrap.wrap(start, width, max_lines=most, placeholder=" …")


def marked(
    picture: Image.Image,
    objects: Sequence[Object],
    points: Sequence[tuple[float, float]],
    colour: tuple[int, int, int],
    scale: float = 1.0,
) -> Image.Image:
    """A copy of the picture with the objects and points on it. Their coordinates are multiplied by `scale`."""
    picture, width = picture.copy(), max(3, max(picture.size) // 300)
    pen, font, reach = ImageDraw.Draw(picture), font_of(4 * width + 1), 10.0 * max(picture.size)

    def placed(coordinates: Sequence[float]) -> list[float]:  # A model may write numbers too large for Pillow.
        return [max(-reach, min(reach, scale * value)) for value in coordinates]

    for item in objects:
        if outline := placed(item.quad or (corners(item.box) if item.box else ())):
            label = "".join(wrapped(item.category, _LONGEST_LABEL, 1))
            pen.line([*outline, *outline[:2]], colour, 1 if item.ignored else width)
            pen.text((outline[0] + 3, outline[1] + 2), label, "white", font, stroke_width=1, stroke_fill=colour)
    for x, y in map(placed, points):
        pen.ellipse((x - 1.5 * width, y - 1.5 * width, x + 1.5 * width, y + 1.5 * width), colour, "white")
    return picture
