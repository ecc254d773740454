"""Named tensors on disk, a file per key, shared by all processes. A file that cannot be read counts as absent."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress

from filelock import FileLock
from safetensors.torch import load, save
from torch import Tensor

from lit_mm.errors import warn
from lit_mm.runtime.cache import Store, cache_folder

Features = dict[str, Tensor]

_PATIENCE = 60
"""Seconds to wait for another process that is making the same features."""
_KEPT_FREE = 10**10
"""Bytes of the disk that are left for checkpoints; a twentieth of a smaller disk."""


class FeatureStore:
    def __init__(self, limit: int) -> None:
        """`limit` is in bytes."""
        self.folder, self._locks = cache_folder("features"), cache_folder("locks")
        self._files = Store("features", limit)
        self.read = self.made = 0
        """How often `get` has found features, and how often it has had to make them."""
        self._written = 0
        self._warned: set[str] = set()

    def get(self, key: str, make: Callable[[], Features]) -> Features:
        """What is stored under the hexadecimal `key`, on the CPU. If nothing is, `make` gives it."""
        if (features := self._load(key)) is not None:
            return features
        with ExitStack() as turn:
            # Jobs that meet a tile at the same time take turns. Without the lock they would only repeat the work.
            with suppress(OSError, NotImplementedError):  # Also a time-out, and a disk that has no locks.
                turn.enter_context(FileLock(self._locks / f"{key[:2]}.lock", timeout=_PATIENCE))
            if (features := self._load(key)) is None:
                features = {part: tensor.detach().cpu().contiguous() for part, tensor in make().items()}
                self.made += 1
                self._save(key, save(features))
        return features

    def _load(self, key: str) -> Features | None:
        if (content := self._files.read(key)) is None:
            return None
        self.read += 1
        return load(content)

    def _save(self, key: str, content: bytes) -> None:
        size, limit = len(content), self._files.limit
        self._written += size
        if self._written > 0.8 * limit:
            self._warn_once(
                f"this run's vision features outgrow model.feature_cache_gb={limit / 1e9:g}, "
                "so some will be made again. Raise it."
            )
        try:
            disk = shutil.disk_usage(self.folder)
            if disk.free - size < min(_KEPT_FREE, disk.total // 20):
                self._warn_unkept("its disk is nearly full")
            elif size <= 0.8 * limit:
                self._files.write(key, content)
        except OSError as error:
            self._warn_unkept(getattr(error.__cause__ or error, "strerror", None) or str(error))

    def _warn_unkept(self, cause: str) -> None:
        self._warn_once(f"new vision features are not kept in {self.folder}: {cause}. Set LIT_MM_CACHE elsewhere.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
