"""YOLO datasets: a data.yaml, and per image a label file of box, segment or oriented rows in fractions of its size."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from lit_mm.errors import BadSample, ConfigError, DataError
from lit_mm.samples import Object, Sample, Size, hull
from lit_mm.sources import storage
from lit_mm.sources.formats.annotation_files import leave_out_unlabelled
from lit_mm.sources.formats.dota import dota_label_files
from lit_mm.sources.formats.shapes import boxed_sample, make_object
from lit_mm.sources.headers import sized
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_id, as_list, as_number, as_text
from lit_mm.sources.parsing.tables import plain_name
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import in_split
from lit_mm.sources.storage import reach
from lit_mm.sources.textfiles import first_line, read_lines, read_text

_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_SPLITS = ("train", "val", "valid", "test")
_ROW = re.compile(r"\d+(\s+-?[01]?(\.\d+)?(e-\d+)?){4,}\s*$")


@dataclass(frozen=True)
class _Setup:
    file: str
    names: dict[int, str]
    settings: Mapping[str, Any]


class Yolo(Reader):
    """An empty label file means no objects. Rows of 8 numbers are oriented boxes unless others are longer."""

    task = "detection"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        settings = source.with_suffix(".yaml", ".yml")
        described = [file for file in settings if re.search(r"^[ \t]*names\s*:", read_text(file), re.M)]
        if described and dota_label_files(source):
            described = []
        return described or [file for file in source.with_suffix(".txt")[:20] if _ROW.match(first_line(file))]

    def files(self, source: Source) -> list[str]:
        """The file of the names, each image with its label file, and Label Studio's notes where there are some."""
        setup = _setup(source, self.recognise(source))
        images = [image for image in _images(source, setup) if not source.ignores_file(image)]
        return [setup.file, *(file for image in images for file in (image, _label_of(image))), *_notes(source, setup)]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        setup = _setup(source, files[:1])
        source.categories += setup.names.values()
        _name_unused_settings(source, setup)
        for notes in _notes(source, setup):
            source.attempt(notes, _compare_notes, source, setup, notes)
            files = files[:-1]
        labels = {file: list(read_lines(file)) for file in files[2::2] if storage.exists(file)}
        if not labels and len(files) > 1 and not in_split("test", source.split or "train"):
            raise DataError(f"no label file was found, such as {files[2]}.")
        oriented = {len(line.split()) for lines in labels.values() for _, line in lines} <= {5, 9}
        pairs = list(zip(files[1::2], files[2::2], strict=True))
        if labels and source.unlabelled != "empty":  # A test split without any labels is there to be predicted.
            leave_out_unlabelled(source, [path for path, label in pairs if label not in labels], len(labels))
            pairs = [(path, label) for path, label in pairs if label in labels]
        for path, label in pairs:
            image, objects = source.paired_image(path), []
            try:
                image = sized(image)
            except BadSample:
                labels.pop(label, None)  # The sample stays, and is reported as bad when it is used.
            for number, line in labels.get(label, ()):
                objects.append(
                    source.attempt(f"{label}, line {number}", _object, source, setup, line, image.size, oriented)
                )
            yield boxed_sample(storage.stem(path), image, objects)


def _setup(source: Source, found: Sequence[str]) -> _Setup:
    described = [file for file in found if storage.suffix(file) in (".yaml", ".yml")]
    if len(described) > 1:
        raise ConfigError(f"{source.path} holds several dataset files, such as {described[0]}. Set `path` to one.")
    if not described:
        folders = source.folder, f"{source.folder}/labels", storage.parent(source.folder)
        listed = (f"{folder}/{name}" for folder in folders for name in _NAME_FILES)
        inside = [file for file in source.files if storage.stem(file) + storage.suffix(file) in _NAME_FILES]
        file = next(filter(storage.exists, [*listed, *inside]), None)
        if file is None:
            raise ConfigError(f"{source.path} has no class names. Add a data.yaml with `names`, or a classes.txt.")
        if rival := next((other for other in inside if read_text(other).split() != read_text(file).split()), None):
            raise ConfigError(f"{file} and {rival} list other classes. Mend one, or list it under `ignore`.")
        return _Setup(file, dict(enumerate(plain_name(line) for _, line in read_lines(file))), {})
    try:
        # Every value as text: YAML would turn the class `no` into False.
        settings = yaml.load(read_text(described[0]), yaml.BaseLoader)
        _refuse_expansion(described[0], settings)
        names = settings["names"]
        pairs = names.items() if isinstance(names, dict) else enumerate(as_list(names))
        return _Setup(described[0], {int(number): plain_name(name) for number, name in pairs}, settings)
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{described[0]}: expected YAML with a list of `names`: {' '.join(str(error).split())}"
        ) from None


def _refuse_expansion(file: str, settings: object) -> None:
    """Aliases let a few lines stand for billions of values."""
    allowed, pending = 100_000 + 10 * storage.size(file), [settings]
    while pending:
        value = pending.pop()
        allowed -= 1 + len(value) if isinstance(value, str | list | dict) else 1
        if allowed < 0:
            raise DataError("its aliases expand to far more than the file holds. Write the values out.")
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _name_unused_settings(source: Source, setup: _Setup) -> None:
    for name, value in setup.settings.items():
        agrees = name == "nc" and value == str(len(setup.names))
        if value and not agrees and name not in ("names", "path", "kpt_shape", *_SPLITS):
            source.unused.name(name)


