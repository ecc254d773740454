"""The pictures of the review page, each made small enough for its share of the page."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lit_mm.batches.cards import LONGEST_SIDE, Figure
from lit_mm.errors import LitMMError
from lit_mm.samples import ImageRef, Size
from lit_mm.sources.headers import sized
from lit_mm.tools.review.page_data import Json, a_few, as_json
from lit_mm.vision.decoding import decode

_GOOD_QUALITY, _LEAST_QUALITY = 70, 15
_FINE_QUALITY = 95
"""For tiny images, which the page magnifies together with their flaws."""
_LEAST_SIDE = 224


@dataclass(frozen=True)
class _Upright:
    image: Image.Image
    size: Size
    """Of the original, to which the coordinates of boxes refer."""


class Pictures:
    """Collects pictures until they fill `room` bytes. An image that several samples show is held once."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.held: list[Json] = []
        self._numbers: dict[ImageRef | str, int] = {}

    def add(self, images: Sequence[ImageRef | Figure], share: int) -> list[int] | None:
        """Their places in `held`, or None if there is no room. Together they get about `share` bytes."""
        numbers = []
        for image in (taken := a_few(images)):
            identity = image.source if isinstance(image, Figure) else image
            if identity not in self._numbers:
                picture = _picture(image, share // len(taken))
                if (size := len(as_json(picture).encode()) + 1) > self.room:
                    return None
                self.room -= size
                self._numbers[identity] = len(self.held)
                self.held.append(picture)
            numbers.append(self._numbers[identity])
        return numbers


def _picture(image: ImageRef | Figure, share: int) -> Json:
    try:
        upright = _from_figure(image) if isinstance(image, Figure) else _from_file(image)
    except (LitMMError, OSError) as error:
        return {"problem": str(error)}
    encoded = _encoded(upright.image, share * 3 // 4)  # Base64 writes three bytes as four.
    return {
        "source": "data:image/webp;base64," + base64.b64encode(encoded).decode(),
        "size": upright.size,
        "name": "" if isinstance(image, Figure) else image.name,
    }


def _from_figure(figure: Figure) -> _Upright:
    return _Upright(Image.open(io.BytesIO(base64.b64decode(figure.source.partition(",")[2]))), figure.size)


def _from_file(image: ImageRef) -> _Upright:
    if image.frame is None:
        image = sized(image)
    pixels, to_upright = decode(image, 1.0 if image.frame else LONGEST_SIDE / max(image.size))
    turn = to_upright[:2, :2]
    if turn[0, 0] == 0:
        pixels = pixels.swapaxes(0, 1)
    across, down = np.sign(turn.sum(axis=1)).astype(int)
    upright = Image.fromarray(np.ascontiguousarray(pixels[::down, ::across]))
    size = upright.size if image.frame else image.size
    upright.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return _Upright(upright, size)


def _encoded(image: Image.Image, most_bytes: int) -> bytes:
    """Quality gives way before size, as small print survives coarse compression better than shrinking."""
    best = _FINE_QUALITY if max(image.size) <= _LEAST_SIDE else _GOOD_QUALITY
    if len(encoded := _webp(image, best)) <= most_bytes:
        return encoded
    quality = max(_LEAST_QUALITY, round(best * (most_bytes / len(encoded)) ** 2))
    encoded, side = _webp(image, quality), max(image.size)
    while len(encoded) > most_bytes and side > _LEAST_SIDE:
        side = max(_LEAST_SIDE, int(0.95 * side * math.sqrt(most_bytes / len(encoded))))
        smaller = image.copy()
        smaller.thumbnail((side, side), Image.Resampling.LANCZOS)
        encoded = _webp(smaller, quality)
    return encoded


def _webp(image: Image.Image, quality: int) -> bytes:
    image.save(saved := io.BytesIO(), "WEBP", quality=quality, method=2)
    return saved.getvalue()
