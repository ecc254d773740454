"""The note beside each index: what it is of. By these a new index finds the ones that it supersedes.

A note has two lines of JSON: a `Note`, and the stamps of the annotation files, which can be many.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path

from lit_mm.runtime.cache import write_text
from lit_mm.runtime.cache.removal import mapped_files, remove_unless_in_use
from lit_mm.sources.source import Reader, Source

VERSION = 1
FILE_NAME = r"\.?([0-9a-f]{32})\.(?:arrow|arrow\.lock|images|about|[0-9a-f]{32}\.npy)(?:\.\d+\.partial)?"
"""Of all that belongs to an index. The group is its key."""
_READERS = Path(__file__).parent.parent


@dataclass(frozen=True)
class Note:
    source: str
    split: str | None
    settings: str
    """A hash of all that the user chose, the source included."""
    files: str
    """A hash of the stamps."""
    installed: str
    """Where the lit_mm is that built the index."""
    code: str
    """A hash of that one's readers."""
    version: int = VERSION

    def supersedes(self, other: "Note") -> bool:
        """Two installations that share a cache each keep an index of the present files."""
        return self.settings == other.settings and (self.files != other.files or self.installed == other.installed)


def _hash(value: object) -> str:
    return blake2b(ascii(value).encode(), digest_size=16).hexdigest()


@cache
def readers_hash() -> str:
    return blake2b(b"".join(file.read_bytes() for file in sorted(_READERS.rglob("*.py"))), digest_size=16).hexdigest()


def read_note(index: Path) -> Note | None:
    """None if it is absent, damaged or of another version."""
    with suppress(OSError, ValueError, TypeError), open(index.with_suffix(".about"), encoding="utf-8") as file:
        note = Note(**json.loads(file.readline()))
        return note if note.version == VERSION else None
    return None


def read_stamps(index: Path) -> dict[str, str]:
    return json.loads(index.with_suffix(".about").read_text(encoding="utf-8").partition("\n")[2])


def write_note(index: Path, reader: Reader, source: Source, stamps: Mapping[str, str]) -> Note:
    kind = type(reader)
    chosen = [source.path, source.images, source.split, sorted(source.columns.items()), source.ignored.patterns]
    chosen += [repr([source.box_format, kind.__module__, kind.__qualname__, vars(reader)])]
    chosen += ["pairs"] * source.wants_pairs
    note = Note(source.path, source.split, _hash(chosen), _hash(dict(stamps)), str(_READERS), readers_hash())
    with suppress(OSError):  # The index serves all the same.
        write_text(index.with_suffix(".about"), f"{json.dumps(asdict(note))}\n{json.dumps(dict(stamps))}\n")
    return note


def remove_superseded(index: Path, note: Note) -> None:
    """Remove the earlier indexes of this one's source and settings that no job is using."""
    with suppress(OSError):
        others = (file for file in index.parent.glob("*.about") if file.stem != index.stem)
        earlier = [file.stem for file in others if (other := read_note(file)) and note.supersedes(other)]
        mapped = mapped_files(index.parent.parent) if earlier else set()
        for key in earlier:
            files = [file for file in index.parent.glob(f"*{key}.*") if _key_of(file) == key and not file.is_dir()]
            if files:  # The note goes last, so that what an interruption leaves is found again.
                remove_unless_in_use(sorted(files, key=lambda file: file.suffix == ".about"), mapped)


def _key_of(file: Path) -> str | None:
    match = re.fullmatch(FILE_NAME, file.name)
    return match[1] if match else None
