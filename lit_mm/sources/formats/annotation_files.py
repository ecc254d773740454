"""Find a dataset's annotation files: those named after an image, a tool's export, and those that a split lists."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from lit_mm.errors import ConfigError, DataError
from lit_mm.samples import Sample
from lit_mm.sources import storage
from lit_mm.sources.images import is_image, is_image_or_pdf, pictures_in, place_of
from lit_mm.sources.parsing.records import as_text
from lit_mm.sources.parsing.tables import plain_name
from lit_mm.sources.source import Source
from lit_mm.sources.splits import in_split, is_split
from lit_mm.sources.textfiles import read_lines

_TRIED = 20
_FEW_UNLABELLED, _SMALL_SHARE = 2, 0.05
"""So many images, or such a share of them, may lack a label file before the user is asked what that means."""


def as_label(value: object) -> str:
    return plain_name(as_text(value, "label"))


def some_fit(files: Sequence[str], fits: Callable[[str], bool]) -> bool:
    """Tries the first files and a spread of the others, as a folder may hold a million."""
    return any(map(fits, dict.fromkeys([*files[:_TRIED], *files[:: len(files) // _TRIED + 1]])))


def one_per_image(source: Source, found: Iterable[tuple[str, Sample | None]]) -> Iterator[Sample]:
    """The samples, each given with its place. Two for one image would each deny the other's objects."""
    described: dict[object, str] = {}
    for where, sample in found:
        if sample is not None:
            first = described.setdefault(place_of(sample.image), where)
            if first != where:
                source.problems.append(
                    f"{where}: {first} describes the same image. Keep one, or set `path` to one folder."
                )
            yield sample


def leave_out_unlabelled(source: Source, unlabelled: Sequence[str], labelled: int) -> None:
    """Count the images without a label file. Nothing tells whether anyone looked at them, so many stop the run."""
    total = len(unlabelled) + labelled
    if source.unlabelled is None and len(unlabelled) > max(_FEW_UNLABELLED, _SMALL_SHARE * total):
        raise ConfigError(
            f"{len(unlabelled):,} of {total:,} images have no label file, such as {unlabelled[0]}. Set "
            "`unlabelled: empty` if they show none of the categories, or `unlabelled: skip` to leave them out."
        )
    for image in unlabelled:
        source.leave_out("images without a label file are left out", image)


def with_unlabelled(source: Source, samples: Iterable[Sample], labels: Sequence[str]) -> Iterator[Sample]:
    """The samples of a folder of label files, and then as `unlabelled` says, the images beside theirs that are
    named after none of the `labels`, which are those of all splits.

    A folder of images outside `path` may also serve other entries, so it counts only if the user sets `unlabelled`.
    """
    used = set()
    for sample in samples:
        used.add(sample.image.path)
        yield sample
    folders, stems = set(map(storage.parent, used)), set(map(_stem, labels))
    images = _nearby_images(source) if source.unlabelled else filter(is_image, source.files)
    unlabelled = [
        image
        for image in (images if source.is_folder else ())
        if image not in used and storage.parent(image) in folders and _stem(image) not in stems
        if source.split is None or in_split(source.relative(image), source.split)
    ]
    if source.unlabelled == "empty":
        yield from (Sample(storage.stem(image), (source.paired_image(image),)) for image in unlabelled)
    else:
        leave_out_unlabelled(source, unlabelled, len(used))


def split_by_list(source: Source, files: Sequence[str], suffix: str) -> list[str]:
    """The split's lists in `ImageSets` and the annotation files that they name; without a list, the split's files."""
    if source.is_file and storage.suffix(source.path) == ".txt" != suffix:
        return _listed(source.path, files, suffix)
    lists = _split_lists(source, files)
    names = sorted({name for own in lists.values() for name in own})
    if source.split is None:
        source.splits.update(filter(is_split, () if source.is_file else names))
        return list(files) if source.splits else source.of_split(files)
    if not lists:
        return source.of_split(files)
    if source.split not in names:
        known = ", ".join(name for name in names if "_" not in name) or ", ".join(names)
        raise ConfigError(f"{source.path} has no split {source.split!r}. It has: {known}.")
    chosen = []
    for root, own in lists.items():
        if source.split in own:
            chosen += _listed(own[source.split], [file for file in files if file.startswith(f"{root}/")], suffix)
    return chosen


