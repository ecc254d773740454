"""Build a source's index once, under a lock, and find it again for as long as the files stay the same."""

import filecmp
import inspect
import json
import math
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import cache
from hashlib import blake2b
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from lit_mm.errors import BadFile, DataError
from lit_mm.runtime.cache import (
    Label,
    cache_folder,
    cache_key,
    hold,
    items_in,
    lock_for,
    remove_drafts,
    remove_unless_held,
    replacing,
)
from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef, Sample, after_last_question, chat_features
from lit_mm.sources import storage
from lit_mm.sources.class_lists import NO_CLASS
from lit_mm.sources.diagnostics.doubts import look_at
from lit_mm.sources.diagnostics.unused_files import seeming_masks, unused_files
from lit_mm.sources.images import is_image, original_of, pictures_in
from lit_mm.sources.index.serialise import content_tag, first_file, has_tag, name_of, pack
from lit_mm.sources.index.table import ROWS_PER_BATCH, SCHEMA, Index, Summary, box_hash, place_hash, unpack
from lit_mm.sources.parsing.tables import advice_on_tables
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.storage import reach
from lit_mm.sources.storage.local import Recording, recording
from lit_mm.sources.textfiles import decoding_as

_NAME_PART = 12
"""The digits of an index's name that stand for its settings, and as many for its files."""
_NO_PARTS = "key", "fields", "correct", "hint", "unlisted", "hidden", "withheld", "window"
_PARTS = tuple(item.name for item in fields(Sample) if item.name not in _NO_PARTS)


def open_index(reader: Reader, source: Source, files: Sequence[str] | None = None) -> Index:
    """The index of the source's files as this reader reads them. It is built if the cache lacks it."""
    with decoding_as(source.encoding), reach.confined(source.path, source.images):
        files = reader.files(source) if files is None else files
        for file in files:
            reach.check(file)
    if not files:
        fix = advice_on_tables(source.files) or "Check `path` and `format`."
        raise DataError(f"{source.path} holds no annotation files of this format. {fix}")
    stamps = {file: storage.stamp(file) for file in files}
    path = cache_folder("index") / f"{_index_name(reader, source, stamps)}.arrow"
    if (index := current_index(path)) is not None:
        return index
    with lock_for(path):
        if not Index(path).is_current():
            blob = path.with_suffix(".images")
            remove_drafts(path, blob, path.with_suffix(".about"))
            Label(source.path + f" [{source.split}]" * bool(source.split), source.path, stamps).write(path)
            # The index comes last, so a kill before that leads here again.
            with replacing(path) as draft, recording("stamp") as recorded, decoding_as(source.encoding):
                recorded.results["stamp"].update(stamps)
                _build(reader, source, files, _Rows(source, stamps, recorded), draft, blob)
            _remove_superseded(path)
    return Index(path)


def current_index(path: Path) -> Index | None:
    """The index in this file, which this process then holds. None if it is absent, damaged or out of date."""
    hold(path)
    index = Index(path)
    return index if index.is_current() else None


