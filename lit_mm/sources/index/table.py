"""A source's samples in a memory-mapped Arrow file, which all workers and ranks of a machine share."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import Answer, ImageRef, Message, Object, Sample, ToolCall, Video, Word
from lit_mm.sources import storage
from lit_mm.sources.images import named_pages

ROWS_PER_BATCH = 4096
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "key_hash": pa.uint64(),
        "content": pa.large_string(),
        "locations": pa.large_string(),
        # Of the first image: its file name, and where it is. 0 without one.
        "file_hash": pa.uint64(),
        "path_hash": pa.uint64(),
        # Of the name of the first image's original, or without an image of the prompt. `holdout` goes by it.
        "group_hash": pa.uint64(),
        "answer_size": pa.int32(),
        # Per object: a hash of its box, its number among the summary's categories, its short side, if it is ignored.
        "object_hash": pa.list_(pa.uint64()),
        "object_category": pa.list_(pa.int32()),
        "object_side": pa.list_(pa.float32()),
        "object_ignored": pa.list_(pa.bool_()),
    }
)
NESTED = {"turns": Message, "rejected": Message, "calls": ToolCall, "answers": Answer, "objects": Object, "words": Word}
"""The fields of a sample, or of one of its turns, that hold records."""


def place_hash(image: ImageRef) -> int:
    return stable_hash(image.path, str(image.span), *named_pages(image))


def box_hash(box: Sequence[float] | None) -> int:
    return stable_hash(*(f"{value:.2f}" for value in box or ()))


@dataclass(frozen=True)
class Summary:
    size: int
    fingerprint: str
    """Of the keys and the content, whatever folder the dataset is in."""
    provides: list[str]
    """The fields of `Sample` that at least one sample fills."""
    categories: list[str]
    problems: list[str]
    notes: dict[str, int]
    found_images: int
    missing_images: int
    first_missing: str
    image_roots: list[str] = field(default_factory=list)
    watched: dict[str, str] = field(default_factory=dict)
    """Stamps of the further files that were read, and of the folders in which images were found or may yet appear."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """For some of the `notes`: the file and the record of each thing that they count."""
    unused_fields: dict[str, int] = field(default_factory=dict)
    """How often each field had a value that no reader used."""
    unused_files: dict[str, int] = field(default_factory=dict)
    """Likewise, by name or by a pattern for many."""
    idle_ignores: list[str] = field(default_factory=list)
    """The patterns of `ignore` that matched nothing."""
    doubts: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each sign that labels are misread: in how many samples, and the first of them with the cause."""
    archives: dict[str, str] = field(default_factory=dict)
    """Stamps of the files inside which images lie: tar shards, zip files and the index's own store."""
    supercategories: dict[str, str] = field(default_factory=dict)
    """By category, where the dataset groups them."""
    warnings: list[str] = field(default_factory=list)
    """What reading the files warned of."""
    splits: list[str] = field(default_factory=list)
    """Those that were read as one."""


class Index:
    """A source's samples by row. It pickles as its path, and each process maps the file for itself."""

    def __init__(self, path: Path, levels: tuple[float, float] | None = None) -> None:
        self.path, self.levels = path, levels
        """The `levels` are given to each image."""

    def __reduce__(self) -> tuple[type["Index"], tuple[object, ...], dict[str, str]]:
        return Index, (self.path, self.levels), self._archives

    def __setstate__(self, archives: dict[str, str]) -> None:
        self._archives = archives
        storage.hold_to(archives, self)

    @cached_property
    def _archives(self) -> dict[str, str]:
        return self.summary.archives

    @cached_property
    def _reader(self) -> pa.ipc.RecordBatchFileReader:
        # The mapping outlasts the file's descriptor. A process may have only 1,024 of those.
        with pa.memory_map(str(self.path)) as file:
            return pa.ipc.open_file(file.read_buffer())

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        return [self._reader.get_batch(number) for number in range(self._reader.num_record_batches - 1)]

    @cached_property
    def summary(self) -> Summary:
        """It is known only at the end of a build, so it rides on a last, empty batch."""
        _, metadata = self._reader.get_batch_with_custom_metadata(self._reader.num_record_batches - 1)
        return Summary(**json.loads(metadata[b"summary"]))

    @property
    def version(self) -> str:
        """Text that changes when the index is built again, as when an image was renamed."""
        return f"{self.path} {storage.stamp(str(self.path))}"

    def is_whole(self) -> bool:
        try:
            return sum(batch.num_rows for batch in self._batches) == self.summary.size
        except (OSError, pa.ArrowException, ValueError, KeyError, TypeError):
            return False

    def is_current(self) -> bool:
        """Whether the file is whole, and the images are still where they were looked for."""
        return (
            self.is_whole()
            and all(storage.stamp(archive) == stamp for archive, stamp in self.summary.archives.items())
            and all(storage.exists(root) for root in self.summary.image_roots)
            and all(storage.stamp(folder) == stamp for folder, stamp in self.summary.watched.items())
        )

    def __len__(self) -> int:
        return self.summary.size

    def key(self, row: int) -> str:
        return self._batches[row // ROWS_PER_BATCH].column(0)[row % ROWS_PER_BATCH].as_py()

    def __getitem__(self, row: int) -> Sample:
        storage.hold_to(self._archives, self)
        batch, at = self._batches[row // ROWS_PER_BATCH], row % ROWS_PER_BATCH
        sample = unpack(*(batch.column(number)[at].as_py() for number in (0, 2, 3)))
        if self.levels:
            return replace(sample, images=tuple(replace(image, levels=self.levels) for image in sample.images))
        return sample

    def __iter__(self) -> Iterator[Sample]:
        return (self[row] for row in range(len(self)))

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([batch.column(name) for batch in self._batches], SCHEMA.field(name).type)

    def numbers(self, name: str) -> NDArray[Any]:
        return np.asarray(self.column(name).to_numpy())


def _frozen(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(map(_frozen, value)) if value and isinstance(value[0], list) else tuple(value)


def _records(kind: type, items: Sequence[dict[str, Any]]) -> tuple[Any, ...]:
    return tuple(kind(**{name: _field(name, value) for name, value in item.items()}) for item in items)


def _field(name: str, value: Any) -> Any:
    return _records(NESTED[name], value) if name in NESTED else _frozen(value)


def unpack(key: str, content: str, locations: str | None = None) -> Sample:
    """The sample that `serialise.pack` wrote. Without `locations`, its files have no paths."""
    files, _, further_fields = (locations or "").partition("\n")
    values, places = json.loads(content), iter(json.loads(files)) if files else repeat(("", None))
    for name, value in values.items():
        if name in ("images", "parallels"):
            located = zip(value, places, strict=False)
            values[name] = tuple(ImageRef(path, span=_frozen(span), **item) for item, (path, span, *_) in located)
        elif name == "videos":
            located = zip(value, places, strict=False)
            values[name] = tuple(
                Video(**{**item, "file": ImageRef(path, **item["file"])}) for item, (path, *_) in located
            )
        else:
            values[name] = _field(name, value)
    if further_fields:
        values["fields"] = values.get("fields", {}) | json.loads(further_fields)
    return Sample(key=key, **values)