def _listed(listing: str, files: Sequence[str], suffix: str) -> list[str]:
    by_stem: dict[str, list[str]] = {}
    for file in files:
        by_stem.setdefault(storage.stem(file), []).append(file)
    chosen = []
    for number, line in read_lines(listing):
        name = re.sub(r"\s+-?[01]$", "", line).replace("\\", "/").rpartition("/")[2]
        name = storage.stem(name) if is_image(name) else name
        if name not in by_stem:
            raise DataError(f"{listing}, line {number}: there is no annotation file {name}{suffix}.")
        chosen += by_stem[name]
    return [listing, *dict.fromkeys(chosen)]


def _split_lists(source: Source, files: Sequence[str]) -> dict[str, dict[str, str]]:
    """The lists by name, for each folder that has an `ImageSets`. A VOCdevkit has one for each year."""
    above = storage.parent(source.folder)
    for root in (source.folder, above, storage.parent(above)):
        if lists := _lists_in(root):
            return {root: lists}
    homes = dict.fromkeys(storage.parent(folder) for folder in dict.fromkeys(map(storage.parent, files)))
    return {home: lists for home in homes if (lists := _lists_in(home))}


def _lists_in(root: str) -> dict[str, str]:
    for folder in (f"{root}/ImageSets/Main", f"{root}/ImageSets"):
        if names := storage.list_folder(folder).files:
            return {storage.stem(name): f"{folder}/{name}" for name in names}
    return {}


def _stem(path: str) -> str:
    name = storage.stem(path)
    return unicodedata.normalize("NFC", storage.stem(name) if is_image_or_pdf(name) else name).casefold()


def _kinship(first: str, second: str) -> tuple[int, int]:
    """How many folder names two paths share: `labels/train` is nearer to `images/train` than to `images/val`."""
    ours, theirs = posixpath.dirname(first).split("/"), posixpath.dirname(second).split("/")
    return len(set(ours) & set(theirs)), -abs(len(ours) - len(theirs))


def _nearby_images(source: Source) -> list[str]:
    """The images under `images`; else under `path`; else in the usual folders beside the annotations."""
    if source.images is not None:
        return pictures_in(list(storage.walk(source.images)))
    if source.image_stems:
        return pictures_in(source.files)
    roots = source.roots(source.files[0]) if source.files else ()
    found = (f"{root}/{name}" for root in roots for name in storage.list_folder(root).files)
    return pictures_in(list(found))


def paired_files(source: Source, *suffixes: str) -> dict[str, str]:
    """For each file with one of these endings that is named after an image, that image."""
    present = tuple(suffix for suffix in sorted(suffixes) if source.with_suffix(suffix))
    return source.once(_pairs, *present)


def _pairs(source: Source, *suffixes: str) -> dict[str, str]:
    files = source.with_suffix(*suffixes)
    by_stem = defaultdict(list)
    for image in _nearby_images(source) if files else ():
        by_stem[_stem(image)].append(image)
    pairs, with_images = {}, {storage.parent(image) for images in by_stem.values() for image in images}
    for file in files:
        if images := by_stem.get(_stem(file)) or by_stem.get(_stem(file).removeprefix("gt_")):
            beside = [image for image in images if storage.parent(image) == storage.parent(file)]
            if not beside and storage.parent(file) in with_images:
                continue  # Its own image is gone. One of that name in another folder is another image.
            exact = [image for image in beside if file.startswith(image)]
            fitting = exact or beside or images
            pairs[file] = fitting[0] if len(fitting) == 1 else max(fitting, key=lambda image: _kinship(file, image))
    return pairs
