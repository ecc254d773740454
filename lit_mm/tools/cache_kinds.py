"""Each kind of thing that lit_mm keeps in its cache: how to know it from a stranger's file, and what it is of."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from lit_mm.errors import LitMMError
from lit_mm.runtime.cache import holds
from lit_mm.sources import storage
from lit_mm.sources.index import notes


@dataclass(frozen=True)
class About:
    what: str
    outdated: str = ""
    """Why no run of this version would use it. Empty if one may."""
    needs: Sequence[str] = ()
    """The paths of which it is made, or to which it points."""
    only_with_all: bool = False
    """Whether it stays whatever its age, as another version cannot make it again."""
    proof: Callable[[Path], bool] | None = None
    """A check that it is ours which reads all of it, and so is left until it is to be removed."""


@dataclass(frozen=True)
class Kind:
    folder: str
    names: str
    """A pattern for its files, with their locks and drafts. Those with the same first group are one item."""
    main: str
    """What follows the first group in the name of the item's chief file."""
    about: Callable[[Path], About | None]
    """Of the chief file. None, or an error, if it proves not to be ours."""
    has_folders: bool = False
    reading_marks_use: bool = False
    """Whether only the system notes a use, in the file's access time."""


def _has_lock(file: Path) -> bool:
    """Our writers leave one. It vouches for a file whose content cannot."""
    return Path(f"{file}.lock").is_file()


def _json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_text(encoding="utf-8")))


def _summary(file: Path) -> tuple[dict[str, Any], str] | None:
    """That of an index of any release, and its first key."""
    with suppress(OSError, pa.ArrowException, ValueError, KeyError, TypeError), pa.OSFile(str(file)) as opened:
        reader = pa.ipc.open_file(opened)
        summary = json.loads(reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)[1][b"summary"])
        if "fingerprint" in summary:
            key = reader.get_batch(0)["key"][0].as_py() if summary["size"] else ""
            return summary, key
    return None


def _index(file: Path) -> About | None:
    note, found = notes.read_note(file), _summary(file)
    if found is None:
        return About(note.source if note else "an index", "damaged") if note or _has_lock(file) else None
    summary, key = found
    folders, count = [*summary.get("image_roots", ()), *summary.get("watched", ())], f"{summary['size']:,} samples"
    if note is None:
        place = next((path for path in folders if not path.startswith(str(file.parent))), None)
        what = f"{count} with images in {place}" if place else f"{count}, such as {key!r}"
        return About(what, "of another version", folders)
    what = f"{note.source}{f' [{note.split}]' if note.split else ''}: {count}"
    stamps = {**summary.get("watched", {}), **summary.get("archives", {}), **notes.read_stamps(file)}
    outdated = _change(note.source, stamps) or ("" if note.code == notes.readers_hash() else "of another version")
    return About(what, outdated, [note.source, *folders])


def _change(source: str, stamps: Mapping[str, str]) -> str:
    """No server is asked: one that is down, or wants a password, says nothing about its files."""
    local = {file: stamp for file, stamp in stamps.items() if not storage.is_remote(file)}
    with suppress(LitMMError, OSError):
        if all(storage.stamp(file) == stamp for file, stamp in local.items()):
            return ""
        is_pattern = any(sign in source for sign in "*?[{")
        if not (is_pattern or storage.is_remote(source) or storage.exists(source)):
            return "its source is gone"
    return "its files have changed"


def _old_rows(file: Path) -> About | None:
    with open(file, "rb") as opened:
        ours = opened.read(6) == b"\x93NUMPY"
    return About("the samples that suit a task", "of another version") if ours else None


def _hub_links(folder: Path) -> About | None:
    """The files themselves belong to the Hub's client."""
    inside = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    if not folder.is_dir() or not all(link.is_symlink() for link in inside):
        return None
    request, _, commit = folder.name.partition("-")
    record = folder.with_name(f"{request}.json")
    targets = [part for link in inside[:1] for part in link.readlink().parts if part.startswith("datasets--")]
    name = targets[0].removeprefix("datasets--").replace("--", "/") if targets else "a Hub dataset"
    outdated = "" if all(link.exists() for link in inside) else "its source is gone"
    with suppress(OSError, ValueError, KeyError, TypeError):
        outdated = outdated if _json(record)["commit"].startswith(commit) else "a newer commit has been fetched"
    return About(f"links to {name} at {commit}", outdated)


def _hub_record(file: Path) -> About:
    record = _json(file)
    folder = file.with_name(f"{file.stem}-{record['commit'][:12]}")
    return About(
        "which commit of a Hub dataset was fetched", "" if folder.exists() else "its links are gone", [str(folder)]
    )


def _demo(folder: Path) -> About | None:
    """Checkpoints name the demo's files by their paths, and only the version that drew them can draw them again."""
    if not (folder / "captions_train.json").is_file() or not (folder / "images").is_dir():
        return None
    return About(f"the demo {folder.name}, which checkpoints of it need", only_with_all=True)


def _datasets_copy(file: Path) -> About | None:
    return About(f"a copy of the `datasets` object {file.stem}") if _has_lock(file) else None


def _hold(file: Path) -> About | None:
    return About("marks of running jobs", "" if holds.is_alive(file) else "its job has ended")


def _sized(what: str, fits: Callable[[int], bool] = lambda size: True) -> Callable[[Path], About | None]:
    return lambda file: About(what) if fits(file.stat().st_size) else None


def _plain(name: str, suffix: str = "") -> str:
    return rf"\.?({name}){suffix}(?:\.\d+\.partial)?"


_HEX = "[0-9a-f]"
_STORES = {
    "setups": "what was detected in datasets",
    "remote": "images from object stores",
    "crops": "reference crops",
    "features": "vision features",
    "copies": "hashes for the search for near copies",
    "hashes": "the SHA-256 of models' files",
    "packing": "whether a model's packed samples stay apart",
}
KINDS = (
    Kind("demo", rf"({_HEX}{{8}})(?:\.lock|\.partial)?", "", _demo, has_folders=True),
    Kind("hub", rf"({_HEX}{{16}}-{_HEX}{{12}})(?:\.partial)?", "", _hub_links, has_folders=True),
    Kind("hub", _plain(f"{_HEX}{{16}}", r"\.json(?:\.lock)?"), ".json", _hub_record),
    Kind("datasets", _plain(f"{_HEX}{{16,}}", r"\.parquet(?:\.lock)?"), ".parquet", _datasets_copy),
    Kind("index", notes.FILE_NAME, ".arrow", _index),
    Kind("index", _plain(f"{_HEX}{{32}}", r"\.npy"), ".npy", _old_rows),
    *(Kind(folder, _plain(rf"{_HEX}+\.v\d+"), "", _sized(what)) for folder, what in _STORES.items()),
    Kind("locks", rf"({_HEX}{{2,16}})\.lock", ".lock", _sized("empty lock files", lambda size: not size)),
    Kind(holds.FOLDER, rf"(\w+\.[^.]+\.{_HEX}{{16}})", "", _hold),
)
"""An item comes after those that it needs."""
