"""A run's settings, completed with what its checkpoint decides, and without the stages that its mode skips."""

import copy
import inspect
import json
from collections.abc import Mapping

from lit_mm.errors import ConfigError, check_choice, located, warn
from lit_mm.pipeline.entry import STAGES
from lit_mm.pipeline.hyperparameters import foreign_classes, storable
from lit_mm.runtime import components
from lit_mm.sources.storage.remote import refuse_passwords
from lit_mm.tasks import TASKS
from lit_mm.tasks.traits import traits_of
from lit_mm.text.templates import BUILT_IN, template_source
from lit_mm.training.checkpoint.files import read_checkpoint
from lit_mm.training.config.inheritance import Inheritance, all_typed
from lit_mm.training.config.precision import with_types
from lit_mm.training.config.settings import STAGE_OF_MODE, Keywords, Settings, leaves

_SAMPLE_KEYS = (
    "path",
    "format",
    "images",
    "config",
    "split",
    "columns",
    "ignore",
    "box_format",
    "holdout",
    "group_by",
    "limit",
    "exclude",
)


def full_settings(settings: Settings) -> Settings:
    """What the run will use."""
    check_choice("mode", settings["mode"], STAGE_OF_MODE)
    refuse_passwords(json.dumps(settings, default=str))
    settings, inheritance = _inherited(settings)
    data = settings["data"]
    fewshot = data["fewshot"] or {}
    zero_shots = fewshot.get("phase") == "novel" and fewshot.get("k_shot") == 0 and not fewshot.get("manifest")
    if settings["mode"] in ("validate", "test") and inheritance:
        _warn_of_trained_data(data, STAGE_OF_MODE[settings["mode"]], inheritance)
    if settings["mode"] != "fit":
        _keep_what_is_read(data, STAGE_OF_MODE[settings["mode"]], inheritance)
    elif zero_shots:
        settings["mode"], data["predict"] = "test", {}
    if inheritance:
        _check_classes(data, inheritance)
    mode, stage = settings["mode"], STAGE_OF_MODE[settings["mode"]]
    if not _entries(data, stage) and not (stage == "val" and _held_out(data)):
        raise ConfigError(f"mode={mode} needs a {stage} entry. Add one with data.{stage}=PATH.")
    return with_types(settings, inheritance.checkpoint["lit_mm"]["model"] if inheritance else None)


def with_checkpoint(settings: Settings) -> Settings:
    """With the checkpoint's part filled in, and with all stages."""
    settings, inheritance = _inherited(settings)
    if inheritance:
        _check_classes(settings["data"], inheritance)
    return settings


def _inherited(settings: Settings) -> tuple[Settings, Inheritance | None]:
    if settings["ckpt"] and settings["init_from"]:
        raise ConfigError("`ckpt` resumes a run and `init_from` starts a new one. Give one of them.")
    settings = copy.deepcopy(settings)
    typed, data = settings.pop("typed", None) or all_typed(settings), settings["data"]
    if data["template"] and data["template"] not in BUILT_IN:
        data["template"] = template_source(data["template"])  # A checkpoint must not depend on a file.
    if not (path := settings["ckpt"] or settings["init_from"]):
        return settings, None
    inheritance = Inheritance(settings, typed, read_checkpoint(path))
    settings = copy.deepcopy(inheritance.settings())
    if settings["ckpt"] or settings["mode"] != "fit":
        _keep_shots(settings["data"], inheritance)
    return settings, inheritance


def _keep_shots(data: Keywords, inheritance: Inheritance) -> None:
    """Weights go with the split and the shots that they were trained on, unless base weights meet novel shots."""
    earlier, given = inheritance.stored["data"].get("fewshot"), data["fewshot"]
    if not earlier or not given or given.get("phase") == "novel" != earlier.get("phase", "base"):
        return
    data["fewshot"] = {**earlier, "max_inference_size": given.get("max_inference_size")}
    if "near_copy_seconds" in given:  # It only bounds the audit's search.
        data["fewshot"]["near_copy_seconds"] = given["near_copy_seconds"]
    if other := [key for key, value in given.items() if value is not None and value != data["fewshot"].get(key)]:
        warn(f"{inheritance.path} keeps its few-shot split and shots, so data.fewshot's {', '.join(other)} go unused.")


