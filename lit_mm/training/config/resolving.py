"""Resolve a run's settings: what was asked for, what its checkpoint decides, and the stages that its mode reads."""

import copy
import inspect
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lit_mm.errors import ConfigError, located, warn
from lit_mm.pipeline.entry import STAGES
from lit_mm.pipeline.hyperparameters import foreign_classes
from lit_mm.runtime import components
from lit_mm.sources.storage.remote import refuse_passwords
from lit_mm.tasks import TASKS
from lit_mm.tasks.traits import traits_of
from lit_mm.text.templates import BUILT_IN, template_source
from lit_mm.training.checkpoint.record import Checkpoint, check_named_class
from lit_mm.training.config.data_defaults import with_data_defaults
from lit_mm.training.config.inheritance import Inheritance
from lit_mm.training.config.precision import with_types
from lit_mm.training.config.predicting import as_taught
from lit_mm.training.config.settings import STAGE_OF_MODE, Keywords, Request, Settings, leaves

_SAMPLE_KEYS = (
    *("path", "format", "images", "config", "split", "columns", "ignore", "box_format", "encoding"),
    *("where", "unlabelled", "levels"),
    *("holdout", "group_by", "overlap", "limit", "exclude"),
)
"""The keys of an entry that say which samples it has."""


def resolve(request: Request) -> Settings:
    """The settings that the run will use."""
    settings = _inherited(request)
    if settings.trains:
        _check_classes(settings.data, request)  # Before the tasks are imported.
        settings = with_data_defaults(settings, request)
    data, origin, stage = settings.data, settings.origin, STAGE_OF_MODE[settings.mode]
    fewshot = data["fewshot"] or {}
    has_no_shots = fewshot.get("phase") == "novel" and fewshot.get("k_shot") == 0 and not fewshot.get("manifest")
    if stage == "predict" and origin:
        data = _for_predicting(data, request, origin)
    if not settings.trains:
        data = _only_what_is_read(data, stage, request, origin)
        _check_classes(data, request)
    elif has_no_shots:
        settings, stage, data = replace(settings, mode="test"), "test", data | {"predict": {}}
    if not _entries(data, stage) and not _giving(data, stage):
        raise no_entry(settings.mode, stage)
    return with_types(replace(settings, data=data))


def no_entry(mode: str, stage: str) -> ConfigError:
    return ConfigError(f"mode={mode} needs a {stage} entry. Add one with data.{stage}=PATH.")


def resolve_all_stages(request: Request) -> Settings:
    """The same with every entry, whatever the mode."""
    settings = _inherited(request)
    _check_classes(settings.data, request)
    return settings


def _inherited(request: Request) -> Settings:
    """With the checkpoint's part filled in, if there is a checkpoint."""
    given = request.settings
    refuse_passwords(json.dumps(given.values(), default=str))
    if given.ckpt and given.init_from:
        raise ConfigError("`ckpt` resumes a run and `init_from` starts a new one. Give one of them.")
    template = given.data["template"]
    if template and template not in BUILT_IN:  # A checkpoint must not depend on a file.
        request = request.changed(data=given.data | {"template": template_source(template)})
    if not (path := given.ckpt or given.init_from):
        return request.settings
    origin = Checkpoint.open(path)
    if origin.is_folder and given.ckpt and given.trains:
        raise ConfigError(f"TRL saved {path}, so only TRL can resume it. Use init_from, or add mode=test.")
    settings = Inheritance(request, origin).settings()
    data = copy.deepcopy(settings.data)  # The record of the checkpoint stays as it is.
    if settings.ckpt or not settings.trains:
        data["fewshot"] = _with_stored_shots(data["fewshot"], origin)
    return replace(settings, data=data)


def _with_stored_shots(given: Keywords | None, origin: Checkpoint) -> Keywords | None:
    """Weights go with the split and the shots that they were trained on, unless base weights meet novel shots."""
    earlier = origin.data.get("fewshot")
    if not earlier or not given:
        return given
    if earlier.get("phase", "base") == "base" and given.get("phase") == "novel":
        return given
    kept = {**earlier, "max_inference_size": given.get("max_inference_size")}
    if "near_copy_seconds" in given:  # It only bounds the audit's search.
        kept["near_copy_seconds"] = given["near_copy_seconds"]
    if other := [key for key, value in given.items() if value is not None and value != kept.get(key)]:
        warn(f"{origin.path} keeps its few-shot split and shots, so data.fewshot's {', '.join(other)} go unused.")
    return kept


