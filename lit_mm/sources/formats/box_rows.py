"""Records that hold boxes, read as far as one record allows: what their numbers mean is settled later.

The boxes are a list beside a list of categories, four columns, or Hugging Face's nested `objects`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import cast

from lit_mm.errors import DataError
from lit_mm.samples import Box, ImageRef, Object, Polygon, Sample
from lit_mm.sources.diagnostics.field_kinds import as_share
from lit_mm.sources.formats.shapes import stated_size
from lit_mm.sources.parsing.records import (
    Record,
    as_cell_list,
    as_flag,
    as_id,
    as_number,
    as_numbers,
    as_text,
    as_texts,
    parsed_text,
)
from lit_mm.sources.parsing.tables import fold
from lit_mm.sources.source import Source

ANY_ORDER = ("xyxy", "xywh", "cxcywh")
_CLASS_FIELDS = (
    *("class_name", "category_name", "label_name", "class", "classes"),
    *("categories", "class_id", "category_id", "label_id"),
)
_CLASS_LIKE = re.compile(r"name|.*(type|class|label|category|species|breed)")
_OPEN_IMAGES_CODE = re.compile(r"/[mg]/\w+")
"""Open Images looked for a few categories in each image, and says nothing of the others."""
_NEVER_A_CLASS = (
    *("id", "image", "image_id", "id_code", "split", "confidence", "area", "angle", "rotation"),
    *("crowd", "difficult"),
    *(prefix + side for prefix in ("", "image_", "img_") for side in ("width", "height")),
)
_CORNERS = (
    *("xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2"),
    *("left top right bottom", "minx miny maxx maxy", "xtl ytl xbr ybr"),
)
_STARTS = {
    **dict.fromkeys(("cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre"), ("cxcywh",)),
    **dict.fromkeys(("xmin ymin", "left top", "x0 y0", "x1 y1"), ("xywh",)),
    "x y": ("xywh", "cxcywh"),
}


@dataclass(frozen=True)
class Spelling:
    """The fields that hold a record's boxes, and what their names say."""

    fields: tuple[str, ...]
    orders: tuple[str, ...] = ANY_ORDER
    """Those that the names allow."""
    xyxy_by_default: bool = False
    """True for the layout format's own fields: xyxy unless the numbers object."""


_COLUMNS = [
    *(Spelling(tuple(p + n for n in names.split()), ("xyxy",)) for p in ("", "bbox", "box") for names in _CORNERS),
    *(
        Spelling((*(start + name for name in names.split()), *(side + name for name in sides)), orders)
        for (start, side), (names, orders), sides in product(
            (("bbox", "bbox"), ("box", "box"), ("", "bbox"), ("", "box"), ("", "")),
            _STARTS.items(),
            (("w", "h"), ("width", "height")),
        )
    ),
]


@dataclass(frozen=True)
class BoxRow:
    sample: Sample
    """Without its objects."""
    where: str
    spelling: Spelling
    objects: tuple[Object, ...] = ()
    """Their `box` holds the record's four numbers as they are written."""
    joins: bool = False
    """True in a table with a row per object, whose rows for one image make one sample."""
    optional: bool = False
    """True for `objects` beside a caption, which can still serve if the boxes cannot be read."""


def box_columns(record: Record) -> Spelling | None:
    return _columns_among(tuple(name for name in record.values if name not in record.values.hidden))


@lru_cache(maxsize=256)
def _columns_among(fields: tuple[object, ...]) -> Spelling | None:
    names = set(map(fold, fields))
    return next((known for known in _COLUMNS if names.issuperset(known.fields)), None)


def has_nested_boxes(source: Source, record: Record) -> bool:
    """Whether its `objects` are boxes, and not words, say."""
    items = as_cell_list(record.look("objects"))
    if isinstance(text := record.look("objects"), str) and text.lstrip().startswith("{"):
        items = as_cell_list(f"[{text}]")
    first = Record(dict(items[0]), source.columns) if items and isinstance(items[0], Mapping) else Record({})
    return first.has("boxes") or first.has("box") or box_columns(first) is not None


def box_row(source: Source, file: str, record: Record) -> BoxRow:
    if record.is_named("phrase") or (record.has("phrase") and not class_field(source, record)):
        return _phrase_row(source, file, record)
    if record.look("boxes", "quads") is None and record.has("objects"):
        return _nested_row(source, file, record)
    if record.look("boxes", "quads") is None and (columns := box_columns(record)):
        return _column_row(source, file, record, columns)
    is_layout = record.has("image") and (record.has("categories") or record.has("caption"))
    if not is_layout or isinstance(next(iter(as_cell_list(record.look("boxes"))), None), Mapping):
        return _cell_row(source, file, record)
    return _layout_row(source, file, record)


