"""What is in the cache: show it, and prune it."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
from rich.filesize import decimal

from lit_mm.errors import StorageError
from lit_mm.runtime.cache import holds
from lit_mm.runtime.cache.removal import is_in_use, mapped_files, remove_unless_in_use
from lit_mm.runtime.console import show, show_table
from lit_mm.sources import storage
from lit_mm.tools.cache_kinds import KINDS, About, Kind

DAY = 24 * 3600
_NAMED = 5


@dataclass(frozen=True)
class Item:
    files: list[Path]
    """The chief one first."""
    about: About
    size: int
    last_use: float
    in_use: bool

    @property
    def folder(self) -> str:
        return self.files[0].parent.name

    @property
    def state(self) -> str:
        return "in use" if self.in_use else self.about.outdated and f"outdated: {self.about.outdated}"


@dataclass(frozen=True)
class Contents:
    items: list[Item]
    strangers: list[Path]
    """What lies in the cache's folder and is not known to be ours. Links are among them."""


def contents(root: Path) -> Contents:
    storage.look_again()
    mapped = mapped_files(root)
    items = [item for kind in KINDS for item in _items(root / kind.folder, kind, mapped)]
    folders = {root / kind.folder for kind in KINDS if _is_folder(root / kind.folder)}
    known = {*folders, root / holds.FOLDER / holds.TURN, *(file for item in items for file in item.files)}
    found = (folder / entry.name for folder in (root, *folders) for entry in _listing(folder))
    return Contents(_with_dependants(root, items), sorted(path for path in found if path not in known))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StorageError(f"cannot list {folder}: {error.strerror}. Set LIT_MM_CACHE to the cache's folder.") from None


def _items(folder: Path, kind: Kind, mapped: Collection[Path]) -> Iterator[Item]:
    by_key = defaultdict(list)
    for entry in _listing(folder) if _is_folder(folder) else ():
        fits = entry.is_file(follow_symlinks=False) or (kind.has_folders and entry.is_dir(follow_symlinks=False))
        if fits and (match := re.fullmatch(kind.names, entry.name)):
            by_key[match[1]].append(folder / entry.name)
    for key, files in sorted(by_key.items()):
        # An error means a stranger's file, or one that a job has just removed.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException):
            if item := _item(folder / f"{key}{kind.main}", files, kind, mapped):
                yield item


def _item(main: Path, files: list[Path], kind: Kind, mapped: Collection[Path]) -> Item | None:
    times = [file.lstat() for file in files]
    last_use = max(max(status.st_mtime, status.st_atime * kind.reading_marks_use) for status in times)
    if main in files:
        about = kind.about(main)
    else:  # A job of an earlier release, on another machine, may still be at it.
        about = About("unfinished files", "left by a job that ended" if time.time() - last_use > DAY else "")
    if about is None:
        return None
    files = sorted(files, key=lambda file: (file != main, file.suffix in (".about", ".lock")))
    return Item(files, about, sum(map(_size, files)), last_use, is_in_use(files, mapped))


def _size(path: Path) -> int:
    if not _is_folder(path):
        return path.lstat().st_size
    return sum(Path(parent, name).lstat().st_size for parent, _, names in os.walk(path) for name in names)


def _with_dependants(root: Path, found: list[Item]) -> list[Item]:
    """What is made of an outdated item is outdated, and an item is used whenever something made of it is."""
    items = {item.files[0]: item for item in found}
    for place in items:
        inside = (Path(path) for path in items[place].about.needs if Path(path).is_relative_to(root))
        for needed in {root.joinpath(*path.relative_to(root).parts[:2]) for path in inside} & items.keys():
            user, part = items[place], items[needed]
            part = replace(part, in_use=part.in_use or user.in_use, last_use=max(part.last_use, user.last_use))
            items[needed] = part
            if part.about.outdated and not (part.in_use or user.about.outdated):
                items[place] = replace(user, about=replace(user.about, outdated=part.about.outdated))
    return list(items.values())


def show_cache(root: Path) -> None:
    found = contents(root)
    _show_items(f"The cache in {root}", found.items)
    outdated = [item for item in found.items if item.about.outdated and not item.in_use]
    show(f"{_total(found.items)} in all." + f" `lit-mm cache prune` frees {_total(outdated)}." * bool(outdated))
    _name_strangers(root, found.strangers)


def prune_cache(root: Path, days: float | None = None, everything: bool = False, dry_run: bool = False) -> None:
    """Remove what is outdated; also what has not been used for so many `days`; or `everything`."""
    found, now = contents(root), time.time()

    def is_due(item: Item) -> bool:
        old = days is not None and now - item.last_use > days * DAY and not item.about.only_with_all
        return everything or old or bool(item.about.outdated)

    removed, busy, failures = list[Item](), list[Item](), list[str]()
    mapped = mapped_files(root)
    for item in filter(is_due, found.items):
        try:
            if item.about.proof and not item.about.proof(item.files[0]):
                found.strangers.append(item.files[0])
                continue
            gone = not item.in_use and (dry_run or remove_unless_in_use(item.files, mapped))
            (removed if gone else busy).append(item)
        except FileNotFoundError:
            continue  # A job has trimmed it meanwhile.
        except OSError as error:
            failures.append(f"cannot remove {item.files[0]}: {error.strerror}")
    _show_items("Would remove" if dry_run else "Removed", removed)
    show(f"{'Would free' if dry_run else 'Freed'} {_total(removed)} in {root}.")
    if busy := [item for item in busy if item.folder != holds.FOLDER]:
        show(f"Kept {_total(busy)} that running jobs use.")
    _name_strangers(root, found.strangers)
    if failures:
        raise StorageError(f"{failures[0]} ({len(failures):,} in all). Prune as the user who owns the cache.")


def _total(items: Sequence[Item]) -> str:
    return decimal(sum(item.size for item in items))


def _show_items(title: str, items: Sequence[Item]) -> None:
    """Those that read alike share a row."""
    groups = defaultdict(list)
    for item in items:
        groups[item.folder, item.about.what, item.state].append(item)
    rows = [
        [*words, f"{len(group):,}", _total(group), _day(max(item.last_use for item in group))]
        for words, group in sorted(groups.items())
    ]
    if rows:
        show_table(title, ["folder", "of", "state", "items", "size", "last use"], rows, text_columns=3)


def _day(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _name_strangers(root: Path, strangers: Sequence[Path]) -> None:
    if strangers:
        names = ", ".join(path.relative_to(root).as_posix() for path in strangers[:_NAMED])
        more = f" and {len(strangers) - _NAMED:,} more" * (len(strangers) > _NAMED)
        show(f"Left alone, as links or not known to be lit_mm's: {names}{more}.")
