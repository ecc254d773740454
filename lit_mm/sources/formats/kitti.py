"""KITTI's object labels: per image a file whose rows hold a type, a box in pixels, and the object's pose in space."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.errors import ConfigError, DataError
from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.annotation_files import as_label, some_fit, split_by_list, with_unlabelled
from lit_mm.sources.formats.shapes import boxed_sample, checked_box, make_object
from lit_mm.sources.parsing.records import as_number
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import path_split, split_name
from lit_mm.sources.textfiles import head

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_ROW = re.compile(rf"[^\W\d][^\s:,]*(?: [^\W\d][^\s:,]*){{0,3}}(?:[ \t]+{_NUMBER}){{14,15}}")
_COLUMNS = (
    *("truncated", "occluded", "alpha", "left", "top", "right", "bottom"),
    *["dimensions"] * 3,
    *["location"] * 3,
    *("rotation_y", "score"),
)


class Kitti(Reader):
    """`DontCare` marks a region that nobody annotated."""

    task = "detection"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        """With the files of `calib`, which are named after the images too, and would pass for their captions."""
        labels = _label_files(source)
        names = set(map(posixpath.basename, labels))
        return [file for file in source.with_suffix(".txt") if posixpath.basename(file) in names]

    def files(self, source: Source) -> list[str]:
        labels = _label_files(source) if source.is_folder else source.files
        if split_name(source.split or "") == "test" and {path_split(source.relative(f)) for f in labels} == {"train"}:
            # The test images are numbered as the training images are, so their list would find the wrong labels.
            raise ConfigError(f"{source.path} has labels for its training images only. Choose another `split`.")
        return split_by_list(source, labels, ".txt")

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        samples = (_sample(source, file) for file in files if "/ImageSets/" not in file)
        return with_unlabelled(source, samples, _label_files(source))


def _sample(source: Source, file: str) -> Sample:
    image = source.finder.find(f"{storage.stem(file)}.png", _roots(source, file))
    return boxed_sample(storage.stem(file), image, source.each_line(file, partial(_object, source)))


def _is_kitti(file: str) -> bool:
    return _ROW.fullmatch(head(file, 1024).lstrip("\ufeff \t\n").partition("\n")[0].strip()) is not None


def _label_files(source: Source) -> list[str]:
    files, by_folder = source.with_suffix(".txt"), dict[str, list[str]]()
    for file in files:
        by_folder.setdefault(storage.parent(file), []).append(file)
    named = [file for file in files if posixpath.basename(storage.parent(file)).lower().startswith("label")]
    if not some_fit(named, _is_kitti) and not some_fit(files, _is_kitti):
        return [file for folder in filter(_is_beside_camera, by_folder) for file in by_folder[folder]]
    folders = (own for folder, own in by_folder.items() if _is_beside_camera(folder) or some_fit(own, _is_kitti))
    return [file for own in folders for file in own]


def _is_beside_camera(folder: str) -> bool:
    """KITTI's own folders tell where the rows do not, as when the first files are empty."""
    return folder.endswith("/label_2") and storage.is_folder(f"{storage.parent(folder)}/image_2")


def _roots(source: Source, file: str) -> tuple[str, ...]:
    """`image_2` goes with `label_2`. The images are a download of their own, with the same folders inside."""
    *_, part, folder = ["", *storage.parent(file).split("/")]
    camera = folder.replace("label", "image") if re.fullmatch(r"label_\d+", folder) else "image_2"
    top = storage.parent(storage.parent(storage.parent(storage.parent(file))))
    return *source.roots(file, camera), f"{source.images or f'{top}/data_object_{camera}'}/{part}/{camera}"


def _object(source: Source, line: str) -> Object:
    words = line.split()
    start = next((at for at in range(1, len(words)) if re.fullmatch(_NUMBER, words[at])), len(words))
    name, values = as_label(" ".join(words[:start])), words[start:]
    if len(values) not in (14, 15):
        raise DataError(f"expected a type and 14 numbers, or 15 with a score; found {len(values)} values after it.")
    numbers = {column: as_number(value, column) for column, value in zip(_COLUMNS, values, strict=False)}
    box = checked_box(*(numbers.pop(side) for side in ("left", "top", "right", "bottom")))
    for column in numbers:
        source.unused.name(column)
    return make_object(source, name, box)
