"""Turn a planned view into pixels, with one resample of the decoded image, and into its objects' masks."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate

from lit_mm.errors import BadSample, DataError
from lit_mm.runtime.cache import Store, cache_key, mark_used
from lit_mm.samples import Box, ImageRef, Object, Polygon, Size, corners, hull
from lit_mm.sources import storage
from lit_mm.sources.parsing.run_lengths import mask_size
from lit_mm.vision.decoding import Decoded, Pixels, decode
from lit_mm.vision.geometry import Matrix, Tiling, View, clip, keeps_axes, scaling, signed_area, transform

Colour = tuple[int, int, int]
Area = tuple[slice, slice]
"""Rows and columns of pixels."""
_TO_CENTRES, _FROM_CENTRES = scaling(1, 1, -0.5, -0.5), scaling(1, 1, 0.5, 0.5)
"""OpenCV's coordinates are those of pixel centres."""
_SLICED_BYTES = 32 << 30


class Placement(NamedTuple):
    """A view that only scales, shifts, flips and turns by quarters, as steps on whole pixels in this order."""

    part: Area
    """Of the decoded image."""
    scaled: Size
    turned: bool
    """Whether rows and columns then change places."""
    flips: tuple[int, ...]
    shown: Area
    """Of the result so far."""
    place: Area
    """Where that goes in the output."""
    size: Size

    @property
    def fills_output(self) -> bool:
        return self.place == (slice(0, self.size[1]), slice(0, self.size[0]))


def load(
    image: ImageRef, view: View, hidden: Sequence[Box] = (), part: Box | None = None, *, full_scale: bool = False
) -> Decoded:
    """Decode the image or a `part` of it for `view`, and paint the `hidden` regions black."""
    scale = None if full_scale else max(_magnification(view.matrix, image.size))
    decoded = _cached_part(image, part) if part else decode(image, scale)
    if hidden:
        inverse = np.linalg.inv(decoded.to_upright)
        for box in hidden:
            x0, y0, x1, y1 = (max(0.0, round(value, 6)) for value in hull(transform(inverse, corners(box))))
            decoded.pixels[int(y0) : math.ceil(y1), int(x0) : math.ceil(x1)] = 0
    return decoded


def _cached_part(image: ImageRef, part: Box) -> Decoded:
    """Read from the image's raw pixels in the disk cache, so that it is not decoded again for each of its windows."""
    images, (width, height) = Store("sliced", _SLICED_BYTES, checked=False), image.size
    key = cache_key(image.path, image.span, image.page, image.levels, image.size, storage.stamp(image.path))
    try:
        whole: Pixels = np.memmap(images.file(key), np.uint8, "r", shape=(height, width, 3))
        mark_used(images.file(key))
    except (OSError, ValueError):
        whole = render(decode(image, None), View.of(image.size, image.size), (0, 0, 0))
        images.keep(key, whole.tobytes())
    x0, y0, x1, y1 = map(int, part)
    return Decoded(np.array(whole[y0:y1, x0:x1]), scaling(1, 1, x0, y0))


