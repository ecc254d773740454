"""The DataModule's arguments as a checkpoint holds them: plain values that choose no code."""

import inspect
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import IO, Any

import fsspec
import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from lit_mm import migrations
from lit_mm.errors import ConfigError
from lit_mm.families.model_inputs import MODEL_INPUTS
from lit_mm.families.registry import FAMILIES, WithConfig
from lit_mm.fewshot.config import FewShot
from lit_mm.metrics import METRICS
from lit_mm.pipeline.entry import STAGES, Entry
from lit_mm.runtime import components
from lit_mm.sources import hub, storage
from lit_mm.sources.formats import FORMATS
from lit_mm.tasks import TASKS
from lit_mm.text.codecs import CODECS
from lit_mm.text.templates import BUILT_IN
from lit_mm.vision.augmentation import PHOTOMETRIC
from lit_mm.vision.steps import STEPS

_LIVE = "_live_object_"
"""The key of a mapping that stands for an object which was not stored. Its value is the object's type."""

_REGISTRIES: dict[str, components.Registry] = {
    "format": FORMATS,
    "task": TASKS,
    "metrics": METRICS,
    "augment": {**STEPS, **PHOTOMETRIC},
    "codec": CODECS,
    "family": FAMILIES,
}
_KIND_OF_RECIPE = {f"lit_mm.models.recipes.{kind.title()}": kind for kind in MODEL_INPUTS}
"""`model.kind` may name one of our own kinds by its dotted path."""


def storable(given: Mapping[str, object]) -> dict[str, Any]:
    """Paths are made absolute, as a checkpoint may be opened from another folder.

    `run_dir` is left out: a later run must not write into this one's folder unless it is told to.
    """
    stored = {name: _plain(value) for name, value in given.items() if name != "run_dir"}
    for stage in STAGES:
        for name, entry in (stored.get(stage) or {}).items():
            if isinstance(entry, str):
                stored[stage][name] = _absolute(entry)
    for keys in _entry_keys(stored):
        if isinstance(keys.get("path"), str):
            keys["path"] = hub.full_name(keys["path"], keys.get("config"))
        _make_absolute(keys, "path", "images", "exclude")
        _make_absolute(keys, "template", if_exists=True)
    _make_absolute(stored.get("fewshot") or {}, "manifest")
    _make_absolute(stored, "prompts")
    _make_absolute(stored, "template", "processor", "model_config", if_exists=True)
    return stored


def _plain(value: object) -> Any:
    if isinstance(value, Entry):
        value = value.as_mapping()
    if isinstance(value, FewShot):
        value = asdict(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, str):  # A subclass would have to be unpickled.
        return "".join(value)
    if isinstance(value, Mapping):
        return {_plain(key) if isinstance(key, int) else str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item) for item in value]
    return {_LIVE: getattr(value, "__name__", type(value).__name__)}


def _absolute(path: str) -> str:
    return path if storage.is_remote(path) else os.path.abspath(os.path.expanduser(path))


def _make_absolute(values: dict[str, Any], *keys: str, if_exists: bool = False) -> None:
    """`if_exists` is for keys whose value may be a name and no path."""
    for key in keys:
        value = values.get(key)
        if isinstance(value, str) and (not if_exists or _is_path(key, value)):
            values[key] = _absolute(value)


def _is_path(key: str, value: str) -> bool:
    built_in = value in BUILT_IN if key == "template" else value == "tiny"
    return not built_in and os.path.exists(os.path.expanduser(value))


def _entry_keys(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The mapping of each entry, and of each of its few-shot phases."""
    for stage in STAGES:
        for entry in (arguments.get(stage) or {}).values():
            if isinstance(entry, dict):
                yield entry
                yield from phases.values() if isinstance(phases := entry.get("phases"), dict) else ()


def read_lightning_checkpoint(path: str | os.PathLike[str] | IO[bytes], weights_only: bool) -> dict[str, Any]:
    """Without its tensors' values, which the data does not need."""
    try:
        with fsspec.open(os.fspath(path)) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            return torch.load(file, map_location="meta", weights_only=weights_only)
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. Give the path of a checkpoint.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, IsADirectoryError):
        raise ConfigError(
            f"{path} is damaged, or holds more than tensors and plain values. If you trust it, pass weights_only=False."
        ) from None


