"""The defaults that depend on what a run trains on. They rank below all that is typed, and below a checkpoint's."""

import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from lit_mm.errors import LitMMWarning
from lit_mm.families.family import Family
from lit_mm.families.registry import family_of
from lit_mm.models.options import TuningOptions
from lit_mm.models.recipes import processor_of, recipe_of
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.datasets import Dataset
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.splitting import open_datasets
from lit_mm.runtime import components
from lit_mm.runtime.validation import Count, Integer, Positive, check
from lit_mm.tasks import TASKS
from lit_mm.tasks.traits import Traits, traits_of
from lit_mm.training.config.settings import Key, Request, Settings

# As measured with SmolVLM, whose loss rests for up to 250 steps before it finds the places: see docs/few-shot.md.
_LR, _VISION_LR = 1e-4, 2e-5
_STEPS, _ROWS_OF_A_STEP = 600, 8
_AUGMENT = {"geometry": [{"name": "crop", "scale": [0.5, 1.0]}, "flip", {"name": "flip", "vertical": True}]}


def with_data_defaults(settings: Settings, request: Request) -> Settings:
    """A new run's settings, with the recipe for boxes and a least length where its data calls for them."""
    if settings.has_detector or not isinstance(settings.data["train"], Mapping):
        return settings
    chosen = dict(_kept_augmentation(settings) if settings.ckpt else _defaults(settings, request))
    chosen = {key: value for key, value in chosen.items() if key[-1] == "augment" or not request.is_typed(*key)}
    if request.is_typed("default_epochs"):
        chosen.pop(("data", "min_steps_per_epoch"), None)
    sections = deepcopy({"model": settings.model, "data": settings.data})
    for (*section, name), value in chosen.items():
        if name == "augment" and isinstance(entry := sections["data"]["train"][section[-1]], str):
            sections["data"]["train"][section[-1]] = {"path": entry}
        reduce(getitem, section, sections)[name] = deepcopy(value)
    told = [] if settings.ckpt else [_in_words(key, value) for key, value in chosen.items()]
    return replace(settings, model=sections["model"], data=sections["data"], data_defaults=told)


def _in_words(key: Key, value: object) -> str:
    return f"crops and flips for train.{key[2]}" if key[-1] == "augment" else f"{'.'.join(key)}={value}"


def _defaults(settings: Settings, request: Request) -> Iterator[tuple[Key, Any]]:
    boxes, share = _boxes_to_learn(settings)
    is_mostly_boxes, lr = share >= 0.5, settings.model.get("lr", TuningOptions.lr)
    check("model.lr", lr, Positive)
    if is_mostly_boxes and not request.is_typed("model", "lr"):
        lr = _LR
        yield ("model", "lr"), lr
    if boxes and not settings.model.get("feature_cache_gb"):  # That needs a frozen tower and unchanged images.
        yield ("model", "freeze"), []
        yield ("model", "vision_lr"), min(_VISION_LR, lr)
        for dataset in boxes:
            # A crop or a flip could make a phrase of `rec` untrue.
            if dataset.config.augment is None and _traits(dataset.task).finds_objects:
                yield ("data", "train", dataset.name, "augment"), _AUGMENT
    is_novel_phase = (settings.data["fewshot"] or {}).get("phase") == "novel"
    counts_epochs = settings.trainer["max_epochs"] is not None or settings.data.get("steps_per_epoch")
    if (is_mostly_boxes or is_novel_phase) and not counts_epochs:
        yield ("data", "min_steps_per_epoch"), _least_steps(settings)


def _least_steps(settings: Settings) -> int:
    """Smaller batches get more steps, for as many samples."""
    accumulation, limit = settings.trainer["accumulate_grad_batches"], settings.trainer["max_steps"]
    check("trainer.accumulate_grad_batches", accumulation, Count)
    check("trainer.max_steps", limit, Integer)
    rows = Arguments.parse(settings.data).batch_size * accumulation
    steps = max(_STEPS, _STEPS * _ROWS_OF_A_STEP // rows)
    return min(steps, limit) if limit > 0 else steps


def _boxes_to_learn(settings: Settings) -> tuple[list[Dataset], float]:
    """The train entries that ask for boxes of a published model that cannot ground, and their share of the mix."""
    if settings.model["kind"] not in ("pretrained", "composed"):
        return [], 0.0
    arguments = Arguments.parse(settings.data)
    entries = {name: replace(entry, holdout=None) for name, entry in arguments.entries["train"].items()}
    if all(entry.task and not _traits(entry.task).answers_with_boxes for entry in entries.values()):
        return [], 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)  # The run gives them, when it opens its data.
        datasets = list(open_datasets({"train": entries})["train"].values())
        boxes = [dataset for dataset in datasets if _traits(dataset.task).answers_with_boxes]
        if not boxes:
            return [], 0.0
        processor = arguments.processor or processor_of(recipe_of(settings.model)[0])
        if family_of(processor, arguments.model_config, arguments.family).codec != Family.codec:
            return [], 0.0  # Its makers have taught it a form of boxes.
        if len(boxes) == len(datasets):
            return boxes, 1.0
        stream = Pipeline.from_arguments(Arguments.parse(settings.data | {"processor": processor})).stream
    return boxes, sum(stream.mix.shares.get(dataset.name, 0) for dataset in boxes) if stream else 0.0


def _traits(task: components.Spec) -> Traits:
    return traits_of(components.factory_of(task, TASKS, "task"))


def _kept_augmentation(settings: Settings) -> Iterator[tuple[Key, Any]]:
    """A resume that names its datasets again takes no key from the checkpoint's entries, and would lose this one."""
    assert settings.origin
    for name, stored in settings.origin.data["train"].items():
        had_it = isinstance(stored, Mapping) and stored.get("augment") == _AUGMENT
        entry = settings.data["train"].get(name)
        if had_it and entry and (isinstance(entry, str) or entry.get("augment") is None):
            yield ("data", "train", name, "augment"), _AUGMENT
