"""A folder of images, with or without a subfolder per category."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from lit_mm.runtime.validation import Flag, checked
from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.unused_files import seeming_masks
from lit_mm.sources.images import pictures_in
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import is_split, path_split, split_name

_Place = tuple[str, ...]
"""The names of the folders on the way to an image."""


@dataclass
@checked
class ImageFolder(Reader):
    """The folder of an image, unless it is the top one or a split, is its category and its caption.

    Where folders of one name lie in different places, as `Greek/character01` and `Latin/character01` do, every
    category is its path.
    """

    paths: Flag | None = None
    """Whether a category is its folder's path, and not its name. Default: only where names collide."""

    task = "caption"
    provides = ("images", "captions", "objects")

    def recognise(self, source: Source) -> list[str]:
        return pictures_in(source.files)

    def files(self, source: Source) -> list[str]:
        return source.of_split(self.recognise(source))

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        homes = _label_folders(source, self.recognise(source))
        paths = {} if self.paths is False else _paths(source, homes, files, always=bool(self.paths))
        if masks := sorted(set(seeming_masks(source)).intersection(files)):
            source.notes[f"images that seem to be masks are read as any other, as {source.relative(masks[0])} is"] = 1
        for file in files:
            image, home = source.paired_image(file), storage.parent(file)
            label = (paths[home],) if home in paths else homes[home][-1:]
            yield Sample(posixpath.splitext(image.name)[0], (image,), captions=label, objects=tuple(map(Object, label)))


def _label_folders(source: Source, images: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each folder of images, the names on the way to it that are no split and not `images`."""
    homes = {storage.parent(image): image for image in images}
    with_categories = {storage.parent(home) for home in homes if not is_split(posixpath.basename(home))}
    found = {}
    for home, image in homes.items():
        names = source.name_of_image(image).split("/")[:-1]
        found[home] = tuple(name for name in names if not is_split(name) and name.lower() != "images")
        above = storage.parent(home)
        has_splits = f"{above}/val" in homes or f"{above}/test" in homes
        if home == f"{above}/train" and above in with_categories and not has_splits:
            found[home] += ("train",)  # Beside `bus` and `car`, it is a category.
    return found


def _paths(source: Source, homes: Mapping[str, _Place], files: Sequence[str], always: bool) -> dict[str, str]:
    """Each folder's category as a path, without what all start with. Empty unless names collide within a split.

    The other splits are looked at too, so that a category has one name in all of them.
    """
    chosen, top = set(map(storage.parent, files)), posixpath.basename(source.folder)
    splits: dict[str, dict[str, _Place]] = {}
    for home, names in homes.items():
        if names and (split := "chosen" if home in chosen else path_split(source.relative(home) + "/")):
            splits.setdefault(split, {})[home] = _place(top, names)
    places = {home: place for found in splits.values() for home, place in found.items()}
    shared = len(posixpath.commonprefix([place[:-1] for place in places.values()]))

    def colliding(key: Callable[[_Place], _Place]) -> str:
        pair = next(filter(None, (_collision(found.values(), key) for found in splits.values())), ())
        return " and ".join("/".join(place[shared:]) for place in pair)

    if not always:
        fix = "Set `format: {{name: imagefolder, paths: {}}}` to take the {}"
        if not (pair := colliding(_without_batch_numbers)):
            if pair := colliding(tuple):
                source.notes[f"{pair} are one category. {fix.format('true', 'paths')}"] = 1
            return {}
        source.notes[f"categories are named by their paths, as {pair} end alike. {fix.format('false', 'names')}"] = 1
    return {home: "/".join(place[shared:]) for home, place in places.items()}


def _place(top: str, names: _Place) -> _Place:
    """Without folders that speak of a split, as `seg_train` does, or repeat their parent, as unpacking makes them."""
    above = [name for name, _ in groupby((top, *names[:-1]))][1:]
    return (*(name for name in above if not split_name(name)), names[-1])


def _without_batch_numbers(place: _Place) -> _Place:
    """`day1/cat` and `day2/cat` are one class in two batches, but a numbered name may count anew in each folder."""
    return place if re.search(r"\d", place[-1]) else tuple(re.sub(r"\d+", "0", name) for name in place)


def _collision(places: Iterable[_Place], key: Callable[[_Place], _Place]) -> tuple[_Place, ...]:
    """The first two places that end in one name and differ by `key`."""
    by_name: dict[str, _Place] = {}
    for place in places:
        if key(first := by_name.setdefault(place[-1], place)) != key(place):
            return first, place
    return ()
