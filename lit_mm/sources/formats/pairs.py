"""Formats with one annotation file per image, matched by name."""

import posixpath
import unicodedata
from collections import defaultdict

from lit_mm.sources import storage
from lit_mm.sources.images import is_image
from lit_mm.sources.source import Source


def _stem(path: str) -> str:
    name = storage.stem(path)
    return unicodedata.normalize("NFC", storage.stem(name) if is_image(name) else name).casefold()


def _kinship(first: str, second: str) -> tuple[int, int]:
    """How many folder names two paths share: `labels/train` is nearer to `images/train` than to `images/val`."""
    ours, theirs = posixpath.dirname(first).split("/"), posixpath.dirname(second).split("/")
    return len(set(ours) & set(theirs)), -abs(len(ours) - len(theirs))


def nearby_images(source: Source) -> list[str]:
    """The images under `images`; else under `path`; else in the usual folders beside the annotations."""
    if source.images is not None:
        return [file for file in storage.walk(source.images) if is_image(file)]
    if source.image_stems:
        return [file for file in source.files if is_image(file)]
    roots = source.roots(source.files[0]) if source.files else ()
    found = (f"{root}/{name}" for root in roots for name in storage.list_folder(root).files)
    return [file for file in found if is_image(file)]


def paired_files(source: Source, *suffixes: str) -> dict[str, str]:
    """For each file with one of these endings that is named after an image, that image."""
    present = tuple(suffix for suffix in sorted(suffixes) if source.with_suffix(suffix))
    if present not in source.paired:
        source.paired[present] = _pairs(source, source.with_suffix(*present))
    return source.paired[present]


def _pairs(source: Source, files: list[str]) -> dict[str, str]:
    by_stem = defaultdict(list)
    for image in nearby_images(source) if files else ():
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