def _magnification(matrix: Matrix, size: Size) -> tuple[float, float]:
    """The most that the matrix stretches the x and the y axis of an image."""
    x0, y0, x1, y1, x2, y2, x3, y3 = transform(matrix, corners((0, 0, *size)))
    across = max(math.hypot(x1 - x0, y1 - y0), math.hypot(x2 - x3, y2 - y3))
    down = max(math.hypot(x3 - x0, y3 - y0), math.hypot(x2 - x1, y2 - y1))
    return across / size[0], down / size[1]


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Anti-aliased bicubic. uint8 with channels last is the layout for which torch has vector kernels."""
    if (pixels.shape[1], pixels.shape[0]) == size:
        return pixels
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    return interpolate(batch, (size[1], size[0]), mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def render(decoded: Decoded, view: View, fill: Colour) -> Pixels:
    if not view.window:
        return _blank(view.size, fill)
    if placement := placement_of(decoded, view):
        return _scale(decoded.pixels, placement, fill)
    return _warp(decoded.pixels, view.matrix @ decoded.to_upright, view, fill)


def thumbnail_is_of_canvas(decoded: Decoded, view: View) -> bool:
    """A thumbnail is made from the canvas or from the image, whichever is smaller."""
    return 3 * math.prod(view.size) < decoded.pixels.size


def warp_whole(pixels: Pixels, view: View, fill: Colour) -> Pixels:
    """For a small image that keeps about its scale, and of which the view's window hides nothing.

    At 28 pixels, finding the needed part and masking the window would take several times as long as the warp.
    """
    matrix = _TO_CENTRES @ view.matrix @ _FROM_CENTRES
    return np.asarray(cv2.warpPerspective(pixels, matrix, view.size, borderValue=fill), np.uint8)


def _blank(size: Size, fill: Colour) -> Pixels:
    return np.tile(np.array(fill, np.uint8), size[0]).reshape(1, -1, 3).repeat(size[1], axis=0)


def _needed(image: Size, matrix: Matrix, window: Polygon, margin: int) -> tuple[Area, Matrix]:
    """The part of the image that the window shows, and the matrix for that part."""
    x0, y0, x1, y1 = hull(transform(np.linalg.inv(matrix), window))
    left = min(max(0, math.floor(x0 + 1e-6) - margin), image[0] - 1)
    top = min(max(0, math.floor(y0 + 1e-6) - margin), image[1] - 1)
    right, bottom = max(left + 1, math.ceil(x1 - 1e-6) + margin), max(top + 1, math.ceil(y1 - 1e-6) + margin)
    return (slice(top, min(bottom, image[1])), slice(left, min(right, image[0]))), matrix @ scaling(1, 1, left, top)


def placement_of(decoded: Decoded, view: View) -> Placement | None:
    """None for a view that needs a warp, or shows nothing.

    Whole source pixels go to the nearest whole output pixels, so nothing is off by more than half a pixel.
    """
    if not view.window:
        return None
    (height, width, _), matrix = decoded.pixels.shape, view.matrix @ decoded.to_upright
    return _placement((width, height), tuple(matrix.ravel().tolist()), tuple(view.window), view.size)


@lru_cache(maxsize=2048)
def _placement(image: Size, entries: tuple[float, ...], window: Polygon, size: Size) -> Placement | None:
    """Without augmentation, all images of one size have the same."""
    matrix, (x0, y0, x1, y1) = np.reshape(entries, (3, 3)), hull(window)
    boxed = abs(signed_area(window)) > (x1 - x0) * (y1 - y0) * (1 - 1e-6)
    if not (boxed and keeps_axes(matrix)):
        return None
    part, matrix = _needed(image, matrix, window, 0)
    rows, columns = (span.stop - span.start for span in part)
    left, top, right, bottom = map(round, hull(transform(matrix, corners((0, 0, columns, rows)))))
    left, top = min(left, size[0] - 1), min(top, size[1] - 1)
    width, height = max(1, right - left), max(1, bottom - top)
    (a, b, _), (d, e, _), _ = matrix.tolist()
    turned = abs(b) > abs(a)
    scaled, across, down = ((height, width), b, d) if turned else ((width, height), a, e)
    flips = tuple(axis for axis, step in enumerate((down, across)) if step < 0)
    x0, y0, x1, y1 = map(round, (x0, y0, x1, y1))
    x0, y0 = max(min(x0, size[0] - 1), left), max(min(y0, size[1] - 1), top)
    x1, y1 = min(max(x1, x0 + 1), left + width), min(max(y1, y0 + 1), top + height)
    shown = slice(y0 - top, y1 - top), slice(x0 - left, x1 - left)
    return Placement(part, scaled, turned, flips, shown, (slice(y0, y1), slice(x0, x1)), size)


def _scale(pixels: Pixels, placement: Placement, fill: Colour) -> Pixels:
    scaled = resize(pixels[placement.part], placement.scaled)
    if placement.turned:
        scaled = scaled.transpose(1, 0, 2)
    if placement.flips:
        scaled = torch.from_numpy(scaled).flip(placement.flips).numpy()
    if placement.fills_output:
        return scaled[placement.shown]
    canvas = _blank(placement.size, fill)
    canvas[placement.place] = scaled[placement.shown]
    return canvas


def _warp(pixels: Pixels, matrix: Matrix, view: View, fill: Colour) -> Pixels:
    """A warp reads four neighbours and no more, so an image that shrinks much is first filtered down."""
    needed, matrix = _needed((pixels.shape[1], pixels.shape[0]), matrix, view.window, 2)
    part = pixels[needed]
    size = part.shape[1], part.shape[0]
    factors = _magnification(matrix, size)
    if min(factors) < 0.8:
        width, height = (max(1, round(side * min(1.0, factor))) for side, factor in zip(size, factors, strict=True))
        part, matrix = resize(part, (width, height)), matrix @ scaling(size[0] / width, size[1] / height)
    x0, y0, x1, y1 = hull(view.window)
    left, top = min(max(0, math.floor(x0)), view.size[0] - 1), min(max(0, math.floor(y0)), view.size[1] - 1)
    canvas = _blank(view.size, fill)
    place = canvas[top : max(top + 1, math.ceil(y1)), left : max(left + 1, math.ceil(x1))]
    matrix = scaling(1, 1, -left - 0.5, -top - 0.5) @ matrix @ _FROM_CENTRES
    warped = cv2.warpPerspective(part, matrix, (place.shape[1], place.shape[0]), borderMode=cv2.BORDER_REPLICATE)
    inside = np.zeros(place.shape[:2], np.uint8)
    window = np.reshape(view.window, (-1, 2)) - (left + 0.5, top + 0.5)
    cv2.fillConvexPoly(inside, np.round(16 * window).astype(np.int32), (1,), shift=4)
    cv2.copyTo(warped, inside, place)
    return canvas


def cut(canvas: Pixels, tiling: Tiling) -> list[Pixels]:
    """The grid's tiles in reading order, as views of the canvas, or of a copy with the grid's black margin."""
    if tiling.canvas != tiling.grid:
        grid = np.zeros((*tiling.grid[::-1], 3), np.uint8)
        grid[tiling.canvas_in_grid] = canvas
        canvas = grid
    return [canvas[cell] for cell in tiling.cells]


def _filled(polygons: list[Polygon], size: Size) -> NDArray[np.bool_]:
    from pycocotools import mask as coco

    outlines = [list(polygon) for polygon in polygons if len(polygon) >= 6]
    if not outlines:
        return np.zeros(size[::-1], bool)
    return coco.decode(coco.merge(coco.frPyObjects(outlines, size[1], size[0]))).astype(bool)


def _run_lengths(item: Object) -> NDArray[np.uint8]:
    from pycocotools import mask as coco

    try:
        rle = {name: (item.rle or {})[name] for name in ("size", "counts")}
        rle["size"] = list(mask_size(rle)[::-1])
        packed = isinstance(rle["counts"], str | bytes)
        return coco.decode(rle if packed else coco.frPyObjects(rle, *rle["size"]))
    except (DataError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise BadSample(f"the mask of a {item.category} is not valid RLE: {error}") from None


def mask_of(item: Object, view: View) -> NDArray[np.bool_]:
    """(H, W), without blending: from the object's segmentation, else its oriented box, else its box."""
    if item.rle is None:
        polygons = item.polygons or (item.shape,)
        return _filled([clip(transform(view.matrix, polygon), view.window) for polygon in polygons], view.size)
    to_upright = np.array([*item.rle.get("to_upright", (1, 0, 0, 0, 1, 0)), 0, 0, 1], float).reshape(3, 3)
    inverse = np.linalg.inv(view.matrix @ to_upright)
    terms = (inverse / inverse[2, 2]).ravel().tolist()[:8]
    moved = Image.fromarray(_run_lengths(item)).transform(
        view.size, Image.Transform.PERSPECTIVE, terms, Image.Resampling.NEAREST
    )
    return np.asarray(moved).astype(bool) & _filled([view.window], view.size)