def _entries(data: Mapping[str, Any], stage: str) -> dict[str, Keywords]:
    """A stage's entries, each as a mapping. Their faults are left for the DataModule to name."""
    entries = data[stage] if isinstance(data.get(stage), Mapping) else {}
    return {name: entry if isinstance(entry, dict) else {"path": entry} for name, entry in entries.items() if entry}


def _giving(data: Keywords, stage: str) -> dict[str, Keywords]:
    """The train entries that may give an entry of the stage: by their `holdout`, or as one of their own splits."""
    takes_splits = stage in ("val", "test") and not data[stage]
    return {
        name: entry
        for name, entry in _entries(data, "train").items()
        if (stage == "val" and entry.get("holdout")) or (takes_splits and entry.get("split") is None)
    }


def _for_predicting(data: Keywords, request: Request, origin: Checkpoint) -> Keywords:
    """New images need the checkpoint's few-shot phase, and so its training data, only to show its references."""
    _check_classes({"predict": data["predict"]}, request)  # Before the entries are opened.
    entries = {name: as_taught(name, entry, origin) for name, entry in _entries(data, "predict").items()}
    _check_classes({"predict": entries}, request)
    shows = any(_shows_references(f"predict.{name}", entry) for name, entry in entries.items())
    fewshot = data["fewshot"] if shows or request.is_typed("data", "fewshot") else None
    return data | {"predict": entries or data["predict"], "fewshot": fewshot}


def _only_what_is_read(data: Keywords, stage: str, request: Request, origin: Checkpoint | None) -> Keywords:
    """Outside training, train entries are read only for the entries that they give, and for shots and references."""
    held_out = _giving(data, stage)
    _check_classes({stage: data[stage], "train": held_out}, request)  # Before the tasks are imported.
    scored = {**_entries(data, stage), **held_out}
    if not data["fewshot"] and not any(_shows_references(f"{stage}.{name}", entry) for name, entry in scored.items()):
        return data | {other: {} for other in STAGES if other != stage} | {"train": held_out}
    # The images of val and test entries are kept out of the shots, so a validation keeps both.
    unread = "test" if stage == "predict" else "predict"
    train = _sources_of_references(data, held_out, request, origin) if origin else data["train"]
    return data | {unread: {}, "train": train}


def _shows_references(label: str, entry: Keywords) -> bool:
    """A task asks for the references by a parameter of that name."""
    if entry.get("task") is None:
        return False
    with located(label):
        return "references" in inspect.signature(components.factory_of(entry["task"], TASKS, "task")).parameters


def _sources_of_references(data: Keywords, held_out: Keywords, request: Request, origin: Checkpoint) -> Keywords:
    """The checkpoint's train entries, or those that are given again under their names."""
    phase, own = (data["fewshot"] or {}).get("phase", "base"), _entries(data, "train")
    earlier = _entries(origin.data, "train")
    typed = [name for name in own if request.is_typed("data", "train", name)]
    if unused := [name for name in typed if name not in earlier and name not in held_out]:
        warn(
            f"train.{unused[0]} goes unused: references come from the entries that {origin.path} was trained on "
            f"({', '.join(earlier)}). To move one, give it again under its name."
        )
    sources = {name: _samples_of(own.get(name, entry), phase) for name, entry in earlier.items()}
    return sources | {name: {**entry, "weight": None} for name, entry in held_out.items()}


def _samples_of(entry: Keywords, phase: str) -> Keywords:
    """What says which samples an entry has. Its task is of no use outside training."""
    entry = {**entry, **(entry.get("phases") or {}).get(phase, {})}
    task = components.name_of(entry.get("task"))
    needs = traits_of(components.factory_of(task, TASKS, "task")).needs if components.is_ours(task, TASKS) else ()
    natural = {"task": "detection"} if "objects" in needs else {}
    return {**natural, **{key: entry[key] for key in _SAMPLE_KEYS if key in entry}}


def _check_classes(data: Keywords, request: Request) -> None:
    """Refuse a class from outside the package that only the checkpoint names. To name it again is to trust it."""
    if not (request.settings.ckpt or request.settings.init_from):
        return
    named = {name for key, value in request.settings.data.items() for name in foreign_classes(key, value)}
    for argument, value in data.items():
        for name in foreign_classes(argument, value):
            key, held = next(leaf for leaf in leaves(value, ("data", argument)) if name in str(leaf[1]))
            fix = f"{'.'.join(key)}={name}" if held == name else f"{'.'.join(key)} again"
            check_named_class(name, {}, name in named, fix)
