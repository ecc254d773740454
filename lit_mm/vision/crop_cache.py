"""Reference crops on disk, shared by all workers and ranks: a crop is small, and its image may be huge."""

import math
from collections.abc import Sequence

import numpy as np

from lit_mm.runtime.cache import Store, cache_key
from lit_mm.samples import Box, ImageRef
from lit_mm.sources import storage
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View
from lit_mm.vision.rendering import Colour, load, render

_VERSION = 1
_LIMIT = 4 << 30
_WORTH_CACHING = 256 * 256
"""A smaller image is decoded about as fast as a file is written."""


def cached_crop(image: ImageRef, view: View, hidden: Sequence[Box], fill: Colour) -> Pixels:
    def make() -> Pixels:
        return render(load(image, view, hidden), view, fill)

    if image.size[0] * image.size[1] < _WORTH_CACHING:
        return make()
    recipe = image.span, storage.stamp(image.path), view.matrix.tolist(), view.size, view.window, hidden, fill
    key, shape = cache_key(_VERSION, image.path, recipe), (view.size[1], view.size[0], 3)
    crops = Store("crops", _LIMIT, checked=False)  # A checksum would take longer than the read.
    if (stored := crops.read(key)) and len(stored) == math.prod(shape):
        return np.frombuffer(stored, np.uint8).reshape(shape).copy()
    pixels = make()
    crops.keep(key, pixels.tobytes())
    return pixels
