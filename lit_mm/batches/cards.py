"""A sample of a batch as a person can look at it. Everything on a card comes from the batch, not from its sources."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from lit_mm.samples import Polygon, Size
from lit_mm.vision.decoding import Pixels

Seams = tuple[Sequence[int], Sequence[int]]
"""Where tiles meet, in pixels: along x, and along y."""
LONGEST_SIDE = 2048
"""The most pixels along a side of an image in a page. Small print stays legible at this size."""


def data_url(image: Image.Image, quality: int = 85) -> str:
    saved = io.BytesIO()
    image.save(saved, "JPEG", quality=quality, optimize=True, subsampling="4:4:4" if quality >= 85 else "4:2:0")
    return "data:image/jpeg;base64," + base64.b64encode(saved.getvalue()).decode()


@dataclass
class Figure:
    source: str
    """A data URL."""
    size: Size
    seams: Seams = ((), ())
    reference: bool = False
    shapes: list[tuple[str, Polygon]] = field(default_factory=list)

    @classmethod
    def of(cls, pixels: Pixels, seams: Seams = ((), ()), reference: bool = False) -> "Figure":
        image = Image.fromarray(np.ascontiguousarray(pixels))
        size = image.size
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        return cls(data_url(image, 85 if max(size) <= 640 else 70), size, seams, reference)


@dataclass
class Card:
    key: str
    task: str
    figures: list[Figure] = field(default_factory=list)
    spans: list[tuple[str, bool]] = field(default_factory=list)
    """Text, and whether it carries a loss."""
    tokens: int = 0
    supervised: int = 0
    padding: int = 0
    """The positions between the sample and the next one, or the end of its row."""
    truncated: bool = False
    step: int = 0

    @property
    def entry(self) -> str:
        return self.key.partition("/")[0]
