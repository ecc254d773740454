"""The cache folder, and writes that are whole or absent."""

import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from lit_mm.errors import LitMMError, StorageError

STORED_NAME = re.compile(r"\.?[0-9a-f]+\.v\d+(\.\d+\.partial)?")
"""The name of a file in a `Store`, or of its draft."""
_STORE_VERSION = 1
_CHECKSUM_BYTES = 4
_added: dict[Path, int] = {}
"""Bytes that this process has added to each store since it last trimmed it."""


def cache_root() -> Path:
    return Path(os.environ.get("LIT_MM_CACHE") or user_cache_dir("lit_mm")).expanduser().absolute()


def cache_folder(name: str) -> Path:
    """It may be read-only, and then absent: only those who must write find that out."""
    folder = cache_root() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_key(*parts: object) -> str:
    """32 hexadecimal digits for the parts, whose `repr` must show all that matters."""
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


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
def replacing(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path beside `target`, which takes its place only if the block ends well.

    A `durable` file is on the disk before it does, and so is whole after a power cut too.
    """
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        if durable:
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


class Store:
    """Bytes by hexadecimal key in a folder of the cache, a file for each, shared by all processes.

    The least recently used files go when all reach four fifths of `limit` bytes. Any file may go at any time, so its
    reader must be able to make it again. A file ends in a checksum, unless the store is not `checked`.
    """

    def __init__(self, name: str, limit: int = 256 << 20, checked: bool = True) -> None:
        self.folder, self.limit, self._checked = cache_root() / name, limit, checked

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        """What is stored under the key. If nothing is, `make` gives it, and it is kept."""
        if (content := self.read(key)) is None:
            content = make()
            self.keep(key, content)
        return content

    def read(self, key: str) -> bytes | None:
        """What is stored under the key, or None if its file is absent or damaged."""
        file = self._file(key)
        try:
            stored = file.read_bytes()
        except OSError:
            return None
        mark_used(file)
        if not self._checked:
            return stored
        content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        return content if checksum == _checksum(file, content) else None

    def keep(self, key: str, content: bytes) -> None:
        """Write the content if that is possible. A cache that is full or read-only must not stop a run."""
        with suppress(OSError):
            self.write(key, content)

    def write(self, key: str, content: bytes) -> None:
        file = self._file(key)
        with replacing(file, durable=False) as draft:
            draft.write_bytes(content + _checksum(file, content) if self._checked else content)
        # Trimming lists the folder, so it is done at a process's first write, then after each fiftieth of the limit.
        _added[self.folder] = _added.get(self.folder, self.limit) + len(content)
        if _added[self.folder] > self.limit // 50:
            _added[self.folder] = 0
            self._trim()

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.v{_STORE_VERSION}"

    def _trim(self) -> None:
        files = []
        for file in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if STORED_NAME.fullmatch(file.name) and stat.S_ISREG((status := file.lstat()).st_mode):
                    files.append((status.st_mtime_ns, status.st_size, file))
        total = sum(size for _, size, _ in files)
        for _, size, file in sorted(files):
            if total <= 0.8 * self.limit:
                break
            file.unlink(missing_ok=True)
            total -= size


def _checksum(file: Path, content: bytes) -> bytes:
    """A CRC-32 of the name and the content, so that a whole file in the wrong place does not pass."""
    return zlib.crc32(content, zlib.crc32(file.name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
