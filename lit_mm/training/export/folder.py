"""A folder that appears whole or not at all, and replaces nothing."""

import filecmp
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from lit_mm.errors import ConfigError, LitMMError, StorageError


@contextmanager
def new_folder(folder: Path, is_own: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield a draft, which becomes `folder` if the block ends well.

    `folder` must be new or empty. One that `is_own` may also have the very same files, as when a command is repeated.
    """
    target, taken = Path(os.path.realpath(folder)), ConfigError(f"{folder} is not empty. Give a new folder.")
    if target.is_file() or (any(target.glob("*")) and not is_own(target)):
        raise taken
    if os.path.ismount(target) or target == Path.cwd():
        raise ConfigError(f"{folder} is in use, and cannot be replaced in one step. Give a new folder inside it.")
    try:
        with _draft_beside(target) as draft:
            yield draft
            if not any(target.glob("*")):
                _finish(draft)
                os.replace(draft, target)
            elif not _has_same_files(target, draft):
                raise taken
    except Exception as error:
        # Of a write that fails, tokenizers raises a bare Exception.
        if isinstance(error, LitMMError) or not (
            isinstance(error, OSError | SafetensorError) or type(error) is Exception
        ):
            raise
        raise StorageError(f"cannot write {folder}: {error}. Nothing was left. Make room, or give another.") from error


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """Its writer holds a lock, by which the next one tells the drafts that killed writers left, and deletes them."""
    start = f".{target.name}."
    target.parent.mkdir(parents=True, exist_ok=True)
    for left in target.parent.glob(f"{glob.escape(start)}*.partial"):
        with suppress(OSError):  # Also the Timeout of a lock that is held.
            if set(os.listdir(left)) <= {"lock", "files"}:
                with FileLock(left / "lock", timeout=0):
                    shutil.rmtree(left)
    with tempfile.TemporaryDirectory(".partial", start, target.parent) as place, FileLock(Path(place, "lock")):
        Path(place, "files").mkdir()
        yield Path(place, "files")


def _files_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def _finish(draft: Path) -> None:
    """Put the files on the disk, with the mode that the user's umask gives. safetensors lets only their owner read."""
    for path in _files_in(draft):
        path.chmod(draft.stat().st_mode & 0o666)
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def _has_same_files(folder: Path, draft: Path) -> bool:
    names = [str(file.relative_to(draft)) for file in _files_in(draft)]
    return filecmp.cmpfiles(folder, draft, names, shallow=False)[0] == names
