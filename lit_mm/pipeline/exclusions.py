"""An entry's `exclude`: sample keys, in a list or in a file such as the review page saves."""

import os
import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import ConfigError, located, some_of
from lit_mm.migrations import EarlierKeys
from lit_mm.runtime.seeding import stable_hash
from lit_mm.sources import storage
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.parsing.records import as_id
from lit_mm.sources.textfiles import first_line, read_lines
from lit_mm.stream.selection import Rows

VERSION = 2

Exclude = str | os.PathLike[str] | Sequence[str | int]


def dataset_name(path: object) -> str:
    """The end of a dataset's path, which stays the same when the dataset moves."""
    return "/".join(storage.normalise(path).split("/")[-2:]) if isinstance(path, str | os.PathLike) else ""


def excluded_rows(exclude: Exclude | None, name: str, splits: Mapping[str, EarlierKeys], dataset: str) -> list[Rows]:
    """The rows that the entry `name` leaves out of the index of each of its splits, by stage and with its own first.

    A key may have `name/` in front, or `STAGE.name/` for the sample of one split. `dataset` is its `dataset_name`.
    """
    if exclude is None:
        return [np.zeros(0, np.int64) for _ in splits]
    with located("exclude"):
        if not isinstance(exclude, str | os.PathLike):
            return _rows_of([(_as_key(key), None) for key in exclude], name, splits)
        path = storage.normalise(exclude)
        keys = _read_keys(path, next(iter(splits)), name, dataset)
        with located(path):
            return _rows_of(keys, name, splits)


def _as_key(value: object) -> str:
    return value if isinstance(value, str) else as_id(value)


def _read_keys(path: str, stage: str, name: str, dataset: str) -> list[tuple[str, int | None]]:
    """Each key with its file's version, from the page's JSON object, a JSON list, or text with a key on each line."""
    if not storage.exists(path) or storage.is_folder(path):
        raise ConfigError(f"{path} is not a file. Give a file of keys, or the keys as a list: [KEY].")
    if not (start := first_line(path).lstrip()):
        raise ConfigError(f"{path} is empty. Save it again, or write [] in it to exclude nothing.")
    if not start.startswith(("{", "[")):
        return [(line, None) for _, line in read_lines(path)]
    keys: list[tuple[str, int | None]] = []
    for place, value in read_values(path):
        with located(f"{path}, {place}"):
            if isinstance(value, dict):
                _check_is_for(value, stage, name, dataset)
            keys += _saved_keys(value) if isinstance(value, dict) else [(_as_key(value), None)]
    return keys


def _check_is_for(saved: dict[str, object], stage: str, name: str, dataset: str) -> None:
    """Datasets count their ids alike, so another entry's keys would name other samples without any error.

    A list serves every entry of its stage that reads its dataset. One without a `stage` serves any.
    """
    has_same_data = saved.get("entry") == name or (dataset and saved.get("dataset") == dataset)
    if "stage" in saved and not (saved["stage"] == stage and has_same_data):
        label = f"{saved['stage']}.{saved.get('entry')}"
        raise ConfigError(
            f"this list was saved for {label}, and its keys may mean other samples here. Give it as "
            f"data.{label}.exclude. If both entries have the same samples, remove `stage` from the file."
        )


def _saved_keys(saved: dict[str, object]) -> list[tuple[str, int | None]]:
    if not isinstance(keys := saved.get("keys"), list):
        raise ConfigError('it has no list of `keys`. Give a file that the review page saved, or one like ["KEY"].')
    version = saved.get("version")
    if version is not None and str(version) not in map(str, range(1, VERSION + 1)):
        raise ConfigError(f"it has the format version {version!r}, not {VERSION}. Upgrade lit_mm.")
    return [(_as_key(key), None if version is None else int(str(version))) for key in keys]


def _hashes(keys: Sequence[str], stage: str, name: str, known: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A key that the dataset has as it stands is not taken for one with `name/` in front or `#qN`, `#wN` behind."""
    bare = [re.sub(rf"^({stage}\.)?{re.escape(name)}/", "", key) for key in keys]
    hashes = np.zeros(len(keys), np.uint64)
    for spelling in (keys, bare, [re.sub(r"#[qw]\d+$", "", key) for key in bare]):
        hashes = np.where(np.isin(hashes, known), hashes, np.array(list(map(stable_hash, spelling)), np.uint64))
    return hashes


def _rows_of(keys: Sequence[tuple[str, int | None]], name: str, splits: Mapping[str, EarlierKeys]) -> list[Rows]:
    """A key means a sample of the first split that has it, as splits often count their ids anew."""
    rows = []
    for stage, split in splits.items():
        known = split.index.numbers("key_hash")
        hashes = _hashes([split.today(key, name, version) for key, version in keys], stage, name, known)
        rows.append(np.flatnonzero(np.isin(known, hashes)))
        keys = [keys[at] for at in np.flatnonzero(~np.isin(hashes, known)).tolist()]
    if unknown := [repr(key) for key, _ in keys]:
        index = next(iter(splits.values())).index
        example = f"Its keys look like {index.key(0)!r}. " if len(index) else ""
        raise ConfigError(
            f"the entry has no sample {some_of(unknown)}. {example}"
            "A sample that was mended or deleted since may have lost its key: remove that from the list."
        )
    return rows
