"""With `slices`, a large image is visited once for each of its windows.

The windows come in levels: those of the entry's side, then ones four times as large, and so on up to the whole image.
A level answers only for the objects that the level below may cut, so every object is whole in a window that lists it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

import numpy as np

from lit_mm.boxes import longer_side, shared_area
from lit_mm.errors import BadSample, ConfigError
from lit_mm.pipeline.datasets import Dataset, Datasets
from lit_mm.pipeline.parts import PartsDataset
from lit_mm.runtime import components
from lit_mm.samples import Box, Object, Sample, Size, Window
from lit_mm.tasks import TASKS
from lit_mm.tasks.boxes import Boxes
from lit_mm.tasks.detection import Detection, truth_of
from lit_mm.vision.geometry import View

_GROWTH = 4
_OVERLAP, _MARGIN, _SMALL = 0.25, 0.02, 0.2
"""Shares of a window's side. A small object fits into the overlap with a margin on both sides."""


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    count = math.ceil((length - _OVERLAP * side) / ((1 - _OVERLAP) * side))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist() if length > side else [0]
    return [(start, min(start + side, length)) for start in starts]


@lru_cache(maxsize=256)
def _windows(size: Size, side: int) -> list[Window]:
    """From the whole image down to the smallest windows."""
    windows, least = list[Window](), 0.0
    while not windows or windows[0].box != (0, 0, *size):
        places = product(_spans(size[1], side), _spans(size[0], side))
        boxes = [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in places]
        windows = [Window(box, _inner(box, size), least) for box in boxes] + windows
        least, side = _SMALL * side, _GROWTH * side
    return windows


def _inner(box: Box, size: Size) -> Box:
    margin = _MARGIN * longer_side(box)
    x0, y0 = (start + margin if start else -math.inf for start in box[:2])
    x1, y1 = (end - margin if end < last else math.inf for end, last in zip(box[2:], size, strict=True))
    return x0, y0, x1, y1


def _within(sample: Sample, place: int, side: int, categories: Sequence[str]) -> Sample:
    """The sample as a window shows it. Slivers of objects, and those that are too small for it, become `unlisted`."""
    window, truth = _windows(sample.image.size, side)[place - 1], tuple(truth_of(sample, categories))
    if place == 1:
        window = replace(window, truth=(truth, tuple(sample.checked_for(categories, ignored_too=True))))
    view = View.of(sample.image.size, sample.image.size, part=window.box)
    objects: list[Object] = []
    unlisted = [item for item in sample.unlisted if item.box and shared_area(item.box, window.box)]
    for item in truth:
        if item.box and shared_area(item.box, window.box):
            is_listed = item.ignored or (longer_side(item.box) > window.least and view.box(item))
            (objects if is_listed else unlisted).append(item)
    absent = None if sample.absent is None else (*sample.absent, *sorted(sample.present))
    return replace(sample, objects=tuple(objects), unlisted=tuple(unlisted), absent=absent, window=window)


def _can_be_sliced(dataset: Dataset) -> bool:
    task = components.factory_of(dataset.task, TASKS, "task")
    return issubclass(task if isinstance(task, type) else type(task), Boxes | Detection)


def trained_sides(datasets: Datasets) -> list[int]:
    """The train entries' `slices`, with 0 for whole images. Empty if none of them has windows."""
    sides = {dataset.config.slices or 0 for dataset in datasets["train"].values() if _can_be_sliced(dataset)}
    return sorted(sides) if any(sides) else []


def sliced_as_trained(datasets: Datasets, sides: Sequence[int]) -> Datasets:
    """An entry for evaluation that does not set `slices` takes training's."""

    def sliced(dataset: Dataset) -> Dataset:
        is_settled = dataset.stage == "train" or dataset.from_train_entry or dataset.config.slices is not None
        if is_settled or not sides or not _can_be_sliced(dataset):
            return dataset
        if len(sides) > 1:
            raise ConfigError(f"{dataset.label}: set its `slices`, as training has several: {sides}. 0 cuts nothing.")
        return replace(dataset, config=replace(dataset.config, slices=sides[0]))

    return {stage: {name: sliced(dataset) for name, dataset in named.items()} for stage, named in datasets.items()}


def with_every_window(dataset: Dataset, task: object) -> Dataset:
    """Training passes over the windows whose objects are all unlisted, which may be most of a few-shot image."""
    if not (side := dataset.config.slices):
        return dataset
    if not isinstance(task, Boxes | Detection):
        raise ConfigError("`slices` is for the tasks boxes and detection, whose answers can be merged. Remove it.")
    within, places, sizes = partial(_within, side=side, categories=task.categories), [], []
    for number in range(len(dataset)):
        parts = {0: Sample()}
        with suppress(BadSample):  # Its visit reports it.
            sample = dataset[number]
            count = len(_windows(sample.image.size, side))
            parts = {place: within(sample, place) for place in range(1, count + 1)} if count > 1 else {0: sample}
        places.append([place for place, part in parts.items() if dataset.stage != "train" or _teaches(part)])
        sizes += [len(parts[place].objects) for place in places[-1]]
    return replace(PartsDataset.of(dataset, "w", within, places), sizes=np.array(sizes))


def _teaches(part: Sample) -> bool:
    return not part.unlisted or any(not item.ignored for item in part.objects)
