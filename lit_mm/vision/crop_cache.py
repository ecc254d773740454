"""Reference crops on disk, shared by all workers and ranks: a crop is small, and its image may be huge."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from lit_mm.runtime.cache import cache_folder, trim_cache
from lit_mm.runtime.seeding import stable_hash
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
    name = f"{stable_hash(_VERSION, image.path, str(recipe)):016x}"
    path = cache_folder("crops") / name
    with contextlib.suppress(OSError, ValueError):
        return np.fromfile(path, np.uint8).reshape(view.size[1], view.size[0], 3)
    pixels = make()
    with contextlib.suppress(OSError):  # A full disk costs the cache, not the run.
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pixels.tobytes())
        draft.replace(path)
        trim_cache(path.parent, pixels.size, _LIMIT)
    return pixels
