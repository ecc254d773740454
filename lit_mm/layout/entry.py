"""A layout entry at work: from a sample's number to its scene."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from lit_mm.entries.dataset import Dataset
from lit_mm.families.family import PixelLayout
from lit_mm.fewshot.references import Reference
from lit_mm.layout.batch import Scene
from lit_mm.layout.masks import mask_of
from lit_mm.samples import Box, ImageRef, Object, Sample
from lit_mm.seeding import generator, stable_hash
from lit_mm.stream.lanes import Cost
from lit_mm.tasks.layout import Layout
from lit_mm.vision import rendering
from lit_mm.vision.augmentation import Augmentation, speaks_of_sides
from lit_mm.vision.crop_cache import cached_crop
from lit_mm.vision.crops import object_view
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View, scaling

_BLACK = 0, 0, 0
_DRAWS = 20


@dataclass(frozen=True)
class Staged:
    key: str
    sample: Sample
    view: View
    shown: list[tuple[Object, Box]]
    """The objects in view with their boxes there, the largest first."""
    seed: int


@dataclass(frozen=True)
class LayoutEntry:
    dataset: Dataset
    task: Layout
    augmentation: Augmentation
    seed: int
    task_name = "layout"

    @cached_property
    def _layout(self) -> PixelLayout:
        mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in (self.task.mean, self.task.std))
        return PixelLayout(mean, std)

    def prepare(self, number: int, visit: int = 0) -> Staged:
        sample, canvas = self.dataset[number], (self.task.size, self.task.size)
        seed = stable_hash(self.seed, self.dataset.name, sample.key, visit)
        objects = [item for item in sample.objects if not item.ignored]
        may_flip = not speaks_of_sides(" ".join([*sample.captions, *(item.category for item in objects)]))
        start = View.of(sample.image.size, canvas, may_flip)
        for draw in range(_DRAWS + 1):
            moved = self.augmentation.move(start, generator(seed, draw)) if draw < _DRAWS else start
            view = moved.fitted(canvas, self.task.fit)
            shown = [(item, box) for item in objects if (box := view.box(item))]
            if view.window and (shown or not objects):
                break
        shown.sort(key=lambda pair: (pair[1][0] - pair[1][2]) * (pair[1][3] - pair[1][1]))
        return Staged(self.dataset.key(number), sample, view, shown[: self.task.max_objects], seed)

    def cost(self, staged: Staged) -> Cost:
        return Cost(1, 1)

    def encode(self, staged: Staged) -> Scene:
        task, sample, view = self.task, staged.sample, staged.view
        rng, objects = generator(staged.seed, "task"), [item for item, _ in staged.shown]
        pixels = rendering.render(rendering.load(sample.image, view, sample.hidden), view, _BLACK)
        caption = task.caption(sample, objects, rng)
        references = [task.reference(sample, item, rng) for item in objects]
        instances = torch.zeros(len(objects), 3, task.instance_size, task.instance_size)
        for place, reference in zip(instances, references, strict=True):
            if reference is not None:
                place.copy_(self._normalised(self._crop(reference)))
        masks = (
            np.array([mask_of(item, view) for item in objects], bool).reshape(-1, *view.size) if task.masks else None
        )
        quads = [view.quad(item, least=0) or () for item in objects]
        return Scene(
            key=staged.key,
            image=self._normalised(self.augmentation.recolour(pixels, staged.seed)),
            caption=caption,
            categories=[item.category for item in objects],
            bbox=torch.tensor([box for _, box in staged.shown]).reshape(-1, 4) / task.size,
            obbox=torch.tensor(quads).reshape(-1, 8) / task.size,
            instances=instances,
            references=[reference.key if reference else None for reference in references],
            masks=None if masks is None else torch.from_numpy(masks),
            parallels=[self._parallel(image, staged) for image in sample.parallels] if task.parallels else None,
            max_objects=task.max_objects,
        )

    def filler(self) -> Scene:
        size, side = self.task.size, self.task.instance_size
        masks = torch.zeros(0, size, size, dtype=torch.bool) if self.task.masks else None
        shapes = torch.zeros(0, 4), torch.zeros(0, 8), torch.zeros(0, 3, side, side)
        return Scene(
            "",
            torch.zeros(3, size, size),
            "",
            [],
            *shapes,
            [],
            masks,
            [] if self.task.parallels else None,
            self.task.max_objects,
        )

    def _normalised(self, pixels: Pixels) -> torch.Tensor:
        return self._layout.normalise(torch.from_numpy(pixels).permute(2, 0, 1), torch.float32)

    def _crop(self, reference: Reference) -> Pixels:
        image, side = reference.image, self.task.instance_size
        view = object_view(image.size, reference.object, (side, side))
        return cached_crop(image, view, reference.hidden, _BLACK)

    def _parallel(self, image: ImageRef, staged: Staged) -> torch.Tensor:
        """It covers the same ground as the sample's image, maybe at another resolution."""
        x, y = (ours / theirs for ours, theirs in zip(staged.sample.image.size, image.size, strict=True))
        view = replace(staged.view, matrix=staged.view.matrix @ scaling(x, y))
        hidden = [(x0 / x, y0 / y, x1 / x, y1 / y) for x0, y0, x1, y1 in staged.sample.hidden]
        return self._normalised(rendering.render(rendering.load(image, view, hidden), view, _BLACK))
