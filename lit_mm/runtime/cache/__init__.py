"""The cache folder, and writes that are whole or absent."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from lit_mm.errors import LitMMError, StorageError

_OURS = re.compile(r"\.?([0-9a-f]{16,}(\.arrow|\.json)?|[0-9a-f]+\.v\d+)(\.\d+(\.partial)?)?")
"""The names of the copies in bounded folders, and of their drafts."""
_added: dict[Path, int] = {}
"""Bytes that this process has added to each bounded folder since it last trimmed it."""


def cache_root() -> Path:
    return Path(os.environ.get("LIT_MM_CACHE") or user_cache_dir("lit_mm")).expanduser().absolute()


def cache_folder(name: str) -> Path:
    """It may be read-only, and then absent: only those who must write find that out."""
    folder = cache_root() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def mark_used(file: Path) -> None:
    """Pruning and trimming go by a file's time."""
    with suppress(OSError):
        os.utime(file)


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


@contextmanager
def lock_for(target: Path) -> Iterator[None]:
    """The sole right to write `target`, which the system releases when its holder dies."""
    lock = FileLock(f"{target}.lock")
    fix = "Set LIT_MM_CACHE to a writable folder."
    if not is_writable(target.parent):
        raise StorageError(f"cannot write to {target.parent}, and it lacks what this run needs. {fix}")
    try:
        lock.acquire()
    except OSError as error:
        raise StorageError(f"cannot lock {target}: {error.strerror}. {fix}") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`, which takes its place only if the block ends well."""
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if isinstance(error, LitMMError):
            raise
        raise StorageError(f"cannot write {target}: {error}. Any earlier copy is untouched.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(*targets: Path) -> None:
    """Delete what killed writers of these files of one folder left. A writer that still lives would then fail."""
    folder, starts = targets[0].parent, tuple(f".{target.name}." for target in targets)
    for name in os.listdir(folder) if folder.is_dir() else ():
        if name.startswith(starts) and name.endswith(".partial"):
            (folder / name).unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def trim_cache(folder: Path, added: int, limit: int) -> None:
    """Delete the least recently used copies: at a process's first write, then after each fiftieth of the limit."""
    _added[folder] = _added.get(folder, limit) + added
    if _added[folder] <= limit // 50:
        return
    _added[folder] = 0
    copies = []
    for copy in folder.iterdir():
        with suppress(FileNotFoundError):
            if _OURS.fullmatch(copy.name) and stat.S_ISREG((status := copy.lstat()).st_mode):
                copies.append((status.st_mtime_ns, status.st_size, copy))
    total = sum(size for _, size, _ in copies)
    for _, size, copy in sorted(copies):
        if total <= 0.8 * limit:
            break
        copy.unlink(missing_ok=True)
        total -= size
