"""Scenes for a layout-to-image model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
from numpy.random import Generator

from lit_mm.errors import ConfigError
from lit_mm.fewshot.references import Reference, ReferenceTable
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import Count, Number, checked
from lit_mm.samples import Object, Sample


@dataclass
@checked
class Layout:
    """Images with their boxes, for a layout-to-image model. Its entries give a `LayoutBatch`, and need no processor."""

    references: ReferenceTable = field(repr=False)
    size: Count = 512
    """The side of the output image, in pixels."""
    fit: Literal["pad", "crop", "stretch"] = "stretch"
    """How an image becomes a square: `stretch`, `pad` or `crop`."""
    instance_size: Count = 224
    """The side of each reference crop."""
    max_objects: Count | None = None
    """Keep this many objects, the largest, and pad `instances` to one tensor."""
    masks: bool = False
    """Also give a mask for each object."""
    parallels: bool = False
    """Also give the sample's further images, such as a depth map, through the same geometry."""
    mean: Number | Sequence[Number] = 0.5
    """Subtracted from pixels that go from 0 to 1: one number, or one for each channel."""
    std: Number | Sequence[Number] = 0.5
    """What the pixels are then divided by. The defaults give images in [-1, 1]."""

    needs: ClassVar = ("objects",)
    augmentation: ClassVar = "objects"
    takes_prompt: ClassVar = False
    batch_kind: ClassVar = "layout"

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            if np.shape(getattr(self, name)) not in ((), (1,), (3,)):
                raise ConfigError(f"{name} must be a number, or a list of three, not {getattr(self, name)!r}.")

    def caption(self, sample: Sample, shown: Sequence[Object], rng: Generator) -> str:
        """One of the sample's own, else one that counts the objects in view."""
        if sample.captions:
            return pick(rng, sample.captions)
        counts = Counter(item.category for item in shown)
        if counts:
            return f"An image with {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}."
        known = sample.present.union(self.references.categories)
        return "An image with no objects." if known == set(sample.checked_for(known)) else "An image."

    def reference(self, sample: Sample, item: Object, rng: Generator) -> Reference | None:
        """None where the category has no training data."""
        return next(iter(self.references.draw(item.category, 1, rng, avoid=sample.image)), None)
