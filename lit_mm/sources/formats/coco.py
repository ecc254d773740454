"""COCO's files: images and the annotations that point at them, which here are boxes, crowd flags and masks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef, Object, Sample, hull
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats.shapes import boxed_sample, make_object, stated_size, turned_object
from lit_mm.sources.headers import upright_size
from lit_mm.sources.parsing import jsonfiles
from lit_mm.sources.parsing.box_formats import as_corners
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_flag, as_id, as_list, as_number, as_numbers, as_text
from lit_mm.sources.parsing.run_lengths import mask_size
from lit_mm.sources.parsing.tables import plain_name
from lit_mm.sources.source import Reader, Source

T = TypeVar("T")


class Coco(Reader):
    task = "detection"
    provides = ("objects",)

    def recognise(self, source: Source) -> list[str]:
        """COCO's own folder repeats the people in keypoint files, which are passed over."""
        found = [file for file in source.record_files if coco_kind(file) == "bbox"]
        return [file for file in found if storage.stem(file).startswith("instances")] or found

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        for file in files:
            with source.record(read_document(file)) as document:
                yield from _samples(source, file, document)


def _samples(source: Source, file: str, document: Record) -> Iterator[Sample]:
    declared = as_list(document.whole("categories"))
    parent = _roboflow_parent(declared)
    category = partial(_category, source, has_parent=parent is not None)
    pairs = [source.parse(f"{file}, category {n}", row, category, "categories") for n, row in enumerate(declared, 1)]
    names = dict(pair for pair in pairs if pair)
    source.categories += [name for number, name in names.items() if number != parent]
    checks: dict[str, dict[str, tuple[str, ...]]] = {}

    def note_checks(key: str, image: Record) -> None:
        """LVIS says of each image which categories were not found in it, and which were not boxed in full."""
        if image.has("neg_category_ids") or image.has("not_exhaustive_category_ids"):
            checks[key] = {
                part: tuple(_name(names, number) for number in as_list(image.get(field)))
                for part, field in (("absent", "neg_category_ids"), ("incomplete", "not_exhaustive_category_ids"))
            }
        elif image.has("tokens_negative"):  # MDETR boxes only what the caption speaks of.
            checks[key] = {"incomplete": ("",)}

    parse = partial(_object, source, names)
    for key, image, found, fields in annotated_images(source, file, document, parse, note_checks):
        if len(found) == 1 and fields.get("caption"):  # RefCOCO as MDETR saved it.
            found = [replace(found[0], phrases=(str(fields["caption"]),))]
        elif found and fields.get("caption") and "annotations.tokens_positive" in source.unused.counts:
            cause = "ties each box to words of a caption, which cannot be read. Write records of `phrase` and `bbox`"
            source.doubt_field("tokens_positive", f"{cause}. For boxes alone, set `ignore: [tokens_positive]`.")
        yield boxed_sample(key, image, found, fields=fields, **checks.get(key, {}))


def _name(names: Mapping[str, str], number: object) -> str:
    if (category := as_id(number)) not in names:
        raise DataError(f"no category has the id {category}.")
    return names[category]


def _roboflow_parent(declared: list[Any]) -> str | None:
    """The id of a category that stands under "none" and has all others under it. It is the project's name."""
    if len(declared) < 2 or not all(isinstance(values, dict) for values in declared):
        return None
    tops = [values for values in declared if values.get("supercategory") == "none"]
    if len(tops) != 1 or not isinstance(tops[0].get("id"), int | str) or not tops[0].get("name"):
        return None
    is_parent = all(values is tops[0] or values.get("supercategory") == tops[0]["name"] for values in declared)
    return str(tops[0]["id"]).strip() if is_parent else None


def _category(source: Source, record: Record, has_parent: bool) -> tuple[str, str]:
    if has_parent:
        record.get("supercategory")  # It told the parent from the others.
    number, name = as_id(record.need("id")), plain_name(as_text(record.need("name"), "name"))
    if group := record.look("supercategory"):  # It counts as used only for an entry that draws episodes within it.
        source.supercategories[name] = str(group)
    return number, name


def _run_lengths(mask: Mapping[str, Any], image: ImageRef) -> dict[str, Any]:
    rle = {name: mask[name] for name in mask if name in ("size", "counts")}
    size = mask_size(rle)
    if (expected := upright_size(image)) and size != expected:
        raise DataError(
            f"the mask is {size[0]}×{size[1]}, but {image.name} is {expected[0]}×{expected[1]}. "
            "A mask's size is [height, width]."
        )
    return rle