def _layout_row(source: Source, file: str, record: Record) -> BoxRow:
    image = source.image(record.need("image"), file, stated_size(record.get("width"), record.get("height")))
    captions, names = [as_text(text, "caption").strip() for text in as_texts(record.get("caption"))], None
    if record.has("categories"):
        names = [
            source.class_name(as_text(name, "category").strip()) for name in as_cell_list(record.get("categories"))
        ]
    elif len(captions) - 1 == len(_shapes(record, "boxes", 4) or _shapes(record, "quads", 8)) > 0:
        captions, names = captions[:1], captions[1:]  # The scene's caption, then one per object.
    _, objects = _objects(source, record, names)
    sample = Sample(
        record.key(),
        (image,),
        captions=tuple(filter(None, captions)),
        parallels=tuple(source.image(name, file) for name in as_texts(record.get("parallels"))),
        fields=record.others("id", "image", "caption", "boxes", "quads", "categories", "parallels"),
    )
    orders = ANY_ORDER if any(item.box for item in objects) else ("xyxy",)
    spelling = Spelling((str(record.field_for("boxes", "quads")),), orders, xyxy_by_default=True)
    return BoxRow(sample, source.where, spelling, objects, _is_bare(record.look("boxes", "quads")))


def _column_row(source: Source, file: str, record: Record, columns: Spelling) -> BoxRow:
    image = _image(source, file, record, sides_are_the_box="width" in columns.fields)
    _, objects = _objects(source, record)
    is_absent, sample = is_negative(record), _sample(record, image.name, image)
    is_federated = _OPEN_IMAGES_CODE.fullmatch(str(record.look("label_name")))
    if is_federated or is_absent or not objects:
        label = record.get(class_field(source, record) or "categories")
        names = (source.class_name(str(label).strip()),) if isinstance(label, str | int) else ()
        absent, unboxed = names if is_absent else (), () if is_absent or objects else names
        sample = replace(sample, absent=absent if is_federated else None, incomplete=unboxed)
    return BoxRow(sample, source.where, columns, () if is_absent else objects, joins=True)


def is_negative(record: Record) -> bool:
    """Whether a confidence of 0 says that the row's class was looked for and not found."""
    return as_share(record.look("confidence")) in (0, 1) and as_share(record.get("confidence")) == 0


def _phrase_row(source: Source, file: str, record: Record) -> BoxRow:
    """What is asked for, with its box."""
    image, (spelling, boxes) = _image(source, file, record), _boxes(record)
    phrases = tuple(as_text(phrase, "phrase").strip() for phrase in as_texts(record.need("phrase")))
    if len(boxes) not in (1, len(phrases)):
        raise DataError(f"{len(phrases)} phrases do not match {len(boxes)} boxes.")
    each = [phrases] if len(boxes) == 1 else [(phrase,) for phrase in phrases]
    objects = tuple(Object("", _box(boxes, at), phrases=own) for at, own in enumerate(each))
    return BoxRow(_sample(record, record.key() if record.has("image") else "", image), source.where, spelling, objects)


def _cell_row(source: Source, file: str, record: Record) -> BoxRow:
    image, cell = _image(source, file, record), record.look("boxes", "quads")
    joins = _is_bare(cell) or not as_cell_list(cell)
    spelling, objects = _objects(source, record)
    key = image.name if joins else record.key() if record.has("image") else ""
    return BoxRow(_sample(record, key, image), source.where, spelling, objects, joins)


def _nested_row(source: Source, file: str, record: Record) -> BoxRow:
    image, spelling, objects = _image(source, file, record), Spelling(("objects",)), list[Object]()
    for item in as_cell_list(record.opened("objects")):
        inner, found = _objects(source, Record(item, source.columns))
        spelling = replace(inner, fields=tuple(f"objects.{name}" for name in inner.fields)) if found else spelling
        objects += found
    return BoxRow(_sample(record, record.key(), image), source.where, spelling, tuple(objects))


def _is_bare(cell: object) -> bool:
    """One box, and not a list of boxes."""
    items = as_cell_list(cell)
    return isinstance(cell, Mapping) or (bool(items) and not isinstance(items[0], list | Mapping))


def image_name(record: Record) -> object:
    """Tables often name an image by its id, which is its file's name without the ending."""
    if not record.has("image") and (name := record.get("image_id", "id_code", "id")) is not None:
        return as_id(name)
    return record.need("image")


def _image(source: Source, file: str, record: Record, sides_are_the_box: bool = False) -> ImageRef:
    prefixes = ("image_", "img_") if sides_are_the_box else ("image_", "img_", "")
    size = stated_size(*(record.get(*(prefix + side for prefix in prefixes)) for side in ("width", "height")))
    return source.image(image_name(record), file, size)


def _sample(record: Record, key: str, image: ImageRef) -> Sample:
    captions = [as_text(text, "caption").strip() for text in as_texts(record.get("caption"))]
    return Sample(key, (image,), captions=tuple(filter(None, captions)), fields=record.unread())


