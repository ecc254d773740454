"""What is in the cache: show it, and prune it."""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from lit_mm.errors import LitMMError, StorageError
from lit_mm.runtime.cache import STORED_NAME, Label, cache_root, held_items, items_in, remove_unless_held
from lit_mm.runtime.console import show, show_table
from lit_mm.sources import storage
from lit_mm.sources.index.build import is_of_this_version
from lit_mm.sources.index.table import Index

ITEM_FOLDERS = ("index", "hub", "datasets", "demo")
FILE_FOLDERS = {
    "setups": "what was detected in datasets",
    "remote": "images from object stores",
    "crops": "reference crops",
    "sliced": "decoded images of entries with slices",
    "features": "vision features",
    "copies": "hashes for the search for near copies",
    "hashes": "the SHA-256 of models' files",
    "packing": "whether a model's packed samples stay apart",
    "locks": "empty lock files",
}
"""The folders whose files each stand alone, with what those are."""
_LOCK_NAME = re.compile(r"[0-9a-f]+\.lock")
_DAY = 24 * 3600
_NAMED = 5
_OTHER_VERSION, _UNFINISHED = "of another version", "left by a job that ended"


@dataclass(frozen=True)
class _Thing:
    """An item, or a file that stands alone."""

    path: Path
    files: list[Path]
    what: str
    outdated: str
    """Why no run of this version would use it. Empty if one may."""
    size: int
    last_use: float
    in_use: bool = False

    @property
    def folder(self) -> str:
        return self.path.parent.name

    @property
    def state(self) -> str:
        return "in use" if self.in_use else self.outdated and f"outdated: {self.outdated}"


def _contents(root: Path) -> tuple[list[_Thing], list[Path]]:
    """What is ours, and the other paths in the cache. Links are among those, and are not followed."""
    storage.look_again()
    try:
        top = list(root.iterdir()) if root.exists() else []
        folders = [path for path in top if path.name in (*ITEM_FOLDERS, *FILE_FOLDERS) and _is_folder(path)]
        found = [*top, *(path for folder in folders for path in folder.iterdir())]
    except OSError as error:
        fix = "Set LIT_MM_CACHE to the cache's folder."
        raise StorageError(f"cannot list {error.filename}: {error.strerror}. {fix}") from None
    things = [thing for folder in folders for thing in (_items if folder.name in ITEM_FOLDERS else _files)(folder)]
    known = {*folders, root / "holds", *(file for thing in things for file in thing.files)}
    return things, sorted(path for path in found if path not in known and os.path.lexists(path))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _files(folder: Path) -> Iterator[_Thing]:
    names = _LOCK_NAME if folder.name == "locks" else STORED_NAME
    for entry in os.scandir(folder):
        if names.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
            with suppress(FileNotFoundError):  # A job has just removed it.
                file, status = Path(entry), entry.stat()
                if folder.name == "locks" and status.st_size:
                    continue
                outdated = _UNFINISHED if file.suffix == ".partial" and time.time() - status.st_mtime > _DAY else ""
                yield _Thing(file, [file], FILE_FOLDERS[folder.name], outdated, status.st_size, status.st_mtime)


def _items(folder: Path) -> Iterator[_Thing]:
    held = held_items()
    for item, files in items_in(folder).items():
        with suppress(FileNotFoundError):  # A job has just removed it.
            last_use = item.with_suffix(".about").stat().st_mtime
            yield _Thing(item, files, *_described(item, files, last_use), _size(files), last_use, item in held)


def _size(paths: Sequence[Path]) -> int:
    inside = (Path(parent, name) for path in paths for parent, _, names in os.walk(path) for name in names)
    return sum(file.lstat().st_size for file in (*paths, *inside))


