"""The words of a command line: which are paths and which are settings, and how Hydra needs a path written."""

import csv
import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from lit_mm.errors import ConfigError
from lit_mm.training.config.settings import CONFIG_KEYS, escaped

_KEY = re.compile(r"[+~]*[\w$][\w$./@\[\]-]*\s*")
_TEXT_KEYS = ("ckpt", "init_from", "run_dir", "path", "images", "exclude", "prompt", "instruction")


@dataclass(frozen=True)
class Word:
    """`+data.seed=1` has the prefix `+`, the key `("data", "seed")` and the value `1`. A path has only a value."""

    prefix: str
    key: tuple[str, ...]
    value: str | None

    def __str__(self) -> str:
        return f"{self.prefix}{'.'.join(self.key)}" + ("" if self.value is None else f"={self.value}")

    @cached_property
    def override(self) -> Override | None:
        try:
            return OverridesParser.create().parse_override(str(self))
        except HydraException:
            return None  # Hydra reports it when it composes.

    @property
    def sweeps(self) -> bool:
        return self.override is not None and self.override.is_sweep_override()

    @property
    def parsed(self) -> object:
        """The value as Hydra reads it. That of a sweep stays text."""
        return self.value if self.override is None or self.sweeps else self.override.value()


@dataclass(frozen=True)
class WordReader:
    folders: Sequence[Path] | None
    """The config folders, or None if Hydra may look in others too."""
    multirun: bool = False

    def word(self, text: str) -> Word:
        if self._is_path(text):
            return Word("", (), text)
        name, equals, value = text.partition("=")
        key = name.lstrip("+~")
        return Word(name.removesuffix(key), tuple(key.split(".")), value if equals else None)

    def _is_path(self, text: str) -> bool:
        name, equals, _ = text.partition("=")
        if not _KEY.fullmatch(name):
            return not (equals and text.startswith("+"))
        if not equals:
            return not text.startswith("~") or _is_on_disk(text)  # `~KEY` removes a key.
        if text[0] in "+~" or name.startswith("hydra/") or name.split(".")[0] in CONFIG_KEYS:
            return False
        if "/" in name and self.folders is not None:
            return not any((folder / name.partition("@")[0]).is_dir() for folder in self.folders)
        return _is_on_disk(text)

    def names_a_dataset(self, value: str) -> bool:
        """Whether `data=VALUE` does, and not a file of the config group `data`."""
        if self.folders is None or not may_be_path(value):
            return False
        name = self.paths(value)[0]
        if name.endswith((".yaml", ".yml")) and not _is_on_disk(name):
            return False
        if any((folder / "data" / f"{name.removesuffix('.yaml')}.yaml").is_file() for folder in self.folders):
            return False
        return _is_on_disk(name) or bool(re.search(r"[./*]", name))

    def paths(self, value: str) -> list[str]:
        """One, or the choices of a sweep. Hydra's quotes are allowed, and not needed."""
        if _is_on_disk(value):
            return [value]
        if self.multirun and "{" not in value:  # Commas between braces belong to a glob.
            return next(csv.reader([value], quotechar='"' if value.startswith('"') else "'")) or [value]
        return [value[1:-1] if re.fullmatch(r"'.*'|\".*\"", value) else value]

    def quoted_if_needed(self, word: Word) -> Word:
        """A path or a prompt may hold characters that Hydra's grammar refuses, or takes for a sweep or a number."""
        value = word.value
        if not word.key or word.key[-1] not in _TEXT_KEYS or not value:
            return word
        if "${" in value and _is_on_disk(value):
            return Word(word.prefix, word.key, quoted(value))
        is_prose = word.key[-1] in ("prompt", "instruction")
        if word.override is None:
            is_text = is_prose or _is_on_disk(value) or value[0] not in "'\"[{"
        elif word.sweeps:
            is_one = _is_on_disk(value) or ((is_prose or word.key[-1] == "run_dir") and not self.multirun)
            is_text = is_one and value[0] not in "'\"[{"
        else:
            is_text = type(word.parsed) in (int, float) and word.key[-1] != "exclude"
        return Word(word.prefix, word.key, QuotedString(value, Quote.single).with_quotes()) if is_text else word


def may_be_path(value: str | None) -> bool:
    """Not for null, a mapping, a list or an interpolation."""
    return value is not None and value not in ("", "null") and (_is_on_disk(value) or not re.match(r"[{\[$]", value))


def quoted(text: str) -> str:
    """As a value that Hydra and OmegaConf leave as it is."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def _is_on_disk(path: str) -> bool:
    path = os.path.expanduser(path)
    return os.path.lexists(path) or ("*" in path and next(glob.iglob(path), None) is not None)


def check_path(path: str, stage: str | None) -> None:
    """Before the slow imports. Globs, URLs and places inside a zip file are left to their readers."""
    if path.endswith(".ckpt"):
        raise ConfigError(f"{path!r} is a checkpoint, and not a dataset. Put ckpt= or init_from= in front of it.")
    local = Path(os.path.expanduser(path))
    if path and (_is_on_disk(path) or re.search(r"://|[*?\[{]", path) or any(map(os.path.isfile, local.parents))):
        return
    if "," in path and all(map(_is_on_disk, path.split(","))):
        together = f"Give each path its own data.{stage}=" if stage else "Put a space between the paths"
        fix = f"{together} to use all of them, or add -m for one run on each."
    elif re.fullmatch(r"\w[\w.-]*/[\w-]+", path) and not local.parent.exists():
        fix = f"A dataset on the Hub is written hf://datasets/{path}, and a model is chosen with model=."
    else:
        fix = "Give the path of a dataset's file or folder, or a setting as KEY=VALUE."
    raise ConfigError(f"{path!r} does not exist. {fix}")


def entry_name(path: str) -> str:
    """`captions` for data/captions.csv, and `shards` for shards/*.tar."""
    if "://" in path:
        path = re.sub(r"@[^/]*(/(convert|pr)/\w+)?$|\?\w+=.*", "", path)  # A Hub revision, or a query.
    elif not re.search(r"[*?\[{]", path) or os.path.lexists(path):
        path = os.path.abspath(os.path.expanduser(path))
    parts = path.strip("/").split("/")
    if not os.path.lexists(path):
        parts = [part for part in parts if not re.search(r"[*?\[{]", part)] or [""]
    stem = parts[-1] if os.path.isdir(path) else re.sub(r"(\.[A-Za-z]\w*)+$", "", parts[-1])
    # Hydra's keys are ASCII, and start with neither a digit nor a hyphen.
    name = re.sub(r"[^\w-]+", "_", stem, flags=re.ASCII).strip("_-") or "data"
    return f"data_{name}" if name[0].isdigit() else name