def _objects(source: Source, record: Record, names: list[str] | None = None) -> tuple[Spelling, tuple[Object, ...]]:
    """Of a record for one object, or of one that holds a list per field."""
    spelling, boxes = _boxes(record)
    quads = _shapes(record, "quads", 8)
    count = max(len(boxes), len(quads))
    if not (count or names):
        return spelling, ()
    turn = record.field_for("angle", "rotation")
    if turn and (names is None or isinstance(record.look(turn), list)) and any(as_numbers(record.get(turn), turn)):
        path = record.values.path_of(turn)
        raise DataError(f"`{path}` turns the box, which is not read. To take it as upright, set `ignore: [{path}]`.")
    names = _categories(source, record, count) if names is None else names
    crowd, difficult = _flags(record, count, "crowd"), _flags(record, count, "difficult")
    if {len(part) for part in (boxes, quads) if part} | {len(names), len(crowd), len(difficult)} != {count}:
        raise DataError(f"{len(names)} categories do not match {count} boxes, or their flags or oriented boxes.")
    objects = [
        Object(name, _box(boxes, at), quads[at] if quads else None, crowd=crowd[at], difficult=difficult[at])
        for at, name in enumerate(names)
    ]
    unannotated = _shapes(record, f"{spelling.fields[0]}_ignore", 4)  # As MMDetection lists them.
    return spelling, (*objects, *(Object("ignore", cast(Box, box)) for box in unannotated))


def _box(boxes: list[Polygon], at: int) -> Box | None:
    return cast(Box, boxes[at]) if boxes else None


def _boxes(record: Record) -> tuple[Spelling, list[Polygon]]:
    if (field := record.field_for("boxes", "box")) is None and (columns := box_columns(record)):
        cells = [as_cell_list(record.get(name)) for name in columns.fields]
        if len(set(map(len, cells))) > 1:
            raise DataError(f"only some of {', '.join(columns.fields)} are filled.")
        rows = [numbers for numbers in zip(*cells, strict=True) if not all(map(_is_blank, numbers))]
        return columns, [tuple(map(as_number, numbers, columns.fields)) for numbers in rows]
    role = "boxes" if record.field_for("boxes") else "box"
    items = as_cell_list(record.opened(role))
    if not items or not isinstance(items[0], Mapping):
        return Spelling((str(field),), ANY_ORDER if items else ("xyxy",)), _shapes(record, role, 4)
    if (columns := box_columns(Record(items[0]))) is None:
        raise DataError(f"cannot tell a box from the fields {', '.join(map(str, items[0]))} of `{field}`.")
    return columns, [tuple(as_number(Record(item).need(name), name) for name in columns.fields) for item in items]


def _is_blank(value: object) -> bool:
    return str(value).strip().lower() in ("", "nan")


def _shapes(record: Record, role: str, count: int) -> list[Polygon]:
    if (value := record.get(role)) is None:
        return []
    if isinstance(value, str) and parsed_text(value) is None:  # As numpy prints an array, or with no brackets.
        value = re.split(r"[\s,;]+", value.strip("[]() "))
    items = as_cell_list(value)
    return [
        as_numbers(item, f"each of the {role}", count)
        for item in (items if not items or isinstance(items[0], list) else [items])
    ]


def _flags(record: Record, count: int, role: str) -> list[bool]:
    """Open Images writes -1 where it does not know."""
    values = as_cell_list(record.get(role)) or [None]
    return [str(value) != "-1" and as_flag(value, role) for value in values] * (count if len(values) == 1 else 1)


def class_field(source: Source, record: Record) -> str | None:
    """The role or field that holds the record's category. Beside a caption, none is guessed."""
    if "categories" in source.columns:
        return "categories"
    alike = (name for name in record.values if _CLASS_LIKE.fullmatch(fold(name)) and record.has(name))
    if known := next(filter(record.has, _CLASS_FIELDS), None):
        return known
    return found[0] if len(found := list(alike)) == 1 and not record.has("caption") else None


def is_guessed(field: str) -> bool:
    """Whether `class_field` took it only for how its name ends."""
    return field not in _CLASS_FIELDS


def _may_be_class(record: Record, name: object) -> bool:
    plain = Record({name: 1})
    is_spare = name not in record.values.read and name not in record.values.hidden
    return bool(name) and is_spare and not any(map(plain.has, _NEVER_A_CLASS))


def class_names(source: Source, record: Record, field: str) -> list[str]:
    names = [source.class_name(name) for name in map(as_id, as_cell_list(record.get(field))) if name]
    if is_guessed(field):
        source.notes[f"the categories are taken from `{field}`. Set `columns: {{categories: FIELD}}` to choose"] = 1
        if rivals := [str(name) for name in record.values if _may_be_class(record, name)]:
            source.doubt(
                "a guessed class field",
                f"cannot tell which of {', '.join([field, *rivals[:20]])} holds the class. "
                "Name it with `columns: {categories: FIELD}`.",
            )
    return names


def _categories(source: Source, record: Record, count: int) -> list[str]:
    if field := class_field(source, record):
        record.need(field)
        return class_names(source, record, field)
    if spare := [str(name) for name in record.values if name not in record.values.read and record.has(name)]:
        paths = ", ".join(map(record.values.path_of, spare))
        raise DataError(
            f"no field is known to hold the category. Name it with `columns: {{categories: FIELD}}`, "
            f"or, to call every box `object`, set `ignore: [{paths}]`."
        )
    source.notes["the boxes have no category, so each is called `object`"] = 1
    return ["object"] * count
