"""Batches for detectors, and their producer."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_mm.batches.cards import Card, Figure
from lit_mm.batches.producer import EntrySetup, ImageBatch, Producer, Visit
from lit_mm.errors import ConfigError, unknown
from lit_mm.families.chat_format import ChatFormat
from lit_mm.results import Prediction, Skipped, Target
from lit_mm.runtime.seeding import generator
from lit_mm.samples import Box, Object, corners, hull
from lit_mm.sources.images import check_one_page
from lit_mm.tasks.boxes import Boxes
from lit_mm.tasks.detection import truth_of
from lit_mm.vision import rendering
from lit_mm.vision.augmentation import speaks_of_sides
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View, clip, transform
from lit_mm.vision.patches import paint

SURE = 0.5
"""The confidence from which a box is counted in a prediction's text."""


@dataclass(frozen=True)
class BoxedImage:
    """One sample of a `BoxBatch`."""

    target: Target
    pixels: Pixels
    shown: Sequence[tuple[Object, Box]] = ()
    """The objects in view, each with its box there."""
    ignored: Sequence[Box] = ()
    checked: Sequence[str] = ()


def _as_tensor(boxes: Sequence[Box]) -> Tensor:
    return torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)


def unpadded(images: Tensor, sizes: Sequence[tuple[int, int]]) -> Tensor:
    """bool (B, H, W): true where each of the (B, 3, H, W) images is no padding."""
    mask = torch.zeros_like(images[:, 0], dtype=torch.bool, memory_format=torch.contiguous_format)
    for own, (width, height) in zip(mask, sizes, strict=True):
        own[:height, :width] = True
    return mask


