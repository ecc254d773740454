"""Rows of the index that were made straight from records, as making each one's `Sample` takes most of a build."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef, Sample
from lit_mm.sources import storage
from lit_mm.sources.index.serialise import content_tag, pack_chat
from lit_mm.sources.source import Source


def storable(key: str) -> str:
    """Arrow cannot hold half of a surrogate pair, which JSON can."""
    return key.encode("utf-8", "backslashreplace").decode()


def name_hashes(name: str) -> tuple[int, int]:
    """The `file_hash` and `name_hash` of an image's name."""
    return stable_hash(storage.stem(name)), stable_hash(name)


@dataclass
class PackedChats:
    """Consecutive chats of text with at most one image each. Any process can `add`; the builder's must `settle`."""

    rows: list[tuple[str, int, str, int, int, int]] = field(default_factory=list)
    """The index's `key`, `key_hash`, `content`, `file_hash`, `name_hash` and `answer_size`."""
    image_names: list[str] = field(default_factory=list)
    """Empty for a chat without an image."""
    images: list[ImageRef | None] = field(default_factory=list)
    other_fields: dict[str, object] = field(default_factory=dict)
    """Its keys are the fields that are not read, with a value or without."""
    unused: Counter[str] = field(default_factory=Counter)

    def add(self, key: str, image: str, turns: Sequence[tuple[str, str]], others: Mapping[str, object]) -> None:
        """`turns` are roles with their texts, and `others` the plain values that are not read."""
        if others:
            self.other_fields.update(others)
            others = {name: value for name, value in others.items() if value is not None}
            self.unused.update([name for name, value in others.items() if value != ""])
        content = pack_chat(image, turns, others)
        key = storable(key or image + content_tag(content))
        answers = [text for role, text in turns if role == "assistant"]
        file_hash, name_hash = name_hashes(image) if image else (0, 0)
        self.rows.append((key, stable_hash(key), content, file_hash, name_hash, len(answers[-1]) if answers else 0))
        self.image_names.append(image)

    def settle(self, source: Source, file: str) -> None:
        """Do what depends on the records before these: find the images, and count the unused fields."""
        roots = source.roots(file) if any(self.image_names) else ()
        self.images = [source.finder.find(name, roots) if name else None for name in self.image_names]
        for name in self.other_fields:
            source.ignored.hides_field(name)  # A pattern that matches no field is reported.
        for name, count in self.unused.items():
            source.unused.name(name, count)


@runtime_checkable
class PacksChats(Protocol):
    """A reader that can spare the index some of its `Sample`s."""

    def read_packed(self, source: Source, files: Sequence[str]) -> Iterator[Sample | PackedChats]: ...
