"""The questions that are put to a local disk. Each answer is text, and empty where there is no such thing."""

import errno
import glob
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat

from lit_mm.errors import StorageError

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
SEPARATOR = "\0"
"""Between the names of one answer. No name can hold it."""


def _kind(path: str) -> str:
    return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else ""


def _stamp(path: str, folder: int | None = None) -> str:
    try:
        status = os.stat(path, dir_fd=folder)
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


def names_in(answer: str) -> list[str]:
    return answer.split(SEPARATOR) if answer else []


QUESTIONS: dict[str, Callable[[str], str]] = {
    "entries": _entries,
    "matches": _matches,
    "real_path": os.path.realpath,
    "kind": _kind,
    "stamp": _stamp,
}


def answers_within(folder: str, question: str, names: Iterable[str]) -> list[str]:
    """One question about many names. `folder` ends in a slash. A stamp is quicker to get through an open folder."""
    if question == "stamp" and os.stat in os.supports_dir_fd:
        with suppress(OSError):
            opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                return list(map(_stamp, names, repeat(opened)))
            finally:
                os.close(opened)
    return [QUESTIONS[question](folder + name) for name in names]
