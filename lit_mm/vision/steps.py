"""Geometric steps. Each takes a view and a generator and returns a view; none touches a pixel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge, Le
from numpy.random import Generator

from lit_mm.errors import ConfigError
from lit_mm.runtime.validation import NonNegative, Number, Positive, Share, check, checked
from lit_mm.samples import Size, corners, hull
from lit_mm.vision.geometry import Matrix, View, homography, scaling, transform

Step = Callable[[View, Generator], View]
Range = Positive | Sequence[Positive]
"""A number, or the ends of a range to draw from."""


def _ends(name: str, value: Range) -> tuple[float, float]:
    ends = list(value) if isinstance(value, Sequence) else [value, value]
    if len(ends) != 2:
        raise ConfigError(f"{name} must be one number or two, not {value!r}.")
    return ends[0], ends[1]


def _draw(value: Range, rng: Generator) -> float:
    return float(rng.uniform(min(value), max(value))) if isinstance(value, Sequence) else value


def _size(value: Range) -> Size:
    width, height = _ends("size", value)
    return round(width), round(height)


def _grown(view: View, matrix: Matrix) -> View:
    """Moved by `matrix` onto an output that has room for all of it."""
    x0, y0, x1, y1 = hull(transform(matrix, corners((0, 0, *view.size))))
    return view.then(scaling(1, 1, -x0, -y0) @ matrix, (math.ceil(x1 - x0 - 1e-6), math.ceil(y1 - y0 - 1e-6)))


@dataclass(frozen=True)
@checked
class Resize:
    """Scale the image. Give one of `size`, `factor`, `long_edge` and `fill`."""

    size: Range | None = None
    """Width and height, or one number for both."""
    factor: Range | None = None
    """What both sides are multiplied by."""
    long_edge: Range | None = None
    """The length of the longer side, in pixels."""
    fill: Range | None = None
    """The share of the model's canvas that the image spans, keeping its shape."""
    cap: Positive | Literal["canvas"] | None = None
    """The longest edge allowed, or `canvas` to fit the model's input."""

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None and name != "cap"}
        if len(given) != 1:
            raise ConfigError("resize takes exactly one of size, factor, long_edge and fill.")
        _ends(*given.popitem())

    def __call__(self, view: View, rng: Generator) -> View:
        if self.size is not None:
            return view.resized(*_size(self.size))
        fitting = min(view.canvas[0] / view.size[0], view.canvas[1] / view.size[1])
        unit = fitting if self.fill else 1 / max(view.size) if self.long_edge else 1.0
        factor = unit * _draw(self.fill or self.long_edge or self.factor or 1.0, rng)
        cap = math.inf if self.cap is None else fitting if isinstance(self.cap, str) else self.cap / max(view.size)
        return view.scaled(min(factor, cap))


@dataclass(frozen=True)
@checked
class Crop:
    """Keep a window at a random place."""

    scale: Range = (0.7, 1.0)
    """The share of each side that is kept."""
    size: Range | None = None
    """A width and height in pixels, in place of `scale`."""
    centre: bool = False
    """Put the window in the middle."""

    def __post_init__(self) -> None:
        check("scale", max(_ends("scale", self.scale)), Share)
        if self.size is not None:
            _size(self.size)

    def __call__(self, view: View, rng: Generator) -> View:
        wanted = _size(self.size) if self.size else [side * _draw(self.scale, rng) for side in view.size]
        width, height = (max(1, min(side, round(want))) for side, want in zip(view.size, wanted, strict=True))
        return view.placed((width, height), *((0.5, 0.5) if self.centre else rng.random(2)))


@dataclass(frozen=True)
@checked
class Flip:
    """Mirror the image. It does nothing where the text speaks of sides, or is to be read from the image."""

    p: Share = 0.5
    """The chance that the step is taken."""
    vertical: bool = False
    """Swap top and bottom, and not left and right."""

    def __call__(self, view: View, rng: Generator) -> View:
        if rng.random() >= self.p or not view.may_flip:
            return view
        width, height = view.size
        return view.then(scaling(1, -1, 0, height) if self.vertical else scaling(-1, 1, width, 0), view.size)


