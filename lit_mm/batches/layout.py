"""Batches for layout-to-image models, and their producer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_mm.batches.cards import Card, Figure
from lit_mm.batches.producer import AnyBatch, EntrySetup, Producer, Visit
from lit_mm.errors import ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import InputLayout
from lit_mm.fewshot.references import Reference
from lit_mm.results import Skipped
from lit_mm.runtime.seeding import generator
from lit_mm.samples import Box, ImageRef, Object, Sample, hull
from lit_mm.tasks.layout import Layout
from lit_mm.vision import rendering
from lit_mm.vision.augmentation import speaks_of_sides
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View, object_view, scaling, transform
from lit_mm.vision.image_cache import cached_crop
from lit_mm.vision.rendering import mask_of

_BLACK = 0, 0, 0
_DRAWS = 20
_CROPS_ON_A_CARD = 12
_REACH = 8
"""Rendering reads fewer decoded pixels than this beyond a view's window."""


@dataclass(frozen=True)
class Scene:
    """One sample of a layout batch, with the fields that `LayoutBatch` describes."""

    key: str
    image: Tensor
    caption: str
    categories: list[str]
    bbox: Tensor
    obbox: Tensor
    instances: Tensor
    references: list[str | None]
    masks: Tensor | None
    parallels: list[Tensor] | None
    max_objects: int | None


def _padded(tensors: Sequence[Tensor], length: int) -> Tensor:
    stacked = tensors[0].new_zeros(len(tensors), length, *tensors[0].shape[1:])
    for place, tensor in zip(stacked, tensors, strict=True):
        place[: len(tensor)] = tensor
    return stacked


class LayoutBatch(AnyBatch):
    """Scenes with their objects. n is a sample's number of objects, and N `max_objects` or else the largest n."""

    image: Tensor
    """float32 (B, 3, H, W), in [-1, 1] by default."""
    caption: list[str]
    """Each sample's caption."""
    categories: list[list[str]]
    """The categories of each sample's objects. Objects come largest first."""
    dataid: list[str]
    """Each sample's key."""
    bbox: list[Tensor]
    """The boxes: (n, 4) for each sample, in fractions of the output."""
    obbox: list[Tensor]
    """The oriented boxes: (n, 8) for each sample. A corner that is out of view lies outside 0 to 1."""
    instances: list[Tensor] | Tensor
    """A reference crop per object: (n, 3, S, S) each, or with `max_objects` one (B, N, 3, S, S)."""
    valid: Tensor
    """bool (B, N): which places hold an object."""
    references: list[list[str | None]]
    """The key of the sample that each crop is from. None, with a crop of zeros, where the category has none."""
    masks: Tensor | None
    """bool (B, N, H, W): from the segmentation, else the oriented box, else the box."""
    parallels: list[list[Tensor]] | None
    """Each sample's further images through the same geometry: (3, H, W) each, read as 8-bit RGB and normalised as
    `image` is."""

    def __init__(self, rows: Sequence[Sequence[Scene]], skipped: Sequence[Skipped] = ()) -> None:
        scenes = [scene for row in rows for scene in row]
        first, counts = scenes[0], torch.tensor([len(scene.categories) for scene in scenes])
        length = first.max_objects or int(counts.max())
        self.image = torch.stack([scene.image for scene in scenes])
        for name in ("caption", "categories", "bbox", "obbox", "references"):
            setattr(self, name, [getattr(scene, name) for scene in scenes])
        self.dataid = [scene.key.partition("/")[2] for scene in scenes]
        crops = [scene.instances for scene in scenes]
        self.instances = _padded(crops, length) if first.max_objects else crops
        self.valid = torch.arange(length) < counts[:, None]
        self.masks = None if first.masks is None else _padded([s.masks for s in scenes if s.masks is not None], length)
        self.parallels = None if first.parallels is None else [scene.parallels or [] for scene in scenes]
        self.keys = [[scene.key] if scene.key else [] for scene in scenes]
        self.weight, self.skipped = int(bool(first.key)), skipped


@dataclass(frozen=True)
class PlannedScene:
    key: str
    sample: Sample
    view: View
    shown: list[tuple[Object, Box]]
    """The objects in view with their boxes there, the largest first."""
    seed: int


