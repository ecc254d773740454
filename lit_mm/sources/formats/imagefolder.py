"""A folder of images, with or without a subfolder per category."""

import posixpath
from collections.abc import Iterator, Sequence

from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.images import is_image
from lit_mm.sources.source import Reader, Source, is_split


class ImageFolder(Reader):
    """The folder of an image, unless it is the top one or a split, is its category and its caption."""

    task = "caption"
    provides = ("images", "captions", "objects")

    def recognise(self, source: Source) -> list[str]:
        return [file for file in source.files if is_image(file)]

    def files(self, source: Source) -> list[str]:
        return source.of_split(self.recognise(source))

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        # Beside `bus` and `car`, `train` is a category.
        homes = {storage.parent(file) for file in source.files if is_image(file)}
        beside = {storage.parent(home) for home in homes if not is_split(posixpath.basename(home))}
        trains = {
            f"{folder}/train" for folder in beside if f"{folder}/val" not in homes and f"{folder}/test" not in homes
        }
        for file in files:
            image, home = source.paired_image(file), storage.parent(file)
            folders = [name for name in image.name.split("/")[:-1] if not is_split(name) and name.lower() != "images"]
            label = (posixpath.basename(home),) if home in trains else tuple(folders[-1:])
            key = posixpath.splitext(image.name)[0]
            yield Sample(key, (image,), captions=label, objects=tuple(map(Object, label)))