def _notes(source: Source, setup: _Setup) -> list[str]:
    file = f"{storage.parent(setup.file)}/notes.json"
    is_there = not setup.settings and storage.exists(file) and not source.ignores_file(file)
    return [file] if is_there and source.peek(file).has("categories") else []


def _compare_notes(source: Source, setup: _Setup, file: str) -> None:
    """Label Studio's rows hold the ids of its notes, which need not be the line numbers of its classes.txt."""
    with source.record(read_document(file)) as notes:
        for category in map(Record, as_list(notes.get("categories"))):
            number, name = as_id(category.need("id")), plain_name(as_text(category.need("name"), "name"))
            if setup.names.get(int(as_number(number, "the id"))) != name:
                raise DataError(
                    f"class {number} is {name!r} here, but not in {setup.file}. "
                    "If that file is right, set `ignore: [notes.json]`."
                )


def _images(source: Source, setup: _Setup) -> list[str]:
    lists = {name: f"{name}.txt" for name in _SPLITS if storage.exists(f"{storage.parent(setup.file)}/{name}.txt")}
    if not setup.settings and len(lists) > 1:  # Darknet keeps its lists beside the names.
        setup = replace(setup, settings=lists)
    splits = {
        name: value for name in _SPLITS if (value := setup.settings.get(name)) and value not in ("null", "~", "None")
    }
    if not splits:
        return source.of_split([file for file in storage.walk(source.images or source.folder) if is_image(file)])
    chosen = [name for name in splits if source.split is None or in_split(name, source.split)]
    if not chosen:
        raise ConfigError(f"{setup.file} has no split {source.split!r}. It has: {', '.join(splits)}.")
    places = {name: _places(setup, name) for name in chosen}
    present = [name for name in chosen if any(places[name].values())]
    for name in chosen:
        # Roboflow lists all three splits, also those that the export lacks.
        if present and name not in present and name != "train" and source.split is None:
            source.notes[f"the split {name} of {posixpath.basename(setup.file)} does not exist and is left out"] = 1
        elif missing := [written for written, place in places[name].items() if place is None]:
            root = storage.join(storage.parent(setup.file), str(setup.settings.get("path") or ""))
            reach.check(storage.join(root, missing[0]))
            raise DataError(f"{setup.file}: {missing[0]} does not exist.")
    if source.split is None:  # Small datasets often give one folder as `train` and again as `val`.
        source.splits.update({tuple(places[name].values()): name for name in reversed(present)}.values())
    images: list[str] = []
    for name in present:
        for place in filter(None, places[name].values()):
            if not place.strip("/"):
                raise DataError(f"{setup.file}: {name} names the root of the file system. Give its folder of images.")
            images += (
                filter(is_image, storage.walk(place)) if storage.is_folder(place) else _listed(source, setup, place)
            )
    return list(dict.fromkeys(images))


def _places(setup: _Setup, split: str) -> dict[str, str | None]:
    """Where each folder or list of the split is, by how it is written."""
    entries = dict.fromkeys(
        as_text(entry, f"{split} entry of {setup.file}") for entry in as_list(setup.settings[split])
    )
    return {written: _place(setup, written) for written in entries}


def _listed(source: Source, setup: _Setup, listing: str) -> Iterator[str]:
    source.also_read.add(listing)
    for number, line in read_lines(listing):
        if (place := _place(setup, line, storage.parent(listing))) is None:
            reach.check(storage.join(storage.parent(setup.file), line))
            raise DataError(f"{listing}, line {number}: {line} does not exist.")
        yield place


def _place(setup: _Setup, written: str, *roots: str) -> str | None:
    """`path` may be another machine's folder, and Roboflow writes a `../` too many; the file's own is tried too."""
    here, written = storage.parent(setup.file), written.replace("\\", "/")
    roots = (*roots, storage.join(here, str(setup.settings.get("path") or "")), here)
    parts = written.split("/")
    tails = [written, *("/".join(parts[start:]) for start in range(1, len(parts) - 1))]
    for candidate in (storage.join(root, tail) for tail in tails for root in roots):
        if storage.exists(candidate):
            return candidate
    return storage.join(roots[0], written) if is_image(written) else None


def _label_of(image: str) -> str:
    before, found, after = posixpath.splitext(image)[0].rpartition("/images/")
    beside, apart = f"{before}{found}{after}.txt", f"{before}/labels/{after}.txt"
    return apart if found and not storage.exists(beside) else beside


def _object(source: Source, setup: _Setup, line: str, size: Size, oriented: bool) -> Object:
    label, *values = (as_number(word, "each value") for word in line.split())
    if label not in setup.names:
        raise DataError(f"class {label:g} is not among the {len(setup.names)} names of {setup.file}.")
    if len(values) == 5 or (len(values) > 4 and "kpt_shape" in setup.settings):
        source.unused.name("confidence" if len(values) == 5 else "keypoints")
        values = values[:4]
    if len(values) % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}:
        raise DataError("the row seems to end in keypoints. To read its box, add `kpt_shape` to a data.yaml.")
    if len(values) < 4 or len(values) % 2:
        raise DataError(f"expected a class and 4 numbers, or pairs of numbers; found {len(values)} numbers.")
    if max(map(abs, values)) > 2:
        raise DataError(f"{max(values):g} is no fraction of the image's size. YOLO's coordinates go from 0 to 1.")
    name, shape = setup.names[int(label)], tuple(round(value * size[axis % 2], 6) for axis, value in enumerate(values))
    if len(shape) == 4:
        x, y, width, height = shape
        return make_object(source, name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return (
        make_object(source, name, None, shape)
        if oriented
        else make_object(source, name, hull(shape), polygons=(shape,))
    )