def _object(source: Source, names: Mapping[str, str], record: Record, image: ImageRef) -> Object:
    category, mask = _name(names, record.need("category_id")), record.get("segmentation")
    outlines = [] if isinstance(mask, Mapping) else as_list(mask)
    outlines = [outlines] if outlines and not isinstance(outlines[0], list) else outlines
    polygons = tuple(found for outline in outlines if len(found := as_numbers(outline, "a polygon")) >= 6)
    if any(len(polygon) % 2 for polygon in polygons):
        raise DataError("a polygon has an odd count of numbers.")
    if polygons and not record.get("bbox"):
        box = hull(sum(polygons, ()))
    else:
        box = as_corners(as_numbers(record.need("bbox"), "bbox", 4), "xywh")
    phrases = [
        as_text(Record(item).get("sent", "raw") if isinstance(item, Mapping) else item, "phrase")
        for item in as_list(record.get("sentences", "phrases", "phrase"))
    ]
    item = make_object(
        source,
        category,
        box,
        polygons=polygons,
        rle=_run_lengths(mask, image) if mask and isinstance(mask, Mapping) else None,
        crowd=as_flag(record.get("iscrowd"), "iscrowd"),
        difficult=as_flag(record.get("ignore", "difficult"), "ignore"),
        phrases=tuple(filter(None, phrases)),
    )
    # CVAT writes a rotated box as it was before the turn. An outline is already where it belongs.
    if not polygons and not isinstance(mask, Mapping) and isinstance(record.look("attributes"), Mapping):
        degrees = as_number(record.get("attributes").get("rotation") or 0, "attributes.rotation")
        return turned_object(item, degrees)
    return item


def coco_kind(file: str) -> str | None:
    """`caption` or `bbox` for a COCO file, by what its annotations hold; else None."""
    if storage.suffix(file) not in (".json", ".jsonl"):
        return None
    small = jsonfiles.first_value(file)
    if small is not None and not (isinstance(small, dict) and Record(small).has("annotations")):
        return None
    naming = ("file_name", "coco_url")
    if jsonfiles.first_key(file, (*naming, "question_id", "question", "conversations")) not in naming:
        return None
    kind = jsonfiles.first_key(file, ("caption", "bbox", "segmentation"))
    if kind == "caption" and jsonfiles.first_key(file, ("image_id", "caption")) == "caption":
        kind = jsonfiles.first_key(file, ("bbox",)) or kind  # MDETR's files put a caption on each image.
    if kind is None:
        return "bbox" if small is not None and Record(small).has("categories") else None
    return "caption" if kind == "caption" else "bbox"


def _image_name(source: Source, file: str, record: Record) -> object:
    """LVIS v1 has only `coco_url`, which ends in the path. v0.5 gives the images of 2017 their names of 2014."""
    if "image" in source.columns:
        return record.need("image")
    if record.look("file_name", "image") and not record.has("neg_category_ids"):
        return record.get("file_name", "image")
    name, place = str(record.get("file_name") or ""), str(record.get("coco_url") or "").split("/")[-2:]
    names = list(filter(None, (name, "/".join(place), place[-1], name.rpartition("2014_")[2])))
    found = (name for name in names if source.finder.look(name, source.roots(file)))
    return next(found, names[0]) if names else record.need("image")


def annotated_images(
    source: Source,
    file: str,
    document: Record,
    parse: Callable[[Record, ImageRef], T | None],
    note_image: Callable[[str, Record], None] = lambda key, record: None,
) -> Iterator[tuple[str, ImageRef, list[T], Mapping[str, Any]]]:
    """Id, image, parsed annotations and other fields of each image, in the file's order."""
    if not isinstance(document.look("images"), list):
        raise DataError(f"{file}: a COCO file needs a list of `images`. Check `format`.")
    images: dict[str, tuple[ImageRef, list[T], Mapping[str, Any]]] = {}
    of_other_splits: set[str] = set()

    def add_image(record: Record) -> None:
        key = as_id(record.need("id"))
        if key in images:
            raise DataError(f"two images have the id {key}.")
        if not source.takes(file, record):
            of_other_splits.add(key)
            use_whole(record.values)
            return
        size = stated_size(record.get("width"), record.get("height"))
        image = source.image(_image_name(source, file, record), file, size)
        note_image(key, record)
        images[key] = image, [], record.others("id", "image", "width", "height", "coco_url", "flickr_url")

    def add_annotation(record: Record) -> None:
        key = as_id(record.need("image_id"))
        if key not in images:
            if key not in of_other_splits:
                raise DataError(f"no image has the id {key}.")
            use_whole(record.values)
        elif (parsed := parse(record, images[key][0])) is not None:
            images[key][1].append(parsed)

    for number, values in enumerate(document.whole("images"), 1):
        source.parse(f"{file}, image {number}", values, add_image, "images")
    for number, values in enumerate(as_list(document.whole("annotations")), 1):
        source.parse(f"{file}, annotation {number}", values, add_annotation, "annotations")
    for key, (image, annotations, fields) in images.items():
        yield key, image, annotations, fields
