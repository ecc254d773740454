"""Masks in COCO's run-length form. pycocotools trusts their numbers, so they are checked before it sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import DataError
from lit_mm.samples import Polygon, Size
from lit_mm.sources.parsing.records import as_numbers

MAX_PIXELS = 1 << 28


def checked_size(width: float, height: float) -> Size:
    if min(width, height) < 1 or width % 1 or height % 1 or width * height > MAX_PIXELS:
        raise DataError(f"a mask cannot be {width:.10g}×{height:.10g}: it has 1 to {MAX_PIXELS:,} whole pixels.")
    return int(width), int(height)


def mask_size(rle: Mapping[str, Any]) -> Size:
    """The width and height of a mask whose runs cover it exactly."""
    height, width = as_numbers(rle.get("size"), "the mask's size", 2)
    size, counts = checked_size(width, height), rle.get("counts")
    if isinstance(counts, str | bytes):
        runs = _unpacked(counts.encode(errors="replace") if isinstance(counts, str) else counts)
    else:
        runs = np.array(as_numbers(counts, "each of the mask's counts"))
    check_runs(runs, size)
    return size


def check_runs(runs: NDArray[Any], size: Size) -> None:
    width, height = size
    if ((runs < 0) | (runs > MAX_PIXELS) | (runs % 1 != 0)).any():
        raise DataError("the mask's counts must be whole numbers of pixels.")
    if runs.sum() != width * height:
        raise DataError(f"the mask's counts sum to {int(runs.sum()):,}, but {width}×{height} is {width * height:,}.")


def _unpacked(text: bytes) -> NDArray[np.int64]:
    """Each character holds five bits of a signed number, lowest first, and a sixth that says that more follow.

    From the fourth number on, each is the difference from the run two places before.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not len(codes):
        return codes
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    if codes.min() < 0 or codes.max() > 63 or codes[-1] >= 32 or lengths.max() > 6:
        raise DataError("the mask's counts are not in COCO's compressed form.")
    starts = ends + 1 - lengths
    places = np.arange(len(codes)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((codes & 31) << (5 * places), starts) - ((codes[ends] >> 4) << (5 * lengths))
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def encoded(patch: NDArray[np.bool_], left: int, top: int, size: Size) -> dict[str, Any]:
    """The mask of an image of this size, empty but for the (H, W) `patch`, which may reach over its edges."""
    from pycocotools import mask as coco

    width, height = checked_size(*size)
    pixels = np.zeros((height, width), np.uint8, order="F")
    patch = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    top, left = max(top, 0), max(left, 0)
    pixels[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
    return _plain(coco.encode(pixels))


def union(masks: Sequence[Mapping[str, Any]], polygons: Sequence[Polygon]) -> dict[str, Any]:
    from pycocotools import mask as coco

    height, width = masks[0]["size"]
    if any(abs(value) > 4 * max(width, height) for polygon in polygons for value in polygon):
        raise DataError("a shape that is grouped with a mask lies far outside the image.")
    drawn = coco.frPyObjects(list(map(list, polygons)), height, width) if polygons else []
    return _plain(coco.merge([*map(dict, masks), *drawn]))


def _plain(rle: Mapping[str, Any]) -> dict[str, Any]:
    return {"size": list(map(int, rle["size"])), "counts": rle["counts"].decode()}
