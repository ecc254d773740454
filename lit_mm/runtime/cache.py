"""The cache folder, and writes that are whole or absent.

The cache holds two kinds of things. The files of a `Store` are small, and may go at any time. An *item*, such as an
index, is large, and a job may open its files long after it has found them. So a job *holds* each item that it uses.
"""

import atexit
import json
import os
import platform
import re
import shutil
import stat
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from hashlib import blake2b
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from lit_mm.errors import LitMMError, StorageError

STORED_NAME = re.compile(r"\.?[0-9a-f]{16,}\.v\d+(\.\d+\.partial)?")
"""The name of a file in a `Store`, or of its draft."""
_ITEM_FILE = re.compile(
    r"\.?(?P<key>[0-9a-f-]{8,})(\.(about|arrow|images|json|parquet|[0-9a-f]{32}\.npy))?(\.lock|(\.\d+)?\.partial)?"
)
"""The name of a file or folder of an item, or of its lock or draft."""
_UNSURE_HOLD_SECONDS = 7 * 24 * 3600
"""For so long, a job counts as running where its lock may not be visible."""
_STORE_VERSION = 1
_CHECKSUM_BYTES = 4
_added: dict[Path, int] = {}
"""Bytes that this process has added to each store since it last trimmed it."""


def cache_root() -> Path:
    """The folder that LIT_MM_CACHE names, or else the user's own cache folder."""
    return Path(os.environ.get("LIT_MM_CACHE") or user_cache_dir("lit_mm")).expanduser().absolute()


def cache_folder(name: str) -> Path:
    """A folder of the cache, made if need be. In a read-only cache it may be absent."""
    folder = cache_root() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_key(*parts: object) -> str:
    """32 hexadecimal digits for the parts, whose `repr` must show all that matters."""
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def mark_used(file: Path) -> None:
    """Set the file's time to now. Pruning and trimming take it as the last use."""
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
    folder, names = targets[0].parent, {target.name for target in targets}
    for name in os.listdir(folder) if folder.is_dir() else ():
        if (draft := re.fullmatch(r"\.(.+)\.\d+\.partial", name)) and draft[1] in names:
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
        file = self.file(key)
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
        file = self.file(key)
        with replacing(file, durable=False) as draft:
            draft.write_bytes(content + _checksum(file, content) if self._checked else content)
        # Trimming lists the folder, so it is done at a process's first write, then after each fiftieth of the limit.
        _added[self.folder] = _added.get(self.folder, self.limit) + len(content)
        if _added[self.folder] > self.limit // 50:
            _added[self.folder] = 0
            self._trim()

    def file(self, key: str) -> Path:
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


@dataclass(frozen=True)
class Label:
    """What an item is. An item is the files of one folder that share a key, such as `KEY.arrow` and `KEY.images`.

    The label lies among them as `KEY.about`. It tells them from a stranger's files, and its time is their last use.
    """

    what: str
    source: str = ""
    """The dataset of which the item was made."""
    stamps: dict[str, str] = field(default_factory=dict)
    """By path. The item is outdated once one of these files has another stamp."""
    if_changed: str = "its files have changed"
    """What `lit-mm cache` then says of it."""

    def write(self, item: Path) -> None:
        write_text(item.with_suffix(".about"), json.dumps(asdict(self)))


def items_in(folder: Path, prefix: str = "") -> dict[Path, list[Path]]:
    """Each item whose name starts with `prefix`, as its path without an ending, with its files. Links are no files."""
    found = defaultdict(list)
    for entry in os.scandir(folder):
        if (name := _ITEM_FILE.fullmatch(entry.name)) and name["key"].startswith(prefix) and not entry.is_symlink():
            found[folder / name["key"]].append(folder / entry.name)
    return {item: files for item, files in found.items() if _is_label(item.with_suffix(".about"))}


def _is_label(file: Path) -> bool:
    """Whether the file is a label of ours, of any version, and not a stranger's of that name."""
    with suppress(OSError), open(file, "rb") as content:
        return not file.is_symlink() and content.read(2) == b'{"'
    return False


def remove_unless_held(item: Path, files: Sequence[Path]) -> bool:
    """Remove an item's files, and say whether that was done. The label goes last, so that a rest is found again."""
    if item in held_items():
        return False
    for file in sorted(files, key=lambda file: (file.suffix == ".about", file.suffix != ".partial")):
        if file.is_dir():  # Under a draft's name, half a folder does not pass for a whole one.
            shutil.rmtree(file.rename(file.with_suffix(".partial")))
        else:
            file.unlink(missing_ok=True)
    return True


def hold(path: Path) -> None:
    """Keep the item that `path` is part of, if any, until this process ends. Call it before looking for the item.

    It does nothing where the cache is read-only.
    """
    root = cache_root()
    if path.is_relative_to(root):
        item = "/".join(path.relative_to(root).parts[:2]).partition(".")[0]
        mark_used(root / f"{item}.about")
        with suppress(OSError, NotImplementedError), open(_own_holds(root, os.getpid()), "ab") as holds:
            holds.write(os.fsencode(f"{item}\n"))


@cache
def _own_holds(root: Path, pid: int) -> Path:
    """The file that lists this process's items. The process keeps a lock beside it, which ends with its life."""
    holds = root / "holds" / f"{platform.node()}.{uuid.uuid4().hex}.items"
    holds.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{holds}.lock", thread_local=False)
    lock.acquire()

    def release() -> None:
        if os.getpid() == pid:  # Forked processes inherit this handler.
            lock.release()
            _remove_holds(holds)

    atexit.register(release)
    return holds


def held_items() -> set[Path]:
    """The items that running jobs hold. The lists of jobs that have ended are removed on the way."""
    root, items = cache_root(), set[Path]()
    for holds in root.glob(f"holds/*.{'[0-9a-f]' * 32}.items"):
        with suppress(FileNotFoundError):
            if _is_running(holds):
                items.update(root / item for item in os.fsdecode(holds.read_bytes()).splitlines())
            else:
                _remove_holds(holds)
    return items


def _is_running(holds: Path) -> bool:
    is_recent = time.time() - holds.stat().st_mtime < _UNSURE_HOLD_SECONDS
    try:
        with FileLock(f"{holds}.lock", timeout=0):
            # Some shared file systems keep each machine's locks to itself.
            return is_recent and holds.name.rsplit(".", 2)[0] != platform.node()
    except Timeout:
        return True
    except (OSError, NotImplementedError):  # The lock is another user's, or this disk has none.
        return is_recent


def _remove_holds(holds: Path) -> None:
    for file in (holds, f"{holds}.lock"):
        with suppress(OSError):
            os.unlink(file)
