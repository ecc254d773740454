"""Look-ups on the local disk, and a recording of them, by which the result of some work can be kept and checked.

Each look-up gives text, which is empty where there is no such thing.
"""

import errno
import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from lit_mm.errors import StorageError, warn
from lit_mm.sources.storage.reach import objection

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
SEPARATOR = "\0"
"""Between the names of one result. No name can hold it."""


def _kind(path: str) -> str:
    return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else ""


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def _entries(folder: str) -> str:
    """In the disk's own order. The name of a folder ends in a slash."""
    try:
        with os.scandir(folder) as found:
            # Of a link that leads to itself, `DirEntry.is_dir` raises.
            return SEPARATOR.join(
                [
                    f"{entry.name}/" if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) else entry.name
                    for entry in found
                ]
            )
    except (PermissionError, ValueError):
        return ""
    except OSError as error:
        if error.errno not in ABSENT:
            raise StorageError(f"cannot list {folder}: {error.strerror}.") from error
        return ""


def _matches(pattern: str) -> str:
    return SEPARATOR.join(glob.glob(pattern))


def names_in(result: str) -> list[str]:
    return result.split(SEPARATOR) if result else []


LOOKUPS: dict[str, Callable[[str], str]] = {
    "entries": _entries,
    "matches": _matches,
    "real_path": os.path.realpath,
    "kind": _kind,
    "stamp": _stamp,
}


@dataclass
class Recording:
    """What a piece of work has learnt from the local disk, and what it has warned of."""

    results: dict[str, dict[str, str]]
    """By look-up, then by path. Opening a file counts as looking up its stamp."""
    warnings: dict[str, None] = field(default_factory=dict)
    """In their order. They are held back, for the caller to give whenever the work's result is used."""
    saw_remote: bool = False


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording(*lookups: str) -> Iterator[Recording]:
    """Record the block's look-ups of these kinds, each of which is then made only once, and its warnings of data."""
    recorded = Recording({lookup: {} for lookup in lookups})
    token = _recording.set(recorded)
    try:
        yield recorded
    except Exception:
        for message in recorded.warnings:
            warn(message)
        raise
    finally:
        _recording.reset(token)


def look_up(lookup: str, path: str) -> str:
    """What the dataset that is being read may not name seems absent, so that readers go on to its own files."""
    if objection(path):
        return ""
    recorded = _recording.get()
    if recorded is None or (known := recorded.results.get(lookup)) is None:
        return LOOKUPS[lookup](path)
    if path not in known:
        known[path] = LOOKUPS[lookup](path)
    return known[path]


def record_opening(path: str) -> None:
    if _recording.get() is not None:
        look_up("stamp", path)


def record_remote_request() -> None:
    if (recorded := _recording.get()) is not None:
        recorded.saw_remote = True


def warn_of_data(message: str) -> None:
    """Warn about a dataset's files, in such a way that a later set-up, which does not read them, warns again."""
    if (recorded := _recording.get()) is None:
        warn(message)
    else:
        recorded.warnings[message] = None