class LayoutProducer(Producer[PlannedScene, Scene, LayoutBatch]):
    def __init__(self, setup: EntrySetup, chat_format: Callable[[], ChatFormat]) -> None:
        super().__init__(setup, chat_format)
        self.task: Layout = setup.task
        self.augmentation = setup.augmentation
        if self.task.parallels and "parallels" not in setup.provides:
            raise ConfigError("`parallels` is on, and the records have none. Name their field with `columns`.")
        mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in (self.task.mean, self.task.std))
        self._layout = InputLayout(mean, std)

    def check_mix(self, first: "LayoutProducer") -> None:
        if replace(self.task, fit=first.task.fit) != first.task:
            raise ConfigError("layout entries share batches, so all their options but `fit` must be equal.")

    def plan(self, visit: Visit) -> PlannedScene:
        sample, seed, canvas = visit.sample, visit.seed, (self.task.size, self.task.size)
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
        return PlannedScene(visit.key, sample, view, shown[: self.task.max_objects], seed)

    def render(self, planned: PlannedScene) -> Scene:
        task, sample, view = self.task, planned.sample, planned.view
        rng, objects = generator(planned.seed, "task"), [item for item, _ in planned.shown]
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
            key=planned.key,
            image=self._normalised(self.augmentation.recolour(pixels, planned.seed)),
            caption=caption,
            categories=[item.category for item in objects],
            bbox=torch.tensor([box for _, box in planned.shown]).reshape(-1, 4) / task.size,
            obbox=torch.tensor(quads).reshape(-1, 8) / task.size,
            instances=instances,
            references=[reference.key if reference else None for reference in references],
            masks=None if masks is None else torch.from_numpy(masks),
            parallels=[self._parallel(image, planned) for image in sample.parallels] if task.parallels else None,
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

    def collate(self, rows: Sequence[Sequence[Scene]], skipped: Sequence[Skipped], ranks: int) -> LayoutBatch:
        return LayoutBatch(rows, skipped)

    def cards(self, batch: LayoutBatch) -> Iterator[Card]:
        for row, ((key,), names) in enumerate(zip(batch.keys, batch.categories, strict=True)):
            scene, quads = Figure.of(_stretched(batch.image[row])), (batch.obbox[row] * self.task.size).tolist()
            scene.shapes = list(zip(names, map(tuple, quads), strict=True))
            crops = batch.instances[row][: min(len(names), _CROPS_ON_A_CARD)]
            figures = [scene, *(Figure.of(_stretched(crop), reference=True) for crop in crops)]
            yield Card(key, self.setup.task_name, figures, [(batch.caption[row], False)])

    def _normalised(self, pixels: Pixels) -> torch.Tensor:
        return self._layout.normalise(torch.from_numpy(pixels).permute(2, 0, 1), torch.float32)

    def _crop(self, reference: Reference) -> Pixels:
        image, side = reference.image, self.task.instance_size
        view = object_view(image.size, reference.object, (side, side))
        return cached_crop(image, view, _near(reference.hidden, view), _BLACK)

    def _parallel(self, image: ImageRef, planned: PlannedScene) -> torch.Tensor:
        """It covers the same ground as the sample's image, maybe at another resolution."""
        x, y = (ours / theirs for ours, theirs in zip(planned.sample.image.size, image.size, strict=True))
        view = replace(planned.view, matrix=planned.view.matrix @ scaling(x, y))
        hidden = [(x0 / x, y0 / y, x1 / x, y1 / y) for x0, y0, x1, y1 in planned.sample.hidden]
        return self._normalised(rendering.render(rendering.load(image, view, hidden), view, _BLACK))


def _near(boxes: Sequence[Box], view: View) -> Sequence[Box]:
    """Those that can touch a pixel that the view reads. Painting all of them for each crop would be quadratic."""
    if not boxes:
        return boxes
    x0, y0, x1, y1 = hull(transform(np.linalg.inv(view.matrix), view.window))
    reach = _REACH * max(1.0, max(x1 - x0, y1 - y0) / min(view.size))
    x0, y0, x1, y1 = x0 - reach, y0 - reach, x1 + reach, y1 + reach
    return [box for box in boxes if box[0] < x1 and box[2] > x0 and box[1] < y1 and box[3] > y0]


def _stretched(image: torch.Tensor) -> Pixels:
    """Whatever mean and deviation it was normalised with."""
    return ((image - image.min()) / (image.max() - image.min() + 1e-9) * 255).byte().permute(1, 2, 0).numpy()
