"""CVAT's XML for images."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lit_mm.errors import ConfigError, DataError
from lit_mm.samples import Object, Sample, Size
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats import shapes
from lit_mm.sources.formats.annotation_files import as_label, one_per_image, some_fit
from lit_mm.sources.parsing.records import as_flag, as_number, as_numbers
from lit_mm.sources.parsing.run_lengths import check_runs, checked_size
from lit_mm.sources.parsing.xmlfiles import Node, attribute, child, children, read_xml, text_of
from lit_mm.sources.source import Reader, Source
from lit_mm.sources.splits import in_split, path_split
from lit_mm.sources.textfiles import head

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_WITHOUT_AREA = ("points", "polyline", "cuboid", "skeleton")
_REPEATED = frozenset(("image", "track", "label", "attribute", "tag", *_WITH_AREA, *_WITHOUT_AREA))
_FLAGS = {"difficult": "difficult", "iscrowd": "crowd", "is_crowd": "crowd"}


class Cvat(Reader):
    """Boxes, polygons, ellipses and masks are objects. The image's tags are its caption."""

    task = ("detection", "caption")
    provides = ("objects", "captions")

    def recognise(self, source: Source) -> list[str]:
        files = source.with_suffix(".xml")
        return list(filter(_is_cvat, files)) if some_fit(files, _is_cvat) else []

    def files(self, source: Source) -> list[str]:
        """A project's one file holds all its splits, as the `subset` of each image."""
        files = self.recognise(source) if source.is_folder else source.files
        return files if source.split and all(_has_subsets(source, file) for file in files) else source.of_split(files)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        return one_per_image(source, (found for file in files for found in _samples(source, file)))


def _is_cvat(file: str) -> bool:
    return re.search(r"<annotations\b[^>]*>.*<(version|meta|image|track)\b", head(file), re.DOTALL) is not None


def _has_subsets(source: Source, file: str) -> bool:
    """A file in a split's own folder is all of that split, whatever its task was called."""
    named = re.search(r'<image\b[^>]*\bsubset=(?!"default")', head(file, 1 << 20))
    return named is not None and not path_split(source.relative(file))


def _content(file: str) -> Node:
    tag, content = read_xml(file, _REPEATED)
    if tag != "annotations":
        raise DataError(f"the root element is <{tag}>, not CVAT's <annotations>.")
    if "track" in content:
        raise DataError('it holds the <track> elements of "CVAT for video". Export it as "CVAT for images".')
    return content


def _samples(source: Source, file: str) -> Iterator[tuple[str, Sample | None]]:
    if (content := source.attempt(file, _content, file)) is None:
        return
    with source.record(content) as record:
        _declare_categories(source, record.values)
        images = children(record.values, "image")
        subsets = [attribute(image, "subset") for image in images]
        known = sorted(set(filter(None, subsets)))
        split = source.split if _has_subsets(source, file) else None
        wanted = [name for name in known if split is None or in_split(name, split)]
        if known and not wanted:
            raise ConfigError(f"{file} has no split {source.split!r}. It has: {', '.join(known)}.")
        if source.split is None and _has_subsets(source, file):
            source.splits.update(known)
        for number, (image, subset) in enumerate(zip(images, subsets, strict=True), 1):
            if subset is None or subset in wanted:
                where = f"{file}, image {number}"
                yield where, source.attempt(where, _sample, source, file, image, subset)
            else:
                use_whole(image)


def _declare_categories(source: Source, root: Node) -> None:
    """Only labels that are made for shapes with an area: one of the type `any` may as well be a tag."""
    meta = child(root, "meta") or {}
    for holder in filter(None, (child(meta, name) for name in ("project", "task", "job"))):
        for label in children(child(holder, "labels") or {}, "label"):
            name, kind = text_of(label, "name"), text_of(label, "type")
            if name and kind in ("rectangle", "bbox", "polygon", "ellipse", "mask"):
                source.categories.append(as_label(name))


def _need(node: Node, name: str) -> str:
    if (text := attribute(node, name)) is None:
        raise DataError(f"it has no `{name}`.")
    return text


def _sample(source: Source, file: str, node: Node, subset: str | None) -> Sample:
    name, size = _need(node, "name"), shapes.stated_size(attribute(node, "width"), attribute(node, "height"))
    roots = source.roots(file)
    if subset:
        roots = (*(f"{root}/{subset}" for root in roots), *roots)
    found = [
        source.attempt(f"{source.where}, {kind} {number}", _shape, source, kind, shape, size)
        for kind in (*_WITH_AREA, *_WITHOUT_AREA)
        for number, shape in enumerate(children(node, kind), 1)
    ]
    tags = ", ".join(_need(tag, "label") for tag in children(node, "tag"))
    return shapes.boxed_sample(
        posixpath.splitext(name)[0] if storage.suffix(name) else name,
        source.finder.find(name, roots, size),
        shapes.grouped(filter(None, found)),
        captions=(tags,) if tags else (),
        fields={"subset": subset} if subset else {},
    )


def _shape(source: Source, kind: str, node: Node, size: Size | None) -> tuple[Object, str | None]:
    """The object, and its group. Grouped outlines are parts of one object, but a box is always a whole one."""
    if kind in _WITHOUT_AREA:
        use_whole(node)
        return shapes.leave_out_shape(source, as_label(attribute(node, "label")), kind), None
    item, marks = _object(source, kind, node, size), {}
    for own in children(node, "attribute"):
        name, value = _need(own, "name"), text_of(own)
        if name.lower() in _FLAGS:
            marks[_FLAGS[name.lower()]] = as_flag(value, name)
        else:
            source.unused.name(f"image.{kind}.attribute.{name}")
    group = None if kind == "box" else attribute(node, "group_id")
    item = replace(item, difficult=marks.get("difficult", False), crowd=marks.get("crowd", False))
    return item, None if group == "0" else group


def _object(source: Source, kind: str, node: Node, size: Size | None) -> Object:
    def numbers(*names: str) -> list[float]:
        return [as_number(_need(node, name), name) for name in names]

    def listed(name: str) -> tuple[float, ...]:
        return as_numbers(re.split(r"[,;]", _need(node, name).strip(";")), f"each value of `{name}`")

    label = as_label(_need(node, "label"))
    if kind == "polygon":
        return shapes.polygon_object(source, label, listed("points"))
    if kind == "mask":  # Its runs go row by row through its own box, and start with the background.
        left, top, width, height = numbers("left", "top", "width", "height")
        runs, (columns, rows) = np.array(listed("rle")), checked_size(width, height)
        check_runs(runs, (columns, rows))
        patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs.astype(int)).reshape(rows, columns)
        return shapes.mask_object(source, label, patch, (left, top), size)
    degrees = as_number(attribute(node, "rotation") or 0, "rotation")
    if kind == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        return shapes.ellipse_object(source, label, (x, y), (across, down), degrees)
    item = shapes.make_object(source, label, shapes.checked_box(*numbers("xtl", "ytl", "xbr", "ybr")))
    return shapes.turned_object(item, degrees)
