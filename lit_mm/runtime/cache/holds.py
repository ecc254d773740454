"""Holds: how a running job says which items of the cache it will still open, so that nothing removes them.

An item is the files of one folder whose names agree up to the first dot, such as `index/KEY.arrow` and
`index/KEY.images`. A hold is an empty file per item and machine, on which that machine's users keep a shared lock.
Some shared file systems keep each machine's locks to itself, so another machine's hold counts while it is fresh.
"""

import os
import platform
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from lit_mm.runtime.cache import cache_root, mark_used
from lit_mm.runtime.seeding import stable_hash

if sys.platform != "win32":
    import fcntl

FOLDER, TURN = "holds", "turn"
FRESH_SECONDS = 7 * 24 * 3600
"""For so long after it was renewed, the hold of a killed job on another machine still counts."""
RENEW_SECONDS = 3600

_held: dict[int, tuple[Path, Path]] = {}
"""This process's holds by their descriptors: the hold's file, and the item's."""
_held_for_good: set[Path] = set()


def hold(item: Path, owner: object = sys) -> None:
    """Keep `item` for as long as `owner` lives; by default, as this process does. Call it before looking for the item.

    It does nothing where the cache is read-only.
    """
    root = item.parent.parent
    file = root / FOLDER / f"{_name(item)}.{_machine()}"
    if root != cache_root() or (owner is sys and file in _held_for_good):
        return
    with suppress(OSError), _turn(root, alone=False):
        descriptor = _joined(file)
        _held[descriptor] = file, item
        weakref.finalize(owner, _release, descriptor)
        _held_for_good.update([file] if owner is sys else [])
        _mark(file, item)


def renew_holds() -> None:
    for file, item in list(_held.values()):
        _mark(file, item)


@contextmanager
def no_new_holds(root: Path) -> Iterator[None]:
    """Within the block, what `is_held` finds free stays free."""
    with _turn(root, alone=True):
        yield


def is_held(item: Path) -> bool:
    folder, start = item.parent.parent / FOLDER, f"{_name(item)}."
    return folder.is_dir() and any(is_alive(folder / name) for name in os.listdir(folder) if name.startswith(start))


def is_alive(file: Path) -> bool:
    """Whether a job may still stand behind this hold."""
    try:
        age = time.time() - file.stat().st_mtime
    except FileNotFoundError:
        return False
    locked = is_locked(file)
    sure = locked is not None and file.suffix == f".{_machine()}"
    return bool(locked) or (not sure and age < FRESH_SECONDS)


def is_locked(file: Path) -> bool | None:
    """None where that cannot be told, as on a file system without locks."""
    try:
        with open(file, "rb+" if os.access(file, os.W_OK) else "rb") as opened:
            return not _lock(opened.fileno(), alone=True, wait=False)
    except OSError:
        return None


def _name(item: Path) -> str:
    return f"{item.parent.name}.{item.name.lstrip('.').partition('.')[0]}"


@cache
def _machine() -> str:
    """Processes of one kernel see each other's locks, whatever their containers' host names."""
    name = platform.node()
    with suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="utf-8")
    return f"{stable_hash(name):016x}"


def _mark(file: Path, item: Path) -> None:
    """An item's own time must stay, as it is part of its stamp. Its lock and its note carry the last use."""
    for marked in (file, Path(f"{item}.lock"), item.with_suffix(".about")):
        mark_used(marked)


def _lock(descriptor: int, alone: bool, wait: bool) -> bool:
    """False if another has the lock. It raises OSError where there are no locks."""
    if sys.platform == "win32":
        raise OSError("no shared locks")
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _opened(file: Path) -> int:
    """NFS wants a file open for writing to lock it alone. Another user's can only be read."""
    try:
        return os.open(file, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    except PermissionError:
        return os.open(file, os.O_RDONLY)


@contextmanager
def _turn(root: Path, alone: bool) -> Iterator[None]:
    (root / FOLDER).mkdir(parents=True, exist_ok=True)
    descriptor = _opened(root / FOLDER / TURN)
    try:
        with suppress(OSError):
            _lock(descriptor, alone, wait=True)
        yield
    finally:
        os.close(descriptor)


def _joined(file: Path) -> int:
    """A descriptor with a shared lock on the file. The last user to leave deletes it, maybe just as we come."""
    while True:
        descriptor = _opened(file)
        with suppress(OSError):
            _lock(descriptor, alone=False, wait=True)
        if file.exists() and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)


def _release(descriptor: int) -> None:
    file, item = _held.pop(descriptor)
    _mark(file, item)
    os.close(descriptor)  # Forked workers have the same lock, and keep it.
    with suppress(OSError), open(file, "rb+") as again:
        if _lock(again.fileno(), alone=True, wait=False) and os.path.samestat(os.fstat(again.fileno()), file.stat()):
            file.unlink()
