"""Small images that are costly to make again: crops on disk, and the images of episodes in memory."""

import math
import mmap
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lit_mm.runtime.cache import Store, cache_key
from lit_mm.samples import Box, ImageRef, Size
from lit_mm.sources import storage
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View
from lit_mm.vision.rendering import Colour, load, render

_VERSION = 1
_LIMIT = 4 << 30
_WORTH_CACHING = 256 * 256
"""A smaller image is decoded about as fast as a file is written."""


def cached_crop(image: ImageRef, view: View, hidden: Sequence[Box], fill: Colour) -> Pixels:
    """The view of the image, from the disk cache that all workers and ranks share. The image itself may be huge."""

    def make() -> Pixels:
        return render(load(image, view, hidden), view, fill)

    if image.size[0] * image.size[1] < _WORTH_CACHING:
        return make()
    recipe = image.span, storage.stamp(image.path), view.matrix.tolist(), view.size, view.window, hidden, fill
    key = cache_key(_VERSION, image.path, image.page, image.levels, recipe)
    shape = view.size[1], view.size[0], 3
    crops = Store("crops", _LIMIT, checked=False)  # A checksum would take longer than the read.
    if (stored := crops.read(key)) and len(stored) == math.prod(shape):
        return np.frombuffer(stored, np.uint8).reshape(shape).copy()
    pixels = make()
    crops.keep(key, pixels.tobytes())
    return pixels


class ImageCache:
    """Holds the images of the first `numbers`, as many as fit in `limit` bytes, and never drops one.

    Where images are drawn evenly, any fixed part of them is hit as often as the most recent would be. Memory is taken
    as images arrive. Forked workers share it, so it outlives them; two that race write the same bytes.
    A process that gets the cache pickled starts an empty one.
    """

    def __init__(self, numbers: NDArray[np.int64], size: Size, limit: int) -> None:
        self._size, self._limit = size, limit
        image_bytes = size[0] * size[1] * 3
        self._numbers = np.unique(numbers[: limit // (image_bytes + 1)])
        count = len(self._numbers)
        memory = np.frombuffer(mmap.mmap(-1, count * (image_bytes + 1) or 1), np.uint8)
        self._filled = memory[:count]
        self._images = memory[count : count * (image_bytes + 1)].reshape(count, size[1], size[0], 3)

    def __reduce__(self) -> tuple[type["ImageCache"], tuple[NDArray[np.int64], Size, int]]:
        return ImageCache, (self._numbers, self._size, self._limit)

    def get(self, number: int, make: Callable[[int], Pixels]) -> Pixels:
        """A copy, which the caller may change."""
        slot = self._numbers.searchsorted(number)
        if slot == len(self._numbers) or self._numbers[slot] != number:
            return make(number)
        if not self._filled[slot]:
            self._images[slot] = make(number)
            self._filled[slot] = 1
        return self._images[slot].copy()
