"""The geometry of a model's input, without pixels: the view that takes an image to a canvas, and the canvas's tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from lit_mm.boxes import MIN_VISIBLE
from lit_mm.errors import BadSample
from lit_mm.samples import Box, Object, Polygon, Size, corners, hull

Matrix = NDArray[np.floating]
CONTEXT = 0.1
"""The margin on each side of an object's crop, as a share of the box's side."""


def scaling(x: float, y: float, shift_x: float = 0.0, shift_y: float = 0.0) -> Matrix:
    return np.array([[x, 0.0, shift_x], [0.0, y, shift_y], [0.0, 0.0, 1.0]])


def transform(matrix: Matrix | Sequence[Sequence[float]], polygon: Polygon) -> Polygon:
    (a, b, c), (d, e, f), (g, h, i) = matrix.tolist() if isinstance(matrix, np.ndarray) else matrix
    moved: list[float] = []
    for x, y in zip(polygon[0::2], polygon[1::2], strict=True):
        depth = g * x + h * y + i or 1e-12
        moved += (a * x + b * y + c) / depth, (d * x + e * y + f) / depth
    return tuple(moved)


def homography(source: Polygon, target: Polygon) -> Matrix:
    """The matrix that takes four corners to four corners."""
    rows = []
    for x, y, u, v in zip(source[0::2], source[1::2], target[0::2], target[1::2], strict=True):
        rows += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    return np.append(np.linalg.solve(np.array(rows, float), np.array(target, float)), 1.0).reshape(3, 3)


def signed_area(polygon: Polygon) -> float:
    xs, ys = polygon[0::2], polygon[1::2]
    return sum(xs[n - 1] * ys[n] - xs[n] * ys[n - 1] for n in range(len(xs))) / 2


def clip(polygon: Polygon, window: Polygon) -> Polygon:
    """The part of `polygon` inside the convex `window` (Sutherland and Hodgman)."""
    points = list(zip(polygon[0::2], polygon[1::2], strict=True)) if window else []
    edges = list(zip(window[0::2], window[1::2], strict=True))
    turn = 1 if signed_area(window) > 0 else -1
    for (ax, ay), (bx, by) in zip(edges[-1:] + edges[:-1], edges, strict=True):
        if abs(bx - ax) + abs(by - ay) < 1e-6:
            continue
        sides = [turn * ((bx - ax) * (y - ay) - (by - ay) * (x - ax)) for x, y in points]
        kept = []
        for n, (x, y) in enumerate(points):
            if (sides[n] >= -1e-7) != (sides[n - 1] >= -1e-7):
                share = min(max(sides[n] / (sides[n] - sides[n - 1]), 0.0), 1.0)
                kept.append((x + share * (points[n - 1][0] - x), y + share * (points[n - 1][1] - y)))
            if sides[n] >= -1e-7:
                kept.append((x, y))
        points = kept
    return tuple(value for point in points for value in point)


def keeps_axes(matrix: Matrix) -> bool:
    """Whether the matrix only scales, shifts, flips and turns by quarters."""
    (a, b, _), (d, e, _), (g, h, _) = np.abs(matrix).tolist()
    return g + h < 1e-12 and min(b + d, a + e) < 1e-9


@dataclass(frozen=True, slots=True)
class View:
    """Where an image lies in the model's input. A geometric step takes one and returns another, and moves no pixel."""

    matrix: Matrix
    """From pixels of the original upright image to pixels of the output."""
    size: Size
    """The output's width and height."""
    window: Polygon
    """The convex part of the output that shows the image. The rest is padding, also where a crop was padded."""
    canvas: Size
    """The model's input size for the original image."""
    may_flip: bool = True

    @classmethod
    def of(cls, size: Size, canvas: Size, may_flip: bool = True, part: Box | None = None) -> "View":
        """Of an image of `size`, or of a `part` of it."""
        x0, y0, x1, y1 = map(int, part or (0, 0, *size))
        return cls(scaling(1, 1, -x0, -y0), (x1 - x0, y1 - y0), corners((0, 0, x1 - x0, y1 - y0)), canvas, may_flip)

    def then(self, matrix: Matrix, size: Size) -> "View":
        """This view, moved by `matrix` onto an output of `size`."""
        window = transform(matrix, self.window)
        x0, y0, x1, y1 = hull(window) if window else (0, 0, 0, 0)
        if min(x0, y0, size[0] - x1, size[1] - y1) < -1e-6:
            window = clip(window, corners((0, 0, *size)))
        return View(matrix @ self.matrix, size, window, self.canvas, self.may_flip)

    def resized(self, width: float, height: float) -> "View":
        size = max(1, round(width)), max(1, round(height))
        if size == self.size:
            return self
        return self.then(scaling(size[0] / self.size[0], size[1] / self.size[1]), size)

    def scaled(self, factor: float) -> "View":
        return self.resized(self.size[0] * factor, self.size[1] * factor)

    def placed(self, size: Size, x: float = 0.5, y: float = 0.5) -> "View":
        """Padded or cropped to `size`; `x` and `y` go from 0 (left, top) to 1. The shift is whole pixels."""
        return self.then(scaling(1, 1, int(x * (size[0] - self.size[0])), int(y * (size[1] - self.size[1]))), size)

    def fitted(self, size: Size, fit: str = "pad", zoom: float = 1.0) -> "View":
        if fit == "stretch":
            return self.resized(*size)
        ratios = size[0] / self.size[0], size[1] / self.size[1]
        return self.scaled(min(ratios) if fit == "pad" else max(ratios) * zoom).placed(size)

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def _seen(self, polygons: Sequence[Polygon], least: float) -> Polygon:
        """The corners in view, or none if less than `least` of the area is."""
        moved = [transform(self.matrix, polygon) for polygon in polygons]
        seen = [clip(polygon, self.window) for polygon in moved]
        whole, part = (sum(abs(signed_area(polygon)) for polygon in group) for group in (moved, seen))
        return tuple(value for polygon in seen for value in polygon) if part >= least * whole else ()

    def box(self, item: Object) -> Box | None:
        """The object's box in the output, or None if it is gone."""
        if item.box is None:
            return None
        outline = item.polygons or ((item.quad,) if item.quad else ())
        plain = (corners(item.box),)
        if outline and keeps_axes(self.matrix) and self._seen(plain, 0.999):
            outline = plain  # The annotated box is still exact, and may differ a little from its polygon's hull.
        seen = self._seen(outline or plain, MIN_VISIBLE)
        return hull(seen) if seen else None

    def quad(self, item: Object, least: float = MIN_VISIBLE) -> Polygon | None:
        """The oriented box with its corners in their order, unclipped, or None if it is gone."""
        quad = item.quad or (item.box and corners(item.box))
        return transform(self.matrix, quad) if quad and (not least or self._seen([quad], least)) else None

    def point(self, point: Polygon) -> Polygon | None:
        return clip(transform(self.matrix, point), self.window) or None

    def shows_all_of(self, box: Box) -> bool:
        return bool(self._seen([corners(box)], 0.999))


