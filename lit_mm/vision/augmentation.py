"""An entry's augmentation: a chain of geometric steps, then torchvision's photometric transforms."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.random import Generator
from torchvision.transforms import v2

from lit_mm.errors import ConfigError, check_choice
from lit_mm.runtime import components
from lit_mm.runtime.validation import Whole, check
from lit_mm.vision.colour import apply_step
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View
from lit_mm.vision.steps import STEPS, Step

PHOTOMETRIC: components.Registry = {
    "color_jitter": v2.ColorJitter,
    "grayscale": v2.RandomGrayscale,
    "invert": v2.RandomInvert,
    "sharpness": v2.RandomAdjustSharpness,
    "blur": v2.GaussianBlur,
}
_SIDES = re.compile(r"(?<![a-z])(left|right|top(most)?\b|bottom|above|below|upper|lower)", re.IGNORECASE)
_MOVES_PIXELS = ("_geometry", "_auto_augment")

_LIGHT = [{"name": "color_jitter", "brightness": 0.1, "contrast": 0.1}]
_ON_CANVAS = {"name": "pad", "to": "canvas", "place": "top_left"}
_TILT = {"name": "perspective", "distortion": 0.1, "p": 0.1}
_INK = [
    {"name": "color_jitter", "brightness": (0.8, 1.2), "contrast": (0.7, 1.0)},
    {"name": "grayscale", "p": 0.5},
    {"name": "invert", "p": 0.5},
]
_FOCUS = [{"name": "sharpness", "sharpness_factor": factor, "p": 0.5} for factor in (0, 2)]
PRESETS: dict[str, Mapping[str, Sequence[components.Spec]]] = {
    "mild": {"geometry": [{"name": "pad", "to": "same", "grow": (1.0, 1.1), "place": "random"}], "photometric": _LIGHT},
    "objects": {"geometry": [{"name": "crop", "scale": (0.7, 1.0)}, "flip"], "photometric": _LIGHT},
    "document": {
        "geometry": [
            {"name": "resize", "fill": (960 / 1024, 1008 / 1024)},
            {"name": "rotate", "degrees": 5},
            _TILT,
            _ON_CANVAS,
        ],
        "photometric": _INK + _FOCUS,
    },
    "paragraph": {
        "geometry": [
            {"name": "resize", "factor": (0.5, 2.0), "cap": "canvas"},
            {"name": "rotate", "degrees": 1},
            _TILT,
            _ON_CANVAS,
        ],
        "photometric": _INK,
    },
    "identity": {"geometry": [{"name": "resize", "fill": 1.0}, _ON_CANVAS]},
}


def speaks_of_sides(text: str) -> bool:
    """Whether a flip could make the text false."""
    return _SIDES.search(text) is not None


@dataclass(frozen=True)
class Augmentation:
    geometry: tuple[Step, ...] = ()
    photometric: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()
    paste: int = 0
    """The most references that are pasted into an image, before the other steps."""

    @classmethod
    def of(cls, spec: components.Spec | None, **offered: object) -> "Augmentation":
        """From a preset's name, a list of geometric steps, or a mapping of `paste`, `geometry` and `photometric`."""
        if not spec:
            return cls()
        if isinstance(spec, str):
            check_choice("augmentation", spec, PRESETS)
            spec = PRESETS[spec]
        chains: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"geometry": spec}
        check("augment.paste", paste := chains.pop("paste", 0), Whole)
        for key, steps in chains.items():
            check_choice("augment key", key, ("paste", "geometry", "photometric"))
            if isinstance(steps, str) or not isinstance(steps, Sequence):
                raise ConfigError(f"augment.{key} must be a list of steps, not {steps!r}.")
            for step in steps:
                components.check_spec(f"each step of augment.{key}", step, STEPS if key == "geometry" else PHOTOMETRIC)
        geometry = tuple(
            components.build(step, STEPS, "geometry step", **offered) for step in chains.get("geometry", ())
        )
        colour = tuple(
            components.build(step, PHOTOMETRIC, "photometric step", **offered) for step in chains.get("photometric", ())
        )
        for step in (*geometry, *colour):
            _refuse_hidden_geometry(step)
        return cls(geometry, colour, paste)

    def move(self, view: View, rng: Generator) -> View:
        for step in self.geometry:
            view = step(view, rng)
        return view

    def recolour(self, pixels: Pixels, seed: int) -> Pixels:
        """Steps get uint8 (3, H, W). torchvision draws from the global generator, so that is seeded and put back."""
        if not self.photometric:
            return pixels
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for step in self.photometric:
                pixels = apply_step(step, pixels)
        return pixels


def _refuse_hidden_geometry(step: object) -> None:
    home = type(step).__module__
    if home.startswith("torchvision") and home.endswith(_MOVES_PIXELS):
        raise ConfigError(
            f"torchvision's {type(step).__name__} moves pixels without their boxes. Use one of: {', '.join(STEPS)}."
        )
    for inner in getattr(step, "transforms", ()):
        _refuse_hidden_geometry(inner)
