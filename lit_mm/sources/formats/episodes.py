"""Fixed episodes: our own JSON file, and the runs of Omniglot. Each image of an episode is a sample."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.errors import DataError
from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.shapes import make_object
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_id, as_list, as_numbers
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.textfiles import first_line, head

VERSION = 1
_HEAD = re.compile(r'"episodes"\s*:\s*\[\s*\{.*"(support|query)"\s*:\s*\[\s*\{', re.DOTALL)
_TRIAL = re.compile(r"(?:\S+/)?(test/\S+)\s+(?:\S+/)?(training/\S+)")


class EpisodeFile(Reader):
    """`{"version": 1, "episodes": [{"id": ..., "support": [...], "query": [...]}]}`.

    Each example has an `image`, a `category`, and maybe a `box`: x0, y0, x1, y1 in pixels.
    """

    task = "episodes"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        files = [file for file in source.record_files if storage.suffix(file) == ".json"]
        return [file for file in files if _HEAD.search(head(file, 1 << 14))]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        names: set[str] = set()
        for file in files:
            with source.record(read_document(file)) as document:
                if (version := document.get("version")) != VERSION:
                    newer = isinstance(version, int) and version > VERSION
                    fix = "Upgrade lit_mm." if newer else f'Add "version": {VERSION}.'
                    raise DataError(f"{file}: the episodes have version {version!r}, not {VERSION}. {fix}")
                for number, values in enumerate(as_list(document.whole("episodes")), 1):
                    default = f"{storage.stem(file)}{number}"
                    episode = partial(_episode, source, file, default, names)
                    yield from source.parse(f"{file}, episode {number}", values, episode, "episodes") or ()


def _episode(source: Source, file: str, default_name: str, names: set[str], record: Record) -> list[Sample]:
    name = default_name if record.get("id") is None else as_id(record.get("id"))
    if name in names:
        raise DataError(f"two episodes have the id {name}.")
    names.add(name)
    samples = []
    for side in ("support", "query"):
        if not (examples := as_list(record.need(side))):
            raise DataError(f"its {side} is empty.")
        for number, values in enumerate(examples, 1):
            example = Record(values, source.columns)
            image, category = source.image(example.need("image"), file), as_id(example.need("category"))
            item = Object(category)
            if (box := example.get("box")) is not None:
                x0, y0, x1, y1 = as_numbers(box, "box", 4)
                item = make_object(source, category, (x0, y0, x1, y1))
                if item.box is None:
                    raise DataError(f"the box of {side} {number} has no area.")
            samples.append(Sample(f"{name}/{side}{number}", (image,), objects=(item,), episode=(name, side)))
    return samples


class OmniglotRuns(Reader):
    """A folder per episode, with `training/`, `test/`, and a `class_labels.txt` that pairs their images."""

    task = "episodes"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        labels = (file for file in source.files if posixpath.basename(file) == "class_labels.txt")
        return [file for file in labels if _TRIAL.fullmatch(first_line(file).strip())]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        for file in files:
            folder = storage.parent(file)
            for name in sorted(filter(is_image, storage.list_folder(f"{folder}/training").files)):
                yield _drawing(source, folder, f"training/{name}", f"training/{name}")
            yield from source.each_line(file, partial(_trial, source, folder))


def _trial(source: Source, folder: str, line: str) -> Sample:
    if not (pair := _TRIAL.fullmatch(line)):
        raise DataError("expected a test image and its training image, as in `run01/test/a.png run01/training/b.png`.")
    return _drawing(source, folder, pair[1], pair[2])


def _drawing(source: Source, folder: str, name: str, training_name: str) -> Sample:
    """Its category is named after the training image of the same character."""
    run = source.relative(folder) if folder != source.folder else posixpath.basename(folder)
    return Sample(
        f"{run}/{posixpath.splitext(name)[0]}",
        (source.paired_image(f"{folder}/{name}"),),
        objects=(Object(f"{run}/{storage.stem(training_name)}"),),
        episode=(run, "support" if name == training_name else "query"),
    )
