"""Build a source's index once, under a lock, and find it again for as long as the files stay the same."""

import filecmp
import inspect
import json
import math
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from hashlib import blake2b
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from lit_mm.errors import DataError
from lit_mm.runtime.cache import cache_folder, lock_for, remove_drafts, replacing
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef, Sample, chat_features
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.doubts import doubts_about
from lit_mm.sources.diagnostics.stray_boxes import OUTSIDE, stray_objects
from lit_mm.sources.diagnostics.unused_files import unused_files
from lit_mm.sources.index.notes import remove_superseded, write_note
from lit_mm.sources.index.packed import PackedChats, PacksChats, name_hashes, storable
from lit_mm.sources.index.serialise import content_tag, first_file, has_tag, location, name_of, pack
from lit_mm.sources.index.table import ROWS_PER_BATCH, SCHEMA, VERSION, Index, Summary, box_hash, place_hash, unpack
from lit_mm.sources.parsing.tables import WORKBOOK_ADVICE, is_workbook
from lit_mm.sources.source import Reader, Source

_PARTS = (
    "images",
    "videos",
    "captions",
    "turns",
    "question",
    "answers",
    "objects",
    "points",
    "words",
    "document",
    "parallels",
    "tools",
    "options",
    "rejected",
    "episode",
)


def open_index(reader: Reader, source: Source, files: Sequence[str] | None = None) -> Index:
    files = reader.files(source) if files is None else files
    if not files:
        workbook = f" {WORKBOOK_ADVICE}" if any(map(is_workbook, source.files)) else ""
        raise DataError(f"{source.path} holds no annotation files of this format. Check `path` and `format`.{workbook}")
    stamps = {file: storage.stamp(file) for file in files}
    path = cache_folder("index") / f"{_identity(reader, source, stamps)}.arrow"
    if (index := Index(path)).is_current():
        return index
    with lock_for(path):
        if not Index(path).is_current():
            blob = path.with_suffix(".images")
            remove_drafts(path, blob, path.with_suffix(".about"))
            with replacing(path) as draft:  # The index comes last, so a kill before that leads here again.
                _build(reader, source, files, stamps, draft, blob)
                note = write_note(path, reader, source, stamps)
            remove_superseded(path, note)
    return Index(path)