def _described(item: Path, files: Sequence[Path], last_use: float) -> tuple[str, str]:
    """What the item is, and why it is outdated, if it is."""
    try:
        label = Label(**json.loads(item.with_suffix(".about").read_bytes()))
    except (ValueError, TypeError, PermissionError):
        # Whatever wrote this label may hold its items in a way that we cannot see, so we wait for a day without use.
        return "items with an unreadable label", _OTHER_VERSION if time.time() - last_use > _DAY else ""
    if all(file.suffix in (".about", ".lock", ".partial") for file in files):
        return label.what, _UNFINISHED
    if item.parent.name != "index":
        return label.what, _change(label, label.stamps)
    index = Index(item.with_suffix(".arrow"))
    if not is_of_this_version(item):
        return label.what, _OTHER_VERSION
    if not index.is_whole():
        return label.what, "damaged"
    stamps = label.stamps | index.summary.watched | index.summary.archives
    return f"{label.what}: {len(index):,} samples", _change(label, stamps)


def _change(label: Label, stamps: dict[str, str]) -> str:
    """How the item's local files have changed, if they have. No server is asked, as it may be down for a while."""
    with suppress(LitMMError, OSError):
        if all(storage.is_remote(file) or storage.stamp(file) == stamp for file, stamp in stamps.items()):
            return ""
        is_one_local_path = label.source and not storage.is_remote(label.source) and not set("*?[{") & set(label.source)
        if is_one_local_path and not storage.exists(label.source):
            return "its source is gone"
    return label.if_changed


def show_cache() -> None:
    root = cache_root()
    things, strangers = _contents(root)
    _show_things(f"The cache in {root}", things)
    outdated = [thing for thing in things if thing.outdated and not thing.in_use]
    show(f"{_total(things)} in all." + f" `lit-mm cache prune` frees {_total(outdated)}." * bool(outdated))
    _name_strangers(root, strangers)


def prune_cache(days: float | None = None, everything: bool = False, dry_run: bool = False) -> None:
    """Remove what is outdated; also what has not been used for so many `days`; or `everything`."""
    root, now = cache_root(), time.time()
    things, strangers = _contents(root)

    def is_due(thing: _Thing) -> bool:
        # Checkpoints name the demo's files by their paths, and only the version that drew them can draw them again.
        old = days is not None and now - thing.last_use > days * _DAY and thing.folder != "demo"
        return everything or old or bool(thing.outdated)

    removed, busy, failures = list[_Thing](), list[_Thing](), list[str]()
    for thing in filter(is_due, things):
        try:
            gone = not thing.in_use and (dry_run or _remove(thing))
            (removed if gone else busy).append(thing)
        except OSError as error:
            failures.append(f"cannot remove {error.filename}: {error.strerror}")
    _show_things("Would remove" if dry_run else "Removed", removed)
    show(f"{'Would free' if dry_run else 'Freed'} {_total(removed)} in {root}.")
    if busy:
        show(f"Kept {_total(busy)} that running jobs use.")
    _name_strangers(root, strangers)
    if failures:
        raise StorageError(f"{failures[0]} ({len(failures):,} in all). Prune as the user who owns the cache.")


def _remove(thing: _Thing) -> bool:
    """Remove it, unless a job has begun to use it since it was listed."""
    if thing.folder in ITEM_FOLDERS:
        return remove_unless_held(thing.path, thing.files)
    thing.path.unlink(missing_ok=True)
    return True


def _total(things: Sequence[_Thing]) -> str:
    return decimal(sum(thing.size for thing in things))


def _show_things(title: str, things: Sequence[_Thing]) -> None:
    """Print a table in which things that read alike share a row."""
    groups = defaultdict(list)
    for thing in things:
        groups[thing.folder, thing.what, thing.state].append(thing)
    rows = []
    for words, group in sorted(groups.items()):
        last_use = time.localtime(max(thing.last_use for thing in group))
        rows.append([*words, f"{len(group):,}", _total(group), time.strftime("%Y-%m-%d %H:%M", last_use)])
    if rows:
        show_table(title, ["folder", "of", "state", "items", "size", "last use"], rows, text_columns=3)


def _name_strangers(root: Path, strangers: Sequence[Path]) -> None:
    if strangers:
        names = ", ".join(path.relative_to(root).as_posix() for path in strangers[:_NAMED])
        more = f" and {len(strangers) - _NAMED:,} more" * (len(strangers) > _NAMED)
        show(f"Left alone, as links or not known to be lit_mm's: {names}{more}.")