def _entries(data: Keywords, stage: str) -> dict[str, Keywords]:
    """Their faults are left for the DataModule to name."""
    entries = data[stage] if isinstance(data.get(stage), Mapping) else {}
    return {name: entry if isinstance(entry, dict) else {"path": entry} for name, entry in entries.items() if entry}


def _held_out(data: Keywords) -> dict[str, Keywords]:
    """The train entries that give a val entry."""
    return {name: entry for name, entry in _entries(data, "train").items() if entry.get("holdout")}


def _warn_of_trained_data(data: Keywords, stage: str, inheritance: Inheritance) -> None:
    """For paths that replace the checkpoint's entries, and with them its `holdout` and its splits."""
    if _entries(data, "train"):
        return
    trained = _entries(inheritance.stored["data"], "train").values()
    for name, entry in storable({stage: _entries(data, stage)})[stage].items():
        splits = [other.get("split") for other in trained if other.get("path") == entry.get("path")]
        if splits and (entry.get("split") in (None, *splits) or None in splits):
            warn(
                f"{stage}.{name} reads data that {inheritance.path} was trained on, so its scores may flatter the "
                "model. To score the run's own val or test entries, give ckpt= without a path."
            )


def _keep_what_is_read(data: Keywords, stage: str, inheritance: Inheritance | None) -> None:
    """Outside training, train entries are read only for their holdouts, and for shots and references."""
    held_out = _held_out(data) if stage == "val" else {}
    if inheritance:  # Before the tasks are imported.
        _check_classes({stage: data[stage], "train": held_out}, inheritance)
    scored = {**_entries(data, stage), **held_out}
    if not data["fewshot"] and not any(_shows_references(f"{stage}.{name}", entry) for name, entry in scored.items()):
        data |= {other: {} for other in STAGES if other != stage} | {"train": held_out}
        return
    # The images of val and test entries are kept out of the shots, so those of val stay.
    data |= {other: {} for other in ("test", "predict") if other != stage and (stage, other) != ("val", "test")}
    if inheritance:
        data["train"] = _sources_of_references(data, held_out, inheritance)


def _shows_references(label: str, entry: Keywords) -> bool:
    """A task asks for the references by a parameter of that name."""
    if entry.get("task") is None:
        return False
    with located(label):
        return "references" in inspect.signature(components.factory_of(entry["task"], TASKS, "task")).parameters


def _sources_of_references(data: Keywords, held_out: Keywords, inheritance: Inheritance) -> Keywords:
    """The checkpoint's train entries, or those that are given again under their names."""
    phase, own = (data["fewshot"] or {}).get("phase", "base"), _entries(data, "train")
    earlier = _entries(inheritance.stored["data"], "train")
    typed = [name for name in own if inheritance.is_typed("data", "train", name)]
    if unused := [name for name in typed if name not in earlier and name not in held_out]:
        warn(
            f"train.{unused[0]} goes unused: references come from the entries that {inheritance.path} was trained on "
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


def _check_classes(data: Keywords, inheritance: Inheritance) -> None:
    """A checkpoint never chooses what code runs. Naming one of its classes again is the user's word for it."""
    named = {name for key, value in inheritance.given["data"].items() for name in foreign_classes(key, value)}
    for argument, value in data.items():
        for name in foreign_classes(argument, value):
            if name not in named:
                key, held = next(leaf for leaf in leaves(value, ("data", argument)) if name in str(leaf[1]))
                fix = f"pass {'.'.join(key)}={name}" if held == name else f"give {'.'.join(key)} again"
                raise ConfigError(
                    f"the checkpoint names the class {name!r}, which would be imported. If you trust it, {fix}."
                )