def object_view(size: Size, item: Object, canvas: Size, jitter: Generator | None = None, fit: str = "pad") -> View:
    """The view that shows one object, upright and with a little context.

    An oriented box is turned so that its first edge is the top. `jitter` varies the margins and the angle.
    """
    outline = item.quad or corners(item.box or (0, 0, *size))
    angle = math.atan2(outline[3] - outline[1], outline[2] - outline[0])
    margins = [CONTEXT] * 4
    if jitter is not None:
        angle += math.radians(jitter.uniform(-10, 10))
        margins = jitter.uniform(0, 3 * CONTEXT, 4).tolist()
    cos, sin = math.cos(angle), math.sin(angle)
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    x0, y0, x1, y1 = hull(transform(turn, outline))
    width, height = x1 - x0, y1 - y0
    left, top = math.floor(x0 - margins[0] * width), math.floor(y0 - margins[1] * height)
    right, bottom = math.ceil(x1 + margins[2] * width), math.ceil(y1 + margins[3] * height)
    if item.quad is None and jitter is None:
        left, top, right, bottom = max(left, 0), max(top, 0), min(right, size[0]), min(bottom, size[1])
    view = View.of(size, canvas).then(scaling(1, 1, -left, -top) @ turn, (max(1, right - left), max(1, bottom - top)))
    if not view.window:
        raise BadSample(f"the box of a {item.category} lies outside its image.")
    return view.fitted(canvas, fit)


@dataclass(frozen=True, slots=True)
class Timing:
    """Which frames of a clip the model sees. A clip that is a part of a video counts from its own start."""

    indexes: tuple[int, ...]
    total: int
    """How many frames the clip has."""
    rate: float
    """The clip's frames per second, before sampling."""

    @property
    def times(self) -> list[float]:
        """Of the chosen frames, in seconds."""
        return [index / self.rate for index in self.indexes]

    @property
    def seconds(self) -> float:
        return self.total / self.rate

    @property
    def sampled_fps(self) -> float:
        return len(self.indexes) / self.total * self.rate


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a canvas is cut into tiles."""

    tile: Size
    """The width and height of one tile, in pixels."""
    columns: int = 1
    """Tiles from left to right."""
    rows: int = 1
    """Tiles from top to bottom."""
    thumbnail: bool = False
    """Whether the whole canvas follows as a last tile."""
    fit: str = "stretch"
    """How an image meets a grid of another shape: `pad`, `crop` or `stretch`."""
    zoom: float = 1.0
    """With `crop`: how far beyond the canvas the image's short side reaches."""
    worth: int = 1
    """How many of `max_tiles` a tile counts for, in families whose one tile has any size."""
    crop: bool = False
    """Whether it shows one object and not a whole image."""
    timing: Timing | None = None
    """Set for a clip in the model's own form, which has one tile per frame."""
    original: Size | None = None
    """Set where an image of this size keeps its shape in the middle of the grid, and the model drops the margin."""

    @property
    def grid(self) -> Size:
        """In pixels."""
        return self.columns * self.tile[0], self.rows * self.tile[1]

    @property
    def canvas(self) -> Size:
        """The part of the grid that the model sees, to which boxes are relative."""
        if self.original is None:
            return self.grid
        (width, height), (across, down) = self.original, self.grid
        if across / width < down / height:
            return across, min(math.ceil(height * (across / width)), down)
        return min(math.ceil(width * (down / height)), across), down

    @property
    def canvas_in_grid(self) -> tuple[slice, slice]:
        """Its rows and columns of pixels."""
        (width, height), (across, down) = self.canvas, self.grid
        left, top = (across - width) // 2, (down - height) // 2
        return slice(top, top + height), slice(left, left + width)

    @property
    def cells(self) -> list[tuple[slice, slice]]:
        """Each tile's rows and columns of pixels in the grid, in reading order."""
        width, height = self.tile
        return [
            (slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
            for row in range(self.rows)
            for column in range(self.columns)
        ]

    @property
    def budget(self) -> int:
        """How much of `max_tiles` it uses."""
        return self.columns * self.rows * self.worth

    @property
    def count(self) -> int:
        return len(self.timing.indexes) if self.timing else self.columns * self.rows + self.thumbnail
