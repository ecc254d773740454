"""Batches of images with plain captions, and their producer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_mm.batches.cards import Card, Figure
from lit_mm.batches.producer import ImageBatch, Producer, Visit
from lit_mm.errors import ConfigError, EmptyAnswer
from lit_mm.results import Skipped
from lit_mm.runtime.seeding import generator, pick
from lit_mm.tasks.caption import captions_of
from lit_mm.vision import rendering
from lit_mm.vision.augmentation import speaks_of_sides
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import View


@dataclass(frozen=True)
class CaptionedImage:
    key: str
    pixels: Pixels
    caption: str = ""
    references: Sequence[str] = ()


class CaptionBatch(ImageBatch):
    """Images, each with one of its captions."""

    pixels: Tensor
    """uint8 (B, 3, S, S). `images` has them as floats."""
    captions: list[str]
    """One for each image. Training draws it anew at each visit."""
    references: list[Sequence[str]]
    """All captions of each image."""
    matches: Tensor
    """bool (B, B): whether the row's image has the column's caption. Beside the diagonal these are no negatives."""

    def __init__(self, samples: Sequence[CaptionedImage], skipped: Sequence[Skipped] = ()) -> None:
        self.pixels = torch.from_numpy(np.stack([sample.pixels for sample in samples])).permute(0, 3, 1, 2)
        self.captions, self.references = [s.caption for s in samples], [s.references for s in samples]
        self.matches = torch.from_numpy(np.stack([np.isin(self.captions, own) for own in self.references]))
        self.keys = [[sample.key] if sample.key else [] for sample in samples]
        self.weight, self.skipped = int(bool(samples[0].key)), skipped


@dataclass(frozen=True)
class PlannedCaption:
    visit: Visit
    view: View
    caption: str


class CaptionProducer(Producer[PlannedCaption, CaptionedImage, CaptionBatch]):
    refused_keys = ("template", "max_tiles", "max_new_tokens", "generation", "report_by")

    def check_mix(self, first: "CaptionProducer") -> None:
        if self.setup.task.size != first.setup.task.size:
            raise ConfigError("contrastive entries share batches, so their `size` must be equal.")

    def plan(self, visit: Visit) -> PlannedCaption:
        task, rng = self.setup.task, generator(visit.seed, 0)
        caption, canvas = pick(rng, captions_of(visit.sample, task.split_lines)), (task.size, task.size)
        if not caption and self.setup.stage != "predict":
            raise EmptyAnswer("the caption is empty.")
        start = View.of(visit.sample.image.size, canvas, may_flip=not speaks_of_sides(caption))
        return PlannedCaption(visit, self.setup.augmentation.move(start, rng).fitted(canvas, task.fit), caption)

    def render(self, planned: PlannedCaption) -> CaptionedImage:
        visit, view = planned.visit, planned.view
        pixels = rendering.render(rendering.load(visit.sample.image, view, visit.sample.hidden), view, (0, 0, 0))
        references = captions_of(visit.sample, self.setup.task.split_lines)
        return CaptionedImage(
            visit.key, self.setup.augmentation.recolour(pixels, visit.seed), planned.caption, references
        )

    def filler(self) -> CaptionedImage:
        return CaptionedImage("", np.zeros((self.setup.task.size, self.setup.task.size, 3), np.uint8), "", [""])

    def collate(self, rows: Sequence[Sequence[CaptionedImage]], skipped: Sequence[Skipped], ranks: int) -> CaptionBatch:
        return CaptionBatch([sample for row in rows for sample in row], skipped)

    def cards(self, batch: CaptionBatch) -> Iterator[Card]:
        for (key,), pixels, caption in zip(batch.keys, batch.pixels, batch.captions, strict=True):
            yield Card(key, self.setup.task_name, [Figure.of(pixels.permute(1, 2, 0).numpy())], [(caption, True)])
