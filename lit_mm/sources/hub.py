"""A Hugging Face Hub dataset by its id, as a local folder that holds the files of one config and split.

The Hub's client keeps the files in its own cache. The folder here is made of links to them, so that every reader
sees what the dataset's card lists and nothing else.
"""

import json
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import yaml

from lit_mm.errors import ConfigError, DataError, LitMMError, StorageError, nearest, warn
from lit_mm.runtime.cache import Label, cache_folder, hold, lock_for, write_text
from lit_mm.runtime.seeding import stable_hash
from lit_mm.sources import storage
from lit_mm.sources.images import is_image_or_pdf, pictures_in
from lit_mm.sources.parsing import columnar
from lit_mm.sources.parsing.records import as_list
from lit_mm.sources.source import is_note
from lit_mm.sources.splits import ALL, SeveralSplits, are_several, in_split, is_split, named_by, path_split, split_name
from lit_mm.sources.storage.remote import BUGS
from lit_mm.sources.textfiles import read_text

_VERSION = 2
_PREFIX = "hf://datasets/"
_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?/?")
_CARD = "README.md"
_CONFIG_KEYS = ("config_name", "data_files", "data_dir", "default", "description", "version")
_SELF_CONTAINED = (*columnar.SUFFIXES, ".tar", ".tgz", ".zip")
_VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov", ".avi", ".mpg", ".mpeg", ".m4v")
_DOWNLOADS_AT_ONCE = 8


class Place(NamedTuple):
    """The first arguments of a `Source`."""

    path: str
    images: str | None
    split: str | None


@dataclass(frozen=True)
class _Request:
    name: str
    revision: str | None
    config: str | None
    split: str | None
    images: str | None
    """A folder or zip file of the same dataset."""

    def __str__(self) -> str:
        return f"{_PREFIX}{self.name}" + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True)
class _Copy:
    """What was fetched for a request. It is stored as JSON, and answers the request when the Hub does not."""

    commit: str
    folder: str
    path: str
    """The folder, or the one zip file in it."""
    split: str | None
    """The split that is still to be chosen, where the card lists none."""
    warnings: list[str]
    splits: Sequence[str] = ()
    """The card's, if it has several and none was asked for. Then only the card was fetched."""
    version: int = _VERSION


def full_name(path: str, config: object) -> str:
    """A bare `OWNER/NAME` means the Hub only beside a `config`: a mistyped path must not fetch a stranger's data."""
    bare = config is not None and _ID.fullmatch(path) and not Path(path).exists()
    return _PREFIX + path if bare else path


def locate(path: str, images: str | None = None, split: str | None = None, config: str | None = None) -> Place:
    """Where the data is on this machine, if `path` is a Hub dataset's id. Any other place is returned as it is.

    Raises `SeveralSplits` if a card lists several and `split` is None.
    """
    path = full_name(path, config)
    if not (named := path.startswith(_PREFIX) and _ID.fullmatch(path.removeprefix(_PREFIX))):
        if config is not None:
            raise ConfigError(f"`config` is for a Hub dataset, {_PREFIX}OWNER/NAME, which {path} is not. Remove it.")
        return Place(path, images, None if split == ALL else split)
    root = path.rstrip("/") + "/"
    inner = images.removeprefix(root).strip("/") if images and images.startswith(root) else None
    config, split = (None if value is None else str(value) for value in (config, split))
    copy = _copy_for(_Request(named[1], named[2] and unquote(named[2]), config, split, inner))
    hold(Path(copy.folder))
    if copy.splits:
        raise SeveralSplits(copy.splits)
    for message in copy.warnings:
        warn(message)
    return Place(copy.path, images if inner is None else f"{copy.folder}/{inner}", copy.split)


