"""The rule for a file that a command writes at a user's request.

It replaces only what the same command wrote, and it appears whole or not at all.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lit_mm.errors import ConfigError
from lit_mm.runtime.cache import is_writable, remove_drafts, replacing

_START_BYTES = 1 << 16


def inert(text: str) -> str:
    """For a CSV file: with a quote before what a spreadsheet would run as a formula. A plain number is none."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not re.fullmatch(r"-\d[\d.,]*", text) else text


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    """Knows a command's files by a regular expression that their start matches. Its `.` matches a newline too."""

    def matches(path: Path) -> bool:
        with open(path, "rb") as file:
            return re.match(pattern, file.read(_START_BYTES), re.DOTALL) is not None

    return matches


@dataclass(frozen=True)
class Output:
    """A file that a command will write. Make it before any slow work: that is when a wrong path is refused.

    ```python
    page = Output(path, "lit-mm preview", starts_like(rb"<!doctype html>.*lit_mm preview"), "Give another with out=.")
    page.write_text(render())
    ```
    """

    path: Path
    command: str
    is_own: Callable[[Path], bool]
    """Whether the command wrote this file, in any release. An empty file is replaced without asking."""
    fix: str
    """The sentence that ends a refusal."""

    def __post_init__(self) -> None:
        self._check()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a draft, which takes the file's place if the block ends well. Of a link, its target is written."""
        target = Path(os.path.realpath(self.path))
        with replacing(target) as draft:
            remove_drafts(target)
            yield draft
            self._check()  # Another file may have come while the command worked.

    def write_text(self, text: str) -> None:
        with self.writing() as draft:
            draft.write_text(text, encoding="utf-8")

    def _check(self) -> None:
        target = Path(os.path.realpath(self.path))
        try:
            if self.path.exists() and not self.path.is_file():
                raise ConfigError(f"cannot write {self.path}: it is a folder or a device. {self.fix}")
            folder = next(parent for parent in target.parents if parent.exists())
            if not folder.is_dir() or not is_writable(folder):
                raise ConfigError(f"cannot write {self.path}: {folder} is no writable folder. {self.fix}")
            if target.exists() and target.stat().st_size and not self.is_own(target):
                raise ConfigError(f"{self.path} exists, and `{self.command}` did not write it. {self.fix}")
        except OSError as error:
            raise ConfigError(f"cannot write {self.path}: {error.strerror}. {self.fix}") from None