@dataclass(frozen=True)
@checked
class Rotate:
    """Turn the image about its centre."""

    degrees: Number | Sequence[Number] = 10.0
    """Counter-clockwise, drawn from ± this, or from a range."""
    p: Share = 1.0
    """The chance that the step is taken."""
    expand: bool = True
    """Grow the output so that no corner is lost."""

    def __post_init__(self) -> None:
        _ends("degrees", self.degrees)

    def __call__(self, view: View, rng: Generator) -> View:
        if rng.random() >= self.p:
            return view
        ends = self.degrees if isinstance(self.degrees, Sequence) else (-self.degrees, self.degrees)
        angle = math.radians(_draw(ends, rng))
        cos, sin, x, y = math.cos(angle), math.sin(angle), view.size[0] / 2, view.size[1] / 2
        turn = scaling(1, 1, x, y) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) @ scaling(1, 1, -x, -y)
        return _grown(view, turn) if self.expand else view.then(turn, view.size)


@dataclass(frozen=True)
@checked
class Affine:
    """Small changes about the centre, each drawn from ± its value. The output keeps its size."""

    degrees: NonNegative = 15.0
    """The rotation."""
    scale: Share = 0.15
    """The change in size, as a share of each side. It is drawn for each."""
    shear: Share = 0.15
    """The sideways move per pixel of height."""
    shift: Share = 0.07
    """The move, as a share of each side."""

    def __post_init__(self) -> None:
        if self.scale == 1:
            raise ConfigError("scale must be below 1, as a side may shrink by that share.")

    def __call__(self, view: View, rng: Generator) -> View:
        turn, wider, taller, shear, right, down = rng.uniform(-1, 1, 6).tolist()
        cos, sin = math.cos(math.radians(turn * self.degrees)), math.sin(math.radians(turn * self.degrees))
        across, up, slant = 1 + wider * self.scale, 1 + taller * self.scale, shear * self.shear
        a, b, d, e = cos * across, cos * slant + sin * up, -sin * across, cos * up - sin * slant
        x, y = view.size[0] / 2, view.size[1] / 2
        to_x, to_y = x * (1 + 2 * right * self.shift), y * (1 + 2 * down * self.shift)
        matrix = np.array([[a, b, to_x - a * x - b * y], [d, e, to_y - d * x - e * y], [0, 0, 1]])
        return view.then(matrix, view.size)


@dataclass(frozen=True)
@checked
class Perspective:
    """Tilt the image, as if it were seen from the side."""

    distortion: Annotated[float, Ge(0), Le(0.5)] = 0.1
    """Each corner moves inwards by up to this share of half the side, as in torchvision. Beyond 0.5 the image could
    fold over."""
    p: Share = 1.0
    """The chance that the step is taken."""

    def __call__(self, view: View, rng: Generator) -> View:
        if rng.random() >= self.p:
            return view
        frame = corners((0, 0, *view.size))
        inwards = np.tile(view.size, 4) / 2 - frame
        moved = frame + inwards * rng.uniform(0, self.distortion, 8)
        return view.then(homography(frame, tuple(moved)), view.size)


@dataclass(frozen=True)
@checked
class Pad:
    """Add a border. What is larger than the target is shrunk to fit, so padding never cuts."""

    to: Literal["square", "canvas", "same"] | Range = "square"
    """The target: `square`, the model's `canvas`, the `same` shape, or a size."""
    place: Literal["top_left", "centre", "center", "random"] = "centre"
    """Where the image lies: `top_left`, `centre` or `random`."""
    grow: Range = 1.0
    """Multiplies each side of the target."""

    def __post_init__(self) -> None:
        _ends("grow", self.grow)
        if not isinstance(self.to, str):
            _size(self.to)

    def __call__(self, view: View, rng: Generator) -> View:
        named = {"square": (max(view.size),) * 2, "canvas": view.canvas, "same": view.size}
        target = named[self.to] if isinstance(self.to, str) else _size(self.to)
        width, height = (max(1, round(side * _draw(self.grow, rng))) for side in target)
        view = view.scaled(min(1.0, width / view.size[0], height / view.size[1]))
        place = rng.random(2) if self.place == "random" else (0, 0) if self.place == "top_left" else (0.5, 0.5)
        return view.placed((width, height), *place)


def as_own_canvas(view: View, rng: Generator) -> View:
    """The steps after this one take the image's own size for the canvas, so they leave its fitting to the model."""
    return replace(view, canvas=view.size)


STEPS = {
    "resize": Resize,
    "crop": Crop,
    "flip": Flip,
    "rotate": Rotate,
    "affine": Affine,
    "perspective": Perspective,
    "pad": Pad,
}