def _copy_for(request: _Request) -> _Copy:
    from huggingface_hub import constants

    record = cache_folder("hub") / f"{stable_hash(constants.ENDPOINT, repr(request)):016x}.json"
    hold(record)
    known = _stored(record)
    if known and (constants.HF_HUB_OFFLINE or known.commit == request.revision):
        return known
    try:
        commit = _commit(request)
    except StorageError as error:
        if known is None:
            raise
        warn(f"{error} The copy of commit {known.commit[:8]} in the cache is used.")
        return known
    if known and known.commit == commit:
        return known
    with lock_for(record):
        Label(f"which commit of {request} was fetched").write(record)
        copy = _stored(record)
        if copy is None or copy.commit != commit:
            copy = _fetch(request, commit, record.with_name(f"{record.stem}-{commit[:12]}"))
            write_text(record, json.dumps(asdict(copy)))
            what, stamps = f"links to {request.name} at {commit[:12]}", {str(record): storage.stamp(str(record))}
            Label(what, stamps=stamps, if_changed="a newer commit has been fetched").write(Path(copy.folder))
    return copy


def _stored(record: Path) -> _Copy | None:
    """None also if the client's cache has since lost one of the files."""
    try:
        copy = _Copy(**json.loads(record.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return None
    files = list(Path(copy.folder).rglob("*"))
    return copy if copy.version == _VERSION and files and all(file.exists() for file in files) else None


@contextmanager
def _asking(request: _Request) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        yield
    except (LitMMError, *BUGS):
        raise
    except GatedRepoError:
        raise ConfigError(f"{request} is gated. Ask for access on its page, and set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise ConfigError(f"the Hub has no dataset {request.name}. If it is private, set HF_TOKEN.") from None
    except RevisionNotFoundError:
        raise ConfigError(f"{request.name} has no revision {request.revision!r}.") from None
    except Exception as error:  # The client lets through those of whichever HTTP library it uses.
        raise StorageError(f"cannot fetch {request}: {type(error).__name__}: {' '.join(str(error).split())}.") from None


def _commit(request: _Request) -> str:
    from huggingface_hub import HfApi

    with _asking(request):
        return str(HfApi().dataset_info(request.name, revision=request.revision, timeout=30).sha)


def _fetch(request: _Request, commit: str, folder: Path) -> _Copy:
    from huggingface_hub import HfApi, hf_hub_download

    download = partial(hf_hub_download, request.name, repo_type="dataset", revision=commit)
    with _asking(request):
        listed = HfApi().list_repo_files(request.name, repo_type="dataset", revision=commit)
        card = download(_CARD) if _CARD in listed else None
    files = [file for file in listed if file != _CARD and not any(map(storage.is_litter, file.split("/")))]
    warnings: list[str] = []
    config = _chosen_config(request, _configs(request, read_text(card) if card else ""), warnings)
    splits = list(_patterns_by_split(request, config["data_files"])) if config.get("data_files") else []
    if card and request.split is None and are_several(splits):
        _link(folder, {_CARD: card})
        return _Copy(commit, folder.as_posix(), folder.as_posix(), None, warnings, splits)
    data, split = _data_files(replace(request, split=None) if request.split == ALL else request, config, files)
    wanted = list(dict.fromkeys([*data, *_media(request, data, files)]))
    with _asking(request), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        cached = list(pool.map(download, wanted))
    _link(folder, dict(zip(wanted, cached, strict=True)))
    path = folder / data[0] if len(data) == 1 and storage.suffix(data[0]) == ".zip" else folder
    return _Copy(commit, folder.as_posix(), path.as_posix(), split, warnings)


def _link(folder: Path, targets: Mapping[str, str]) -> None:
    draft = folder.with_suffix(".partial")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        for name, target in targets.items():
            (link := draft / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(target).absolute())
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except OSError as error:
        raise StorageError(f"cannot make the links in {folder}: {error.strerror}.") from None


def _configs(request: _Request, card: str) -> dict[str, dict[str, Any]]:
    """By name, from the YAML at the top of the card."""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    block = REGEX_YAML_BLOCK.search(card)
    try:
        configs = (yaml.safe_load(block[2]) or {}).get("configs") if block else None
        # Old cards list names alone, which a script gave a meaning.
        return {str(config["config_name"]): config for config in configs or () if not isinstance(config, str)}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise _bad_card(request) from None


def _bad_card(request: _Request) -> DataError:
    return DataError(
        f"{request}: the `configs` of its {_CARD} cannot be read. Name the files, as in {request}/data/*.parquet."
    )


def _chosen_config(request: _Request, configs: dict[str, dict[str, Any]], warnings: list[str]) -> dict[str, Any]:
    """As in `datasets`, the default is the only config, the one named `default`, or the one marked so."""
    configs = configs or {"default": {}}
    defaults = [name for name, config in configs.items() if name == "default" or config.get("default")] or list(configs)
    if request.config is None and len(defaults) > 1:
        raise ConfigError(f"{request} has several configs. Set `config` to one of: {', '.join(configs)}.")
    name = defaults[0] if request.config is None else request.config
    if name not in configs:
        raise ConfigError(f"{request} has no config {name!r}.{nearest(name, configs)}")
    if unused := [str(key) for key in configs[name] if key not in _CONFIG_KEYS]:
        warnings.append(f"{request}: not used: the settings {', '.join(unused)} of its config {name}.")
    return configs[name]


def _data_files(request: _Request, config: dict[str, Any], files: list[str]) -> tuple[list[str], str | None]:
    """The files of the config and split, and the split if it is for the reader to apply."""
    base = str(config.get("data_dir") or "")
    if config.get("data_files") is None:
        found = _matching(request, base, ["**"], files)
        pictures = set(pictures_in(found))
        found = [file for file in found if file in pictures or not is_note(file)]
        of_split = [file for file in found if request.split and in_split(file, request.split)]
        if of_split and is_split(request.split or ""):  # Files that name no split may serve them all.
            found = [file for file in found if path_split(file) in (None, split_name(request.split or ""))]
        if not found:
            raise DataError(f"{request} holds no data files. A dataset's loading script is never run.")
        return found, request.split
    splits = _patterns_by_split(request, config["data_files"])
    chosen = list(splits) if request.split is None else named_by(request.split, splits)
    if not chosen:
        raise ConfigError(f"{request} has no split {request.split!r}. It has: {', '.join(splits)}.")
    return _matching(request, base, [pattern for name in chosen for pattern in splits[name]], files), None


def _patterns_by_split(request: _Request, data_files: object) -> dict[str, list[str]]:
    """Patterns that name no split are the training split's."""
    splits: dict[str, list[str]] = {}
    for item in as_list(data_files):
        split, path = (item.get("split"), item.get("path")) if isinstance(item, dict) else ("train", item)
        patterns = as_list(path)
        if split is None or not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise _bad_card(request)
        splits.setdefault(str(split), []).extend(patterns)
    if not splits:
        raise _bad_card(request)
    return splits


def _matching(request: _Request, base: str, patterns: list[str], files: list[str]) -> list[str]:
    found: list[str] = []
    for pattern in patterns:
        pattern = posixpath.normpath(posixpath.join(base, pattern))
        if not (matches := storage.matching(pattern, files)):
            raise DataError(f"{request} has no file that matches {pattern}.")
        found += matches
    return list(dict.fromkeys(found))


def _media(request: _Request, data: list[str], files: list[str]) -> list[str]:
    """A card lists files of records, but not the images and videos that those name."""
    if request.images is not None:
        named = f"{request.images}/"
        return [file for file in files if not request.images or file.startswith(named) or named.startswith(f"{file}/")]
    if any(map(is_image_or_pdf, data)) or all(storage.suffix(file) in _SELF_CONTAINED for file in data):
        return []
    return [file for file in files if is_image_or_pdf(file) or storage.suffix(file) in _VIDEO_SUFFIXES]
