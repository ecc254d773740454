"""The layout that COCO's caption and object files share: images, and annotations that point at them by id."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef
from lit_mm.sources import storage
from lit_mm.sources.parsing import jsonfiles
from lit_mm.sources.parsing.records import Record, as_id, as_list, as_number
from lit_mm.sources.source import Source

T = TypeVar("T")


def coco_kind(file: str) -> str | None:
    """`caption` or `bbox` for a COCO file, by what its annotations hold; else None."""
    if storage.suffix(file) not in (".json", ".jsonl"):
        return None
    small = jsonfiles.first_value(file)
    if small is not None and not (isinstance(small, dict) and Record(small).has("annotations")):
        return None
    if jsonfiles.first_key(file, ("file_name", "question_id", "question", "conversations")) != "file_name":
        return None
    kind = jsonfiles.first_key(file, ("caption", "bbox", "segmentation"))
    if kind == "caption" and jsonfiles.first_key(file, ("original_id", "caption")) == "original_id":
        kind = jsonfiles.first_key(file, ("bbox",)) or kind  # MDETR's files put a caption on each image.
    if kind is None:
        return "bbox" if small is not None and Record(small).has("categories") else None
    return "caption" if kind == "caption" else "bbox"


def stated_size(width: object, height: object) -> tuple[int, int] | None:
    """Some tools write 0 for a size that they do not know."""
    size = int(as_number(width or 0, "the width")), int(as_number(height or 0, "the height"))
    return size if min(size) > 0 else None


def annotated_images(
    source: Source, file: str, document: Record, parse: Callable[[Record, ImageRef], T | None]
) -> Iterator[tuple[str, ImageRef, list[T], dict[str, Any]]]:
    """Id, image, parsed annotations and other fields of each image, in the file's order."""
    if not isinstance(document.look("images"), list):
        raise DataError(f"{file}: a COCO file needs a list of `images`. Check `format`.")
    images: dict[str, tuple[ImageRef, list[T], dict[str, Any]]] = {}

    def add_image(record: Record) -> None:
        key = as_id(record.need("id"))
        if key in images:
            raise DataError(f"two images have the id {key}.")
        name = record.need("image") if "image" in source.columns else record.get("file_name") or record.need("image")
        image = source.image(name, file, stated_size(record.get("width"), record.get("height")))
        images[key] = image, [], record.others("id", "image", "width", "height", "coco_url", "flickr_url")

    def add_annotation(record: Record) -> None:
        key = as_id(record.need("image_id"))
        if key not in images:
            raise DataError(f"no image has the id {key}.")
        if (parsed := parse(record, images[key][0])) is not None:
            images[key][1].append(parsed)

    for number, values in enumerate(document.whole("images"), 1):
        source.parse(f"{file}, image {number}", values, add_image, "images")
    for number, values in enumerate(as_list(document.whole("annotations")), 1):
        source.parse(f"{file}, annotation {number}", values, add_annotation, "annotations")
    for key, (image, annotations, fields) in images.items():
        yield key, image, annotations, fields