class BoxBatch(ImageBatch):
    """Images with their boxes. Each image lies in the top left corner, and n is its number of boxes."""

    pixels: Tensor
    """uint8 (B, 3, H, W), padded with black. `images` has them as floats."""
    sizes: list[tuple[int, int]]
    """The width and height of each image without its padding."""
    boxes: list[Tensor]
    """(n, 4) for each image: x0, y0, x1 and y1, in pixels of the input."""
    labels: list[Tensor]
    """int64 (n,) for each image: the class numbers, from 0."""
    crowd: list[Tensor]
    """bool (n,) for each image: the boxes of crowds and of difficult objects, which are not to be trained on."""
    ignored: list[Tensor]
    """(m, 4) for each image: regions that are no background. They are the crowds, the objects that a few-shot phase
    hides, and what a crop has left of objects."""
    checked: Tensor
    """bool (B, classes): whether the image was checked for the class. If not, it may show more than `boxes` has."""
    classes: Sequence[str]
    """The category of each class number."""
    original_sizes: list[tuple[int, int]]
    """The width and height of each upright image, before it was resized."""
    targets: list[Target]
    """The truth for metrics, in pixels of the original images. A target's `to_original` leads there."""

    def __init__(self, samples: Sequence[BoxedImage], classes: Sequence[str], skipped: Sequence[Skipped] = ()) -> None:
        self.sizes = [(sample.pixels.shape[1], sample.pixels.shape[0]) for sample in samples]
        width, height = map(max, zip(*self.sizes, strict=True))
        self.pixels = torch.zeros(len(samples), height, width, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
        for place, sample, (width, height) in zip(self.pixels, samples, self.sizes, strict=True):
            place[:, :height, :width] = torch.from_numpy(sample.pixels).permute(2, 0, 1)
        numbers, objects = {name: at for at, name in enumerate(classes)}, [[o for o, _ in s.shown] for s in samples]
        self.boxes = [_as_tensor([box for _, box in sample.shown]) for sample in samples]
        self.labels = [torch.tensor([numbers[item.category] for item in own], dtype=torch.int64) for own in objects]
        self.crowd = [torch.tensor([item.ignored for item in own], dtype=torch.bool) for own in objects]
        self.ignored = [_as_tensor(sample.ignored) for sample in samples]
        self.checked = torch.from_numpy(np.stack([np.isin(classes, sample.checked) for sample in samples]))
        self.keys = [[sample.target.key] if sample.target.key else [] for sample in samples]
        self.targets = [sample.target for sample in samples if sample.target.key]
        self.original_sizes = [target.original_size for target in self.targets if target.original_size]
        self.classes, self.weight, self.skipped = classes, int(bool(self.targets)), skipped

    @property
    def mask(self) -> Tensor:
        """bool (B, H, W): true on the image, and false on its padding."""
        return unpadded(self.pixels, self.sizes)

    def predictions(
        self,
        boxes: Sequence[Tensor],
        labels: Sequence[Tensor],
        scores: Sequence[Tensor] | None = None,
        classes: Sequence[str] | Mapping[int, str] | None = None,
    ) -> list[Prediction]:
        """A detector's boxes in pixels of the original images, for `metrics.update(predictions, batch.targets)`.

        Args:
            boxes: (n, 4) for each image, in pixels of the input as the batch's own are.
            labels: (n,) for each image: the class numbers.
            scores: (n,) for each image: the confidences. Default: 1.
            classes: What the numbers stand for, if not the batch's `classes`.
        """
        found, names = [], classes or self.classes
        for at, target in enumerate(self.targets):
            assert target.to_original
            moved = (hull(transform(target.to_original, corners(box))) for box in boxes[at].tolist())
            objects = tuple(Object(names[label], box) for label, box in zip(labels[at].tolist(), moved, strict=True))
            confidences = (1.0,) * len(objects) if scores is None else tuple(scores[at].tolist())
            sure = [item for item, confidence in zip(objects, confidences, strict=True) if confidence >= SURE]
            found.append(Prediction(counted(sure), objects, confidences=confidences))
        return found


def counted(objects: Sequence[Object]) -> str:
    """As in `12 RBC, 1 WBC`."""
    counts = Counter(item.category for item in objects if not item.ignored)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


@dataclass(frozen=True)
class PlannedImage:
    visit: Visit
    view: View


class BoxProducer(Producer[PlannedImage, BoxedImage, BoxBatch]):
    refused_keys = ("template", "max_tiles", "max_new_tokens", "generation")

    def __init__(self, setup: EntrySetup, chat_format: Callable[[], ChatFormat]) -> None:
        super().__init__(setup, chat_format)
        self.task: Boxes = setup.task
        self._may_flip = not speaks_of_sides(" ".join(self.task.categories))
        if setup.stage == "predict":
            return
        if not self.task.categories:
            raise ConfigError("its objects have no categories, which a detector needs.")
        if lacking := [name for name in self.task.categories if name not in self.task.classes]:
            raise ConfigError(f"classes: {unknown('category', lacking[0], self.task.classes)}")

    def check_mix(self, first: "BoxProducer") -> None:
        if list(self.task.classes) != list(first.task.classes):
            raise ConfigError("boxes entries share batches, so their `classes` must be equal.")

    def plan(self, visit: Visit) -> PlannedImage:
        check_one_page(visit.sample)
        visit = self.setup.with_pasted(visit)
        size, window = visit.sample.image.size, visit.sample.window
        start = View.of(size, size, self._may_flip, window.box if window else None)
        start = replace(start, canvas=self.task.input_size(start.size))
        moved = self.setup.augmentation.move(start, generator(visit.seed, 0))
        return PlannedImage(visit, moved.resized(*self.task.input_size(moved.size)))

    def render(self, planned: PlannedImage) -> BoxedImage:
        sample, view, categories = planned.visit.sample, planned.view, self.task.categories
        part = sample.window.box if sample.window else None
        decoded = rendering.load(sample.image, view, sample.hidden, part, full_scale=self.setup.exact_pixels)
        paint(decoded, sample.pasted)
        pixels = rendering.render(decoded, view, (0, 0, 0))
        objects = tuple(truth_of(sample, categories))
        placed = [(item, None if item.is_blind_spot else view.box(item)) for item in objects]
        regions = [*(item.box for item, box in placed if item.ignored or not box), *sample.withheld]
        regions += [item.box for item in sample.unlisted]
        in_view = (clip(transform(view.matrix, corners(box)), view.window) for box in regions if box)
        checked = replace(sample, unlisted=()).checked_for(categories, ignored_too=True)
        target = Target(
            planned.visit.key,
            image=str(sample.image),
            objects=objects,
            categories=tuple(categories),
            to_original=tuple(map(tuple, np.linalg.inv(view.matrix).tolist())),
            input_size=view.size,
            original_size=sample.image.size,
            groups=self.setup.groups_of(sample),
            fields=sample.fields,
            images=sample.images,
            checked=tuple(checked),
        ).of_window(sample.window)
        shown = [(item, box) for item, box in placed if box and item.category in self.task.classes]
        recoloured = self.setup.augmentation.recolour(pixels, planned.visit.seed)
        return BoxedImage(target, recoloured, shown, [hull(part) for part in in_view if part], checked)

    def filler(self) -> BoxedImage:
        return BoxedImage(Target(""), np.zeros((self.task.size, self.task.size, 3), np.uint8))

    def collate(self, rows: Sequence[Sequence[BoxedImage]], skipped: Sequence[Skipped], ranks: int) -> BoxBatch:
        return BoxBatch([sample for row in rows for sample in row], self.task.classes, skipped)

    def cards(self, batch: BoxBatch) -> Iterator[Card]:
        for at, (target, (width, height)) in enumerate(zip(batch.targets, batch.sizes, strict=False)):
            figure = Figure.of(batch.pixels[at, :, :height, :width].permute(1, 2, 0).numpy())
            trained = ~batch.crowd[at]
            names = [batch.classes[label] for label in batch.labels[at][trained].tolist()]
            boxes = torch.cat([batch.boxes[at][trained], batch.ignored[at]]).tolist()
            figure.shapes = list(zip([*names, *["ignored"] * len(batch.ignored[at])], map(corners, boxes), strict=True))
            yield Card(target.key, self.setup.task_name, [figure], [(counted(list(map(Object, names))), True)])