@cache
def readers_hash() -> str:
    """A hash of the readers' code, and of the modules at the package's top, which hold their records."""
    sources, digest = Path(__file__).parent.parent, blake2b(digest_size=4)
    for file in sorted([*sources.rglob("*.py"), *sources.parent.glob("*.py")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def is_of_this_version(index: Path) -> bool:
    return index.stem.endswith(readers_hash())


def _index_name(reader: Reader, source: Source, stamps: Mapping[str, str]) -> str:
    """Three hashes in a row: of the settings, of the files, and of our code.

    So no old index hides a mended reader. The code of a user's reader counts among the files.
    """
    kind = type(reader)
    module = Path(getattr(inspect.getmodule(kind), "__file__", None) or "")
    users_code = module.read_bytes() if module.is_file() and not kind.__module__.startswith("lit_mm.") else b""
    settings = cache_key(source, kind.__module__, kind.__qualname__, vars(reader))
    files = cache_key(source.files, stamps, users_code)
    return settings[:_NAME_PART] + files[:_NAME_PART] + readers_hash()


def _remove_superseded(index: Path) -> None:
    """Remove the indexes of the same settings and earlier files. Another version's index of today's files stays."""
    settings, settings_and_files = index.name[:_NAME_PART], index.name[: 2 * _NAME_PART]
    with suppress(OSError):
        for item, files in items_in(index.parent, settings).items():
            if not item.name.startswith(settings_and_files):
                remove_unless_held(item, files)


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


def _build(reader: Reader, source: Source, files: Sequence[str], rows: "_Rows", draft: Path, blob: Path) -> None:
    """Two passes, as a key is final only once it is known whether another sample has the same one."""
    with tempfile.TemporaryFile(dir=draft.parent) as spool:
        with replacing(blob) as blob_draft, open(blob_draft, "wb") as images:
            store = _ImageStore(blob, images)
            source.store, source.readable = store, store.readable
            own_places = source.path, source.images, str(blob), str(blob_draft)
            with pa.ipc.new_stream(spool, SCHEMA) as writer, reach.confined(*own_places):
                samples = source.conditions.kept_samples(reader.read(source, files))
                for batch in _with_progress(rows.batches(samples), source.path):
                    writer.write_batch(batch)
            if source.is_split_by_record and not (source.splits or source.problems):
                raise source.lacking_split(files)
            stored = [str(blob)] if images.tell() else []
            images.flush()
            if blob.exists() and filecmp.cmp(blob, blob_draft, shallow=False):
                shutil.copystat(blob, blob_draft)  # With its stamp unchanged, a run that reads it can go on.
        if not stored:
            blob.unlink()
        spool.seek(0)
        keys = _UniqueKeys(rows.key_hashes, pa.ipc.open_stream(spool), source.wants_pairs)
        spool.seek(0)
        fingerprint = blake2b(digest_size=16)
        with pa.ipc.new_file(str(draft), SCHEMA) as writer, reach.confined(*own_places):
            for batch in map(keys.mend, pa.ipc.open_stream(spool)):
                fingerprint.update(batch["key_hash"].to_numpy().tobytes())
                fingerprint.update("".join(batch["content"].to_pylist()).encode())
                writer.write_batch(batch)
            unused = unused_files(source, reader, {*files, *source.also_read, *rows.media})
            summary = json.dumps(asdict(rows.summary(fingerprint.hexdigest(), stored, unused)))
            writer.write_batch(pa.RecordBatch.from_pylist([], SCHEMA), custom_metadata={"summary": summary})


def _with_progress(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[pa.RecordBatch]:
    columns = SpinnerColumn(), TextColumn("{task.description}: {task.completed:,} samples", markup=False)
    console, quiet = Console(stderr=True), not sys.stderr.isatty()
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=quiet) as progress:
        task = progress.add_task(f"Indexing {name}", total=None)
        for batch in batches:
            progress.advance(task, batch.num_rows)
            yield batch


def _watchable(folders: Iterable[str]) -> list[str]:
    """A web server need not answer for the folder of a file that it serves."""
    return sorted(folder for folder in folders if not (reach.HTTP.match(folder) or reach.objection(folder)))


def _prompt_hash(sample: Sample) -> int:
    """Of what a sample without an image asks, or if it asks nothing, of what it says."""
    turns = [turn.text for turn in sample.turns[: after_last_question(sample.turns)]]
    asked = [text.strip() for text in (*turns, sample.hint, sample.question, *sorted(sample.options)) if text]
    return stable_hash(*asked or [content_tag(pack(sample)[0])])


class _Rows:
    """Turns samples into rows of the index, and tallies what the summary needs."""

    def __init__(self, source: Source, stamps: Mapping[str, str], recorded: Recording) -> None:
        self.source, self.stamps, self.recorded = source, stamps, recorded
        self.archives: set[str | None] = set()
        self.categories: dict[str, int] = {}
        self.absent = set(_PARTS)
        self.chat_features: set[str] = set()
        self.key_hashes: list[np.ndarray] = []
        self.media: set[str] = set()
        """The images and videos of all samples, where there is a folder whose other files are to be named."""
        self._count = 0

    def batches(self, samples: Iterable[Sample]) -> Iterator[pa.RecordBatch]:
        rows = map(self._row, filter(self._admit, chain(samples, self._unlisted_images())))
        while columns := list(zip(*islice(rows, ROWS_PER_BATCH), strict=True)):
            batch = pa.record_batch(columns, schema=SCHEMA)
            self.key_hashes.append(batch["key_hash"].to_numpy().copy())
            yield batch

    def _unlisted_images(self) -> Iterator[Sample]:
        """After the records: the other images in the folders of theirs, unless the records bring questions."""
        source = self.source
        if not (source.wants_every_image and {"turns", "question"} <= self.absent):
            return
        folders = set(map(storage.parent, self.media))
        names_pdfs = not all(map(is_image, self.media))
        pictures = pictures_in(source.files) if names_pdfs else filter(is_image, source.files)
        if not (unlisted := {file for file in pictures if storage.parent(file) in folders} - self.media):
            return
        for file in sorted(unlisted.difference(seeming_masks(source))):
            yield Sample(source.relative(file), (source.paired_image(file),))

    def _row(self, sample: Sample) -> tuple[Any, ...]:
        content, locations = pack(sample)
        self.absent.difference_update([part for part in self.absent if getattr(sample, part)])
        self.chat_features.update(chat_features(sample.turns))
        if image := first_file(sample):
            name = name_of(sample)
            hashes = stable_hash(storage.stem(name)), place_hash(image), stable_hash(original_of(name))
        else:
            hashes = 0, 0, _prompt_hash(sample)
        key = str(sample.key) or name_of(sample) + content_tag(content, self.source.wants_pairs)
        key = key.encode("utf-8", "backslashreplace").decode()  # JSON can hold half a surrogate pair, and Arrow cannot.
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

    def _admit(self, sample: Sample) -> bool:
        """Tally the sample. One that names a place out of the dataset's reach becomes a problem, and gets no row."""
        self._count += 1
        name = name_of(sample) or sample.key
        where = f"{self.source.path}, sample {self._count}" + (f" ({name})" if name else "")
        files = [*sample.images, *sample.parallels, *(video.file for video in sample.videos)]
        try:
            for file in files:
                reach.check(file.path)
        except BadFile as error:
            self.source.problems.append(reach.redact(f"{where}: {error}"))
            return False
        self._note_files(files)
        if self.source.wants_pairs:
            self.chat_features.update(chat_features(sample.rejected))
        elif sample.rejected:
            self.source.notes["its rejected answers are not trained on. For that, set `task: preference`"] = 1
        look_at(sample, self.source, where)
        return True

    def summary(self, fingerprint: str, stored: list[str], unused_files: dict[str, int]) -> Summary:
        source, finder, own_folder = self.source, self.source.finder, f"{cache_folder('index')}{os.sep}"
        # The stamps of the annotation files are in the index's name.
        also_read = (path for path in self.recorded.results["stamp"] if path not in self.stamps)
        watched = [*_watchable(finder.searched), *(path for path in also_read if not path.startswith(own_folder))]
        return Summary(
            size=sum(map(len, self.key_hashes)),
            fingerprint=fingerprint,
            provides=[part for part in _PARTS if part not in self.absent] + sorted(self.chat_features),
            categories=list(dict.fromkeys([*self.categories, *filterfalse(NO_CLASS.fullmatch, source.categories)])),
            problems=source.problems,
            notes=dict(source.notes),
            found_images=finder.found,
            missing_images=finder.missing,
            first_missing=finder.first_missing,
            image_roots=[*_watchable(finder.used)[:64], *stored],
            watched={path: storage.stamp(path) for path in watched},
            left_out=source.left_out,
            unused_fields=dict(source.unused.counts),
            unused_files=unused_files,
            idle_ignores=[pattern for pattern in source.ignored.patterns if pattern not in source.ignored.matched],
            doubts=source.doubts,
            supercategories=source.supercategories,
            splits=sorted(source.splits),
            warnings=list(self.recorded.warnings),
            archives={path: self.stamps.get(path) or storage.stamp(path) for path in filter(None, self.archives)},
        )


class _UniqueKeys:
    """Real datasets reuse ids. Samples that share one each get a hash of their content after it.

    If they differ only in what that hash leaves out, such as their options, a hash of all that they say follows it.
    Samples that are alike in all are numbered.
    """

    def __init__(self, hashes: Sequence[np.ndarray], batches: Iterable[pa.RecordBatch], of_pairs: bool) -> None:
        self.of_pairs = of_pairs
        ordered = np.concatenate([np.zeros(0, np.uint64), *hashes])
        ordered.sort()  # In place: counting with `np.unique` would take five copies.
        self.shared = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        variants = {(key, whole) for batch in batches for _, key, whole in self._tagged(batch)}
        self.variants = Counter(key for key, _ in variants)
        self.seen: Counter[str] = Counter()

    def _tagged(self, batch: pa.RecordBatch) -> Iterator[tuple[int, str, str]]:
        """For each sample that shares its key: its row, its key with a tag, and the tag of all that it says."""
        rows = np.flatnonzero(np.isin(batch["key_hash"].to_numpy(), self.shared))
        keys, contents = (batch[name].take(rows).to_pylist() for name in ("key", "content"))
        for row, key, content in zip(rows.tolist(), keys, contents, strict=True):
            if ":[]" in content:  # A reader's empty list, which unpacks to a default and is then left out.
                content = pack(unpack("", content))[0]
            tagged = key if has_tag(key) else key + content_tag(content, self.of_pairs)
            yield row, tagged, content_tag(content, whole=True)

    def mend(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not (tagged := list(self._tagged(batch))):
            return batch
        keys = batch["key"].to_pylist()
        for row, key, whole in tagged:
            key += whole if self.variants[key] > 1 else ""
            self.seen[key] += 1
            keys[row] = key if self.seen[key] == 1 else f"{key}-{self.seen[key]}"
        return pa.record_batch([keys, list(map(stable_hash, keys)), *batch.columns[2:]], schema=SCHEMA)
