"""Named tensors on disk, a file per key, shared by all processes. A file that cannot be read counts as absent."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock
from safetensors.torch import load, save
from torch import Tensor

from lit_mm.errors import warn
from lit_mm.runtime.cache import cache_folder, replacing, trim_cache

Features = dict[str, Tensor]

VERSION = 1
"""It is in each file's name, so releases share the folder and its limit, and never read each other's files."""
_CHECKSUM_BYTES = 4
_PATIENCE = 60
"""Seconds to wait for another process that is making the same features."""
_KEPT_FREE = 10**10
"""Bytes of the disk that are left for checkpoints; a twentieth of a smaller disk."""


class FeatureStore:
    def __init__(self, limit: int) -> None:
        """`limit` is in bytes."""
        self.folder, self._locks, self._limit = cache_folder("features"), cache_folder("feature_locks"), limit
        self.read = self.made = 0
        """How often `get` has found features, and how often it has had to make them."""
        self._written = 0
        self._warned: set[str] = set()

    def get(self, key: str, make: Callable[[], Features]) -> Features:
        """What is stored under the hexadecimal `key`, on the CPU. If nothing is, `make` gives it."""
        name = f"{key}.v{VERSION}"
        if (features := self._load(name)) is not None:
            return features
        with self._turn_at(key):
            if (features := self._load(name)) is None:
                features = {part: tensor.detach().cpu().contiguous() for part, tensor in make().items()}
                self.made += 1
                self._save(name, save(features))
        return features

    @contextmanager
    def _turn_at(self, key: str) -> Iterator[None]:
        """Jobs that meet a tile at the same time take turns. Without the lock they would only repeat the work."""
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # Also a time-out, and a disk that has no locks.
                held.enter_context(FileLock(self._locks / key[:2], timeout=_PATIENCE))
            yield

    def _load(self, name: str) -> Features | None:
        try:
            stored = (self.folder / name).read_bytes()
        except OSError:
            return None
        content = stored[:-_CHECKSUM_BYTES]
        if stored[-_CHECKSUM_BYTES:] != _checksum(name, content):
            return None
        with suppress(OSError):
            os.utime(self.folder / name)  # The least recently used go first.
        self.read += 1
        return load(content)

    def _save(self, name: str, content: bytes) -> None:
        size = len(content) + _CHECKSUM_BYTES
        self._written += size
        if self._written > 0.8 * self._limit:
            self._warn_once(
                f"this run's vision features outgrow model.feature_cache_gb={self._limit / 1e9:g}, "
                "so some will be made again. Raise it."
            )
        try:
            disk = shutil.disk_usage(self.folder)
            if disk.free - size < min(_KEPT_FREE, disk.total // 20):
                self._warn_unkept("its disk is nearly full")
            elif size <= 0.8 * self._limit:
                with replacing(self.folder / name) as draft:
                    draft.write_bytes(content + _checksum(name, content))
                trim_cache(self.folder, size, self._limit)
        except OSError as error:
            self._warn_unkept(getattr(error.__cause__ or error, "strerror", None) or str(error))

    def _warn_unkept(self, cause: str) -> None:
        self._warn_once(f"new vision features are not kept in {self.folder}: {cause}. Set LIT_MM_CACHE elsewhere.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def _checksum(name: str, content: bytes) -> bytes:
    """It covers the name, so that a whole file in the wrong place does not pass."""
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
