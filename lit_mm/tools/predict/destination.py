"""Where a prediction goes. Until it is whole, all of it lies in a hidden folder beside that place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lit_mm.errors import ConfigError, StorageError
from lit_mm.runtime.cache import is_writable

_HANDED_OVER = "handed_over"


@dataclass(frozen=True)
class Destination:
    """Answers are costly, and users correct them in place. So no file is ever replaced, not even an earlier one."""

    path: Path
    is_folder: bool

    @property
    def run_folder(self) -> Path:
        return self.path.parent / f".{self.path.name}.partial"

    @property
    def _draft(self) -> Path:
        return self.run_folder / "draft"

    @property
    def is_written(self) -> bool:
        """By this command, which was killed before it had cleared up."""
        return os.path.exists(self.run_folder / _HANDED_OVER) and not self._draft.exists() and self.path.exists()

    def check(self) -> None:
        try:
            self._check()
        except OSError as error:
            raise ConfigError(f"cannot write {self.path}: {error.strerror}. Give another --out.") from None

    def _check(self) -> None:
        path = self.path
        if self.run_folder.exists():
            with suppress(OSError):
                self.run_folder.rmdir()
        if path.exists():
            is_empty = not any(path.iterdir()) if path.is_dir() else path.is_file() and not path.stat().st_size
            if not is_empty or path.is_dir() != self.is_folder:
                raise ConfigError(f"{path} exists, and is never replaced. Delete it, or give another --out.")
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir() or not is_writable(folder):
            raise ConfigError(f"cannot write {path}: {folder} is no writable folder. Give another --out.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a draft, which takes its place if the block ends well."""
        try:
            (self.run_folder / _HANDED_OVER).unlink(missing_ok=True)
            shutil.rmtree(self._draft) if self._draft.is_dir() else self._draft.unlink(missing_ok=True)
            yield self._draft
            self.check()  # Another file may have come since the start.
            (self.run_folder / _HANDED_OVER).touch()
            os.replace(self._draft, self.path)
        except OSError as error:
            raise StorageError(f"cannot write {self.path}: {error}. The answers are kept for the next start.") from None

    def clear_up(self) -> None:
        with suppress(OSError):  # Under torchrun, another rank may be quicker.
            for item in sorted(self.run_folder.iterdir(), key=lambda item: item.name == _HANDED_OVER):
                shutil.rmtree(item) if item.is_dir() else item.unlink()
            self.run_folder.rmdir()
