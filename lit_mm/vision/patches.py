"""Paint parts of other images onto a decoded image."""

import math
from collections.abc import Sequence

import numpy as np

from lit_mm.samples import Patch, corners, hull
from lit_mm.vision.decoding import Decoded
from lit_mm.vision.geometry import Matrix, View, scaling, transform
from lit_mm.vision.image_cache import cached_crop
from lit_mm.vision.rendering import render

_BLACK = 0, 0, 0


def matrix_of(patch: Patch) -> Matrix:
    """From pixels of the patch's own image to those of the image that it lies on."""
    (x0, y0, x1, y1), (left, top, right, bottom) = patch.source, patch.place
    return scaling((right - left) / (x1 - x0), (bottom - top) / (y1 - y0), left, top) @ scaling(1, 1, -x0, -y0)


def paint(decoded: Decoded, patches: Sequence[Patch]) -> None:
    """The decoded image may be reduced, turned by EXIF or only a window."""
    for patch in patches:
        to_decoded, (height, width, _) = np.linalg.inv(decoded.to_upright), decoded.pixels.shape
        x0, y0, x1, y1 = map(round, hull(transform(to_decoded, corners(patch.place))))
        x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if x0 < x1 and y0 < y1:
            size = x1 - x0, y1 - y0
            view = View(scaling(1, 1, -x0, -y0) @ to_decoded @ matrix_of(patch), size, corners((0, 0, *size)), size)
            decoded.pixels[y0:y1, x0:x1] = render(_cut_out(patch), view, _BLACK)


def _cut_out(patch: Patch) -> Decoded:
    x0, y0, x1, y1 = patch.source
    part, size = (math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)), patch.image.size
    pixels = cached_crop(patch.image, View.of(size, size, part=part), patch.hidden, _BLACK)
    return Decoded(pixels, scaling(1, 1, *part[:2]))