def stored_arguments(
    kind: type[LightningDataModule],
    checkpoint: Mapping[str, Any],
    hparams_file: str | os.PathLike[str] | None,
    overrides: Mapping[str, object],
    trust: bool,
) -> dict[str, Any]:
    """The checkpoint's arguments for the constructor of `kind`, but for those that the user has given again."""
    checkpoint = migrations.checkpoint(checkpoint)
    run = checkpoint.get("lit_mm", {})  # What `lit-mm train` adds.
    stored = checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY) or {}
    if hparams_file is not None:  # The user chose it, and so whatever it names.
        read = load_hparams_from_tags_csv if storage.suffix(str(hparams_file)) == ".csv" else load_hparams_from_yaml
        stored, trust = read(os.fspath(hparams_file)), True
    kept = {name: value for name, value in stored.items() if name not in overrides and _takes(kind.__init__, name)}
    if run and "processor" not in overrides and not isinstance(kept.get("processor"), str):
        kept.pop("processor", None)
        _check_loadable(kept, trust)
        return kept if run["model"]["kind"] == "detector" else {**kept, "processor": _processor_of(run["model"], trust)}
    _check_loadable(kept, trust)
    return kept


def state_in(checkpoint: Mapping[str, Any], kind: type[LightningDataModule]) -> dict[str, Any] | None:
    """Lightning keeps it under the name of the class that saved it, which may be a subclass or the base of `kind`."""
    ours = (value for value in checkpoint.values() if isinstance(value, dict) and {"stream", "fewshot"} <= set(value))
    return checkpoint.get(kind.__qualname__) or next(ours, None)


def _processor_of(model: Mapping[str, Any], trust: bool) -> WithConfig:
    """The processor that a run of `lit-mm train` took from its `model` settings."""
    kind = _KIND_OF_RECIPE.get(model["kind"], model["kind"])
    if not trust and kind not in MODEL_INPUTS:
        raise ConfigError(
            f"the model is of the class {kind!r}, which would be imported. Pass `processor`, or trust=True."
        )
    factory = components.factory_of(kind, MODEL_INPUTS, "model kind")
    options = {key: value for key, value in model.items() if key != "kind" and _takes(factory, key)}
    inputs = components.construct(factory, options, f"{kind} model", {})
    return WithConfig(inputs.processor, getattr(inputs, "config", None))


def _takes(function: Callable[..., object], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return name in parameters or (takes_any and not name.startswith("_"))


def _check_loadable(stored: Mapping[str, Any], trust: bool) -> None:
    """Refuse stored arguments that stand for a live object or, without `trust`, name a class outside lit_mm."""
    for argument, value in stored.items():
        for kind in _live_objects(value):
            raise ConfigError(
                f"`{argument}` held a live object ({kind}), which a checkpoint does not store. Pass `{argument}` again."
            )
        for name in () if trust else foreign_classes(argument, value):
            raise ConfigError(
                f"`{argument}` names the class {name!r}, which would be imported. "
                f"Pass `{argument}` again, or pass trust=True."
            )


def _live_objects(value: object) -> Iterator[str]:
    if isinstance(value, Mapping) and _LIVE in value:
        yield str(value[_LIVE])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _live_objects(item)


def foreign_classes(argument: str, value: object) -> Iterator[str]:
    """The dotted paths outside lit_mm that one of the DataModule's arguments would have imported."""
    for keys in _entry_keys({argument: value}) if argument in STAGES else [{argument: value}]:
        for key, registry in _REGISTRIES.items():
            names = _names(keys.get(key))
            yield from (name for name in names if "." in name and not components.is_ours(name, registry))


def _names(spec: object) -> Iterator[str]:
    """Those by which a spec, a list of specs or a mapping of such lists chooses classes."""
    if isinstance(spec, str):
        yield spec
    elif isinstance(spec, list | tuple):
        for item in spec:
            yield from _names(item)
    elif isinstance(spec, Mapping):
        for key in ("name", "_target_", "geometry", "photometric"):
            yield from _names(spec.get(key))
