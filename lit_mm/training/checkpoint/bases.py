"""The base of a model: the pretrained files that it is built from, and that its checkpoints therefore leave out."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from lit_mm.errors import ConfigError, warn
from lit_mm.models.recipes import RECIPES
from lit_mm.runtime import components
from lit_mm.runtime.cache import Store, cache_key
from lit_mm.training.checkpoint.record import BaseModel, Checkpoint

_NAMING_KEYS = {"pretrained": ("name",), "detector": ("name",), "composed": ("vision", "language")}
"""The settings of each recipe that name a model. The last is the one whose type an export keeps."""
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In the order in which transformers looks for them. Each may be an index of several files."""
_PROCESSOR_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_SETTINGS_FILES = (
    *("config.json", "*processor_config.json", "chat_template.json", "chat_template.jinja"),
    *("tokenizer*.json", "*.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("added_tokens.json", "special_tokens_map.json"),
)
"""With the weights, they decide what a model computes and what it is shown."""
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def short_kind(kind: components.Spec) -> str:
    """The short name of one of our recipes, which have a dotted path too. Any other keeps its path."""
    name = components.name_of(kind)
    return next((short for short, recipe in RECIPES.items() if components.is_ours(name, {short: recipe})), name)


def naming_keys(model: Mapping[str, Any]) -> tuple[str, ...]:
    """The `model` settings that name a base. The tiny model and a user's own recipe have none."""
    return _NAMING_KEYS.get(short_kind(model["kind"]), ())


def with_absolute_names(model: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint, which may be used from another folder."""
    folders = {key: Path(model[key]) for key in naming_keys(model) if Path(str(model.get(key))).is_dir()}
    return {**model, **{key: str(folder.absolute()) for key, folder in folders.items()}}


def find_base(model: Mapping[str, Any], earlier: Checkpoint | None = None) -> dict[str, BaseModel]:
    """The base of the `model` settings as it is now. A hub model stays at the revision of the `earlier` checkpoint."""
    model, stored, found = with_absolute_names(model), earlier.base if earlier else {}, {}
    for key in naming_keys(model):
        folder, revision = _folder_of(model[key], stored.get(key))
        if not (files := _weight_files(model[key], folder, revision)):
            return {}
        hashes = {file.name: _sha256(file) for file in (*_settings_files(folder), *files)}
        found[key] = BaseModel(model[key], revision, hashes, _stored_type(files))
    return found


def at_stored_base(model: Mapping[str, Any], checkpoint: Checkpoint, option: str = "model.{}=") -> dict[str, Any]:
    """The `model` settings that build the checkpoint's base. `option` is how the user names another folder for it."""
    model = with_absolute_names(model)
    for key, stored in checkpoint.base.items():
        name = model[key]
        was = stored.name + (f" at revision {stored.revision}" if stored.revision else "")
        fix = f"Put back the files of {was} as they were in training, or name a copy with {option.format(key)}FOLDER."
        try:
            folder, revision = _folder_of(name, stored)
        except ConfigError:
            raise ConfigError(f"its base, {name}, cannot be found. {fix}") from None
        needs_weights = bool(checkpoint.from_base)
        if changed := _changed_files(name, folder, revision, stored, needs_weights):
            fault = f"{changed[0]} of {name} is not the file that it was trained on"
            if needs_weights:
                raise ConfigError(f"it holds only what differs from its base, and {fault}. {fix}")
            warn(f"the checkpoint holds every weight, but {fault}, so its answers may differ. {fix}")
        if revision and revision != _latest_revision(name):
            model[key] = str(folder)
    return model


def _changed_files(name: str, folder: Path, revision: str | None, stored: BaseModel, weights: bool) -> list[str]:
    """The names of the base's files that differ, are gone or are new; with `weights`, of those files too."""
    then = {file: digest for file, digest in stored.sha256.items() if weights or _is_settings_file(file)}
    # The hub's cache holds only what was asked for, so there a file may be unfetched now, or have been so then.
    files = [_found(name, folder, revision, file) for file in then if _is_settings_file(file)]
    files += [] if stored.revision else _settings_files(folder)
    files += _weight_files(name, folder, revision) if weights else []
    now = {file.name: _sha256(file) for file in files if file}
    return sorted({file for file, _ in now.items() ^ then.items()})


def base_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type of the base's files; of the language model's, where there are two. Without a base, float32."""
    base = checkpoint.base
    return getattr(torch, base[naming_keys(checkpoint.model)[-1]].dtype) if base else torch.float32


def _hub_file(name: str, file: str, revision: str | None = None) -> Path | None:
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def _latest_revision(name: str) -> str | None:
    """The hub's cache keeps each revision's files in a folder that is named after it."""
    config = _hub_file(name, "config.json")
    return config.parent.name if config else None


def _folder_of(name: str, stored: BaseModel | None) -> tuple[Path, str | None]:
    """Where the files of `name` are, and their revision."""
    if Path(name).is_dir():
        return Path(name), None
    config = _hub_file(name, "config.json")
    if stored and stored.name == name and stored.revision and (not config or config.parent.name != stored.revision):
        from huggingface_hub import snapshot_download

        wanted = [*_PROCESSOR_FILES, *stored.sha256]
        with suppress(OSError, ValueError):
            folder = snapshot_download(name, revision=stored.revision, allow_patterns=wanted, ignore_patterns="*/*")
            return Path(folder), stored.revision
    elif config:
        return config.parent, config.parent.name
    raise ConfigError(f"cannot find the files of {name}. Give a hub name or a model's folder.")


def _is_settings_file(file: str) -> bool:
    return any(map(Path(file).match, _SETTINGS_FILES))


def _settings_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _is_settings_file(file.name) and file.is_file())


def _found(name: str, folder: Path, revision: str | None, file: str) -> Path | None:
    """A file of a hub model is fetched if need be."""
    if (folder / file).is_file():
        return folder / file
    return _hub_file(name, file, revision) if revision else None


def _weight_files(name: str, folder: Path, revision: str | None) -> list[Path]:
    """The files that transformers loads."""
    found = partial(_found, name, folder, revision)
    for file in _WEIGHT_FILES:
        if whole := found(file):
            return [whole]
        if index := found(f"{file}.index.json"):
            parts = sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
            return [path for path in map(found, parts) if path]
    return []


def _sha256(file: Path) -> str:
    """Remembered until the file is touched, as a large model takes many seconds to read."""

    def compute() -> bytes:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    status = file.stat()
    key = cache_key(str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return Store("hashes").get(key, compute).hex()


def _stored_type(files: list[Path]) -> str:
    counts = Counter[torch.dtype]()
    for file in files:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                for part in map(tensors.get_slice, tensors.keys()):
                    counts[_FLOATS.get(part.get_dtype(), torch.uint8)] += torch.Size(part.get_shape()).numel()
        else:
            for tensor in torch.load(file, map_location="meta", weights_only=True).values():
                counts[tensor.dtype] += tensor.numel()
    return str(max(_FLOATS.values(), key=counts.__getitem__)).removeprefix("torch.")