def _identity(reader: Reader, source: Source, stamps: Mapping[str, str]) -> str:
    """Covers the readers' code too, so that a mended reader, ours or the user's, is not hidden by an old index."""
    kind = type(reader)
    code = [str(file) for file in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    code.append(getattr(inspect.getmodule(kind), "__file__", None) or "")
    options: list[object] = [source.path, source.images, source.split, sorted(source.columns.items()), vars(reader)]
    options += [source.ignored.patterns, source.box_format, source.wants_pairs, source.files]
    digest = blake2b(repr([VERSION, kind.__module__, kind.__qualname__, options]).encode(), digest_size=16)
    for file in code:
        digest.update(Path(file).read_bytes() if Path(file).is_file() else b"")
    for stamped in stamps.items():
        digest.update(ascii(stamped).encode())
    return digest.hexdigest()


class _ImageStore:
    """Images that exist only inside records, end to end in one file beside the index."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self.file = path, file
        self._known: dict[str, ImageRef] = {}

    def __call__(self, data: bytes, name: str) -> ImageRef:
        digest = blake2b(data, digest_size=8).hexdigest()
        if digest not in self._known:
            self._known[digest] = ImageRef(str(self.path), name or digest, span=(self.file.tell(), len(data)))
            self.file.write(data)
        return self._known[digest]

    def readable(self, image: ImageRef) -> ImageRef:
        self.file.flush()
        storage.let_grow(str(self.file.name))
        return replace(image, path=str(self.file.name)) if image.path == str(self.path) else image


def _build(
    reader: Reader, source: Source, files: Sequence[str], stamps: Mapping[str, str], draft: Path, blob: Path
) -> None:
    """Two passes, as a key is final only once it is known whether another sample has the same one."""
    with tempfile.TemporaryFile(dir=draft.parent) as spool:
        rows = _Rows(source, stamps)
        with replacing(blob) as blob_draft, open(blob_draft, "wb") as images:
            store = _ImageStore(blob, images)
            source.store, source.readable = store, store.readable
            read = reader.read_packed if isinstance(reader, PacksChats) else reader.read
            with pa.ipc.new_stream(spool, SCHEMA) as writer:
                for batch in _with_progress(rows.batches(read(source, files)), source.path):
                    writer.write_batch(batch)
            stored = [str(blob)] if images.tell() else []
            images.flush()
            if blob.exists() and filecmp.cmp(blob, blob_draft, shallow=False):
                shutil.copystat(blob, blob_draft)  # With its stamp unchanged, a run that reads it can go on.
        if not stored:
            blob.unlink()
        spool.seek(0)
        keys = _UniqueKeys(rows.key_hashes, source.wants_pairs)
        fingerprint = blake2b(digest_size=16)
        with pa.ipc.new_file(str(draft), SCHEMA) as writer:
            for batch in map(keys.mend, pa.ipc.open_stream(spool)):
                fingerprint.update(batch["key_hash"].to_numpy().tobytes())
                fingerprint.update(_end_to_end(batch["content"]))
                writer.write_batch(batch)
            unused = unused_files(source, reader, {*files, *source.also_read, *rows.media})
            summary = json.dumps(asdict(rows.summary(fingerprint.hexdigest(), stored, unused)))
            writer.write_batch(pa.RecordBatch.from_pylist([], SCHEMA), custom_metadata={"summary": summary})


def _end_to_end(texts: pa.LargeStringArray) -> pa.Buffer:
    """The bytes of all the texts, which is how Arrow holds them."""
    _, offsets, data = texts.buffers()
    starts = np.frombuffer(offsets, np.int64)
    return data[starts[texts.offset] : starts[texts.offset + len(texts)]]


def _with_progress(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[pa.RecordBatch]:
    columns = SpinnerColumn(), TextColumn("{task.description}: {task.completed:,} samples", markup=False)
    console, quiet = Console(stderr=True), not sys.stderr.isatty()
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=quiet) as progress:
        task = progress.add_task(f"Indexing {name}", total=None)
        for batch in batches:
            progress.advance(task, batch.num_rows)
            yield batch


class _Rows:
    """Turns samples into rows of the index, and tallies what the summary needs."""

    def __init__(self, source: Source, stamps: Mapping[str, str]) -> None:
        self.source, self.stamps = source, stamps
        self.archives: set[str | None] = set()
        self.categories: dict[str, int] = {}
        self.absent = set(_PARTS)
        self.chat_features: set[str] = set()
        self.key_hashes: list[np.ndarray] = []
        self.media: set[str] = set()
        """The images and videos of all samples, where there is a folder whose other files are to be named."""
        self.doubts = source.doubts
        self._count = 0

    def batches(self, samples: Iterable[Sample | PackedChats]) -> Iterator[pa.RecordBatch]:
        rows = chain.from_iterable(
            self._packed_rows(item) if isinstance(item, PackedChats) else [self._row(item)] for item in samples
        )
        while columns := list(zip(*islice(rows, ROWS_PER_BATCH), strict=True)):
            batch = pa.record_batch(columns, schema=SCHEMA)
            self.key_hashes.append(batch["key_hash"].to_numpy().copy())
            yield batch

    def _packed_rows(self, chats: PackedChats) -> list[tuple[Any, ...]]:
        """As `_row` of each. They have no objects, and nothing to doubt."""
        self._count += len(chats.rows)
        images = list(filter(None, chats.images))
        self._note_files(images)
        self.absent -= {"turns", "images"} if images else {"turns"}
        rows = []
        for (key, key_hash, content, file_hash, name_hash, size), image in zip(chats.rows, chats.images, strict=True):
            locations, place = (f"[{location(image)}]", place_hash(image)) if image else ("[]", 0)
            rows.append((key, key_hash, content, locations, file_hash, name_hash, place, size, (), (), (), ()))
        return rows

    def _row(self, sample: Sample) -> tuple[Any, ...]:
        content, locations = pack(sample)
        self._look_at(sample)
        self.absent.difference_update([part for part in self.absent if getattr(sample, part)])
        self.chat_features.update(chat_features(sample.turns))
        hashes = 0, 0, 0
        if image := first_file(sample):
            hashes = *name_hashes(name_of(sample)), place_hash(image)
        key = storable(str(sample.key) or name_of(sample) + content_tag(content, self.source.wants_pairs))
        texts = [*sample.captions, *(answer.text for answer in sample.answers), sample.document or ""]
        texts += [turn.text for turn in sample.turns if turn.role == "assistant"][-1:]
        size = max(*map(len, texts), sum(len(word.text) + 1 for word in sample.words), 24 * len(sample.objects))
        objects = sample.objects
        return (
            *(key, stable_hash(key), content, locations, *hashes, size),
            [box_hash(item.box) for item in objects],
            [self.categories.setdefault(item.category, len(self.categories)) for item in objects],
            [min(o.box[2] - o.box[0], o.box[3] - o.box[1]) if o.box else math.inf for o in objects],
            [item.ignored for item in objects],
        )

    def _note_files(self, files: Sequence[ImageRef]) -> None:
        archived = [file for file in files if file.span or ".zip" in file.path.lower()]
        self.archives.update([storage.archive_of(file.path, file.span) for file in archived])
        if not self.source.is_file:
            self.media.update([file.path for file in files])

    def _look_at(self, sample: Sample) -> None:
        self._count += 1
        self._note_files([*sample.images, *sample.parallels, *(video.file for video in sample.videos)])
        if self.source.wants_pairs:
            self.chat_features.update(chat_features(sample.rejected))
        elif sample.rejected:
            self.source.notes["its rejected answers are not trained on. For that, set `task: preference`"] = 1
        for item in stray_objects(sample):
            self.source.leave_out(
                OUTSIDE, f"{self._place(sample)}, {item.category or 'a box'} at {list(item.box or ())}"
            )
        for sign, cause in doubts_about(sample, self.source):
            count, first = self.doubts.get(sign, (0, f"{self._place(sample)}: {cause}"))
            self.doubts[sign] = count + 1, first

    def _place(self, sample: Sample) -> str:
        name = name_of(sample) or sample.key
        return f"{self.source.path}, sample {self._count}" + (f" ({name})" if name else "")

    def summary(self, fingerprint: str, stored: list[str], unused_files: dict[str, int]) -> Summary:
        source, finder = self.source, self.source.finder
        return Summary(
            size=sum(map(len, self.key_hashes)),
            fingerprint=fingerprint,
            provides=[part for part in _PARTS if part not in self.absent] + sorted(self.chat_features),
            categories=list(dict.fromkeys([*self.categories, *source.categories])),
            problems=source.problems,
            notes=dict(source.notes),
            found_images=finder.found,
            missing_images=finder.missing,
            first_missing=finder.first_missing,
            image_roots=[*sorted(finder.used)[:64], *stored],
            watched={folder: storage.stamp(folder) for folder in sorted(finder.searched)} | source.witness.opened,
            left_out=source.left_out,
            unused_fields=dict(source.unused.counts),
            unused_files=unused_files,
            idle_ignores=[pattern for pattern in source.ignored.patterns if pattern not in source.ignored.matched],
            doubts=self.doubts,
            supercategories=source.supercategories,
            warnings=list(source.witness.warnings),
            archives={path: self.stamps.get(path) or storage.stamp(path) for path in filter(None, self.archives)},
        )


class _UniqueKeys:
    """Real datasets reuse ids. Samples that share one each get a hash of their content after it."""

    def __init__(self, hashes: Sequence[np.ndarray], of_pairs: bool) -> None:
        self.of_pairs = of_pairs
        ordered = np.concatenate([np.zeros(0, np.uint64), *hashes])
        ordered.sort()  # In place: counting with `np.unique` would take five copies.
        self.shared = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        self.seen: Counter[str] = Counter()

    def mend(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows = np.flatnonzero(np.isin(batch["key_hash"].to_numpy(), self.shared))
        if not len(rows):
            return batch
        keys = batch["key"].to_pylist()
        for row, content in zip(rows.tolist(), batch["content"].take(rows).to_pylist(), strict=True):
            if ":[]" in content:  # A reader's empty list, which unpacks to a default and is then left out.
                content = pack(unpack("", content))[0]
            key = keys[row] if has_tag(keys[row]) else keys[row] + content_tag(content, self.of_pairs)
            self.seen[key] += 1
            keys[row] = key if self.seen[key] == 1 else f"{key}-{self.seen[key]}"
        return pa.record_batch([keys, list(map(stable_hash, keys)), *batch.columns[2:]], schema=SCHEMA)
