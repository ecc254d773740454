"""Settle what the numbers of a dataset's boxes mean, by looking at all of them, and make the samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from lit_mm.errors import BadSample, DataError
from lit_mm.samples import Box, ImageRef, Polygon, Sample, Size
from lit_mm.sources.diagnostics.field_kinds import as_yaml, kind_of
from lit_mm.sources.formats.box_rows import ANY_ORDER, BoxRow, Spelling
from lit_mm.sources.formats.shapes import boxed_sample, make_object
from lit_mm.sources.headers import sized
from lit_mm.sources.images import place_of
from lit_mm.sources.parsing.box_formats import (
    FULL_SIDE,
    LARGEST_FRACTION,
    BoxFormat,
    as_corners,
    in_pixels,
    parse_box_format,
)
from lit_mm.sources.source import Source

_MEASURED_ROWS = 1000
"""Each costs a look at an image's header, so of more rows this many are taken, evenly spread."""
_OVERHANG = 0.02
"""The share of a side by which a box may stick out of its image and still fit."""
_FAULTY_SHARE = 0.1
"""Of the boxes, the most that may fail to fit under the right format."""
_SAYS_CORNERS = ("boxes", "bndboxes")

_Placed = tuple[Polygon, Size | None]
"""A box's numbers, and the size of its image if that can be read."""


@dataclass(frozen=True)
class _Doubt:
    candidates: Sequence[BoxFormat]
    cause: str


def settled(source: Source, rows: Iterable[Sample | BoxRow], joined_last: bool = False) -> Iterator[Sample]:
    """The samples, with the rows of one object each joined by image.

    With `joined_last`, those come after all others and have their image's name as key.
    """
    held: list[Sample | BoxRow] = []
    for row in rows:
        if held or isinstance(row, BoxRow):
            held.append(row)
        else:
            yield row
    by_spelling: dict[Spelling, list[BoxRow]] = defaultdict(list)
    for row in held:
        if isinstance(row, BoxRow) and row.objects:
            by_spelling[row.spelling].append(row)
    if source.box_format is not None and not by_spelling:
        source.notes["`box_format` has no effect, as no record holds a box"] = 1
    formats = {spelling: _format_of(source, spelling, own) for spelling, own in by_spelling.items()}
    categories = {item.category for own in by_spelling.values() for row in own for item in row.objects}
    samples: dict[object, Sample] = {}
    if joined_last:
        held.sort(key=lambda row: isinstance(row, BoxRow) and row.joins)
    for number, row in enumerate(held):
        if isinstance(row, Sample):
            samples[number] = row
        elif sample := source.attempt(row.where, _finished, source, row, formats.get(row.spelling)):
            if not categories.issuperset(sample.incomplete):  # A row without a box whose class is "No finding", say.
                sample = replace(sample, incomplete=())
            place = place_of(sample.image) if row.joins else number
            if place in samples:
                sample = _joined(source, samples[place], sample, row.where)
            samples[place] = replace(sample, key=sample.image.name) if row.joins and joined_last else sample
    yield from samples.values()


def _joined(source: Source, first: Sample, later: Sample, where: str) -> Sample:
    if later.captions not in ((), first.captions):
        source.unused.name("caption")
    if first.image.width and later.image.width and first.image.size != later.image.size:
        source.notes["rows for one image give it different sizes, and the first is taken"] += 1
    for name, value in first.fields.items():
        by_another = (
            kind_of(name) == "annotator" and later.fields.get(name) != value and not source.ignored.covers(name)
        )
        if by_another and {item.category for item in first.objects} & {item.category for item in later.objects}:
            fix = f"Keep one's boxes with `where: {{{as_yaml(name)}: {value!r}}}`, or set `ignore: [{as_yaml(name)}]`."
            source.doubt(f"`{name}`", f"several people boxed this image, so objects count twice. {fix}", where=where)
    incomplete = tuple(sorted({*first.incomplete, *later.incomplete}))
    absent = first.absent if later.absent is None else (first.absent or ()) + later.absent
    objects = first.objects + later.objects
    return replace(first, key=first.image.name, objects=objects, incomplete=incomplete, absent=absent)


def _finished(source: Source, row: BoxRow, format: BoxFormat | None) -> Sample:
    if format is None or not row.objects:
        return row.sample
    unit = "fractions" if format.order == "xyxy" and _has_own_unit(source, row) else format.unit
    if unit != format.unit:
        source.notes["records with boxes in fractions stand among records in pixels, and are read as fractions"] += 1
    image = row.sample.image if unit == "pixels" else _measured(source, row.sample.image)
    if image is None:
        return row.sample  # It is reported as bad when it is used.
    size = (1, 1) if unit == "pixels" else image.size
    objects = []
    for item in row.objects:
        box = _in_pixels(item.box, BoxFormat(format.order, unit), size) if item.box else None
        quad = in_pixels(item.quad, unit, size) if item.quad else None
        marks = {"crowd": item.crowd, "difficult": item.difficult, "phrases": item.phrases}
        objects.append(make_object(source, item.category, box, quad, **marks))
    boxed = boxed_sample("", image, objects)
    return replace(row.sample, images=(image,), objects=boxed.objects, incomplete=boxed.incomplete)


def _in_pixels(numbers: Polygon, format: BoxFormat, size: Size) -> Box:
    x0, y0, x1, y1 = in_pixels(as_corners(numbers, format.order), format.unit, size)
    return x0, y0, x1, y1


def _measured(source: Source, image: ImageRef) -> ImageRef | None:
    try:
        return image if image.width else replace(sized(source.readable(image)), path=image.path)
    except BadSample:
        return None


def _largest(rows: Iterable[BoxRow]) -> float:
    return max(max((*(item.box or ()), *(item.quad or ()))) for row in rows for item in row.objects)


def _unit_of(rows: Iterable[BoxRow]) -> str:
    return "fractions" if _largest(rows) < LARGEST_FRACTION else "pixels"


def _has_own_unit(source: Source, row: BoxRow) -> bool:
    """A layout record may be in fractions among records in pixels. Whole numbers, as in `[0, 0, 1, 1]`, never are."""
    if not row.spelling.xyxy_by_default or _unit_of([row]) == "pixels" or parse_box_format(source.box_format).unit:
        return False
    return any(value % 1 for item in row.objects for value in item.box or item.quad or ())


def _format_of(source: Source, spelling: Spelling, rows: Sequence[BoxRow]) -> BoxFormat | None:
    """None where the boxes are to be left unread."""
    given, fields = parse_box_format(source.box_format), ", ".join(spelling.fields)
    if given.order and spelling.orders != ANY_ORDER and given.order not in spelling.orders:
        raise DataError(
            f"{rows[0].where}: the fields {fields} hold {spelling.orders[0]}, and `box_format` says {given.order}. "
            f"Set `box_format: {BoxFormat(spelling.orders[0], given.unit)}`."
        )
    if given.order and given.unit:
        return given
    found = _by_numbers(source, spelling, rows, given)
    by_default = spelling.xyxy_by_default and not given.unit and (given.order == "xyxy" or not given.order)
    if isinstance(found, BoxFormat):
        if by_default and found.order == "xyxy":
            return found
        if source.box_format is None or found.unit != (given.unit or "pixels"):
            source.notes[f"the boxes in {fields} are read as {found}. Set `box_format: {found}` to silence this"] = 1
        return found
    choices = " or ".join(f"`box_format: {candidate}`" for candidate in found.candidates)
    message = f"cannot tell how the boxes in {fields} are written: {found.cause}. Set {choices}"
    if by_default and not _inside_out(rows):
        source.doubt(f"the boxes in {fields}", f"{message}.", count=len(rows), where=rows[0].where)
        source.notes[f"{message}. They are read as xyxy"] = 1
        return BoxFormat("xyxy", _unit_of(rows))
    if source.box_format is None and all(row.optional for row in rows):
        source.notes[f"{message}. They are not read"] = 1
        return None
    raise DataError(f"{rows[0].where}: {message}.")


def _inside_out(rows: Iterable[BoxRow]) -> int:
    """How many boxes cannot be xyxy."""
    return sum(box[2] < box[0] or box[3] < box[1] for row in rows for item in row.objects if (box := item.box))


def _by_numbers(source: Source, spelling: Spelling, rows: Sequence[BoxRow], given: BoxFormat) -> BoxFormat | _Doubt:
    unit = given.unit or _unit_of(rows)
    orders = (given.order,) if given.order else spelling.orders
    says_corners = spelling.xyxy_by_default and spelling.fields[0].lower() in _SAYS_CORNERS
    if not given.order and says_corners and not _inside_out(rows):
        orders = ("xyxy",)
    placed: list[_Placed] = []
    for row in rows[:: -(-len(rows) // _MEASURED_ROWS)]:
        if unit == "pixels" and _has_own_unit(source, row):
            continue
        image = row.sample.image if unit == "fractions" else _measured(source, row.sample.image)
        size = (1000, 1000) if unit == "fractions" else image.size if image else None
        placed += [(item.box, size) for item in row.objects if item.box]
    formats = [BoxFormat(order, unit) for order in orders]
    fitting = _fitting(formats, placed)
    if not given.unit and unit == "pixels" and (rivals := _rival_units(orders, placed)):
        return _Doubt([*(fitting or formats), *rivals], "their numbers do not seem to be pixels of these images")
    if len(formats) == 1 or len(fitting) == 1:
        return (fitting or formats)[0]
    if orders == ("xywh", "cxcywh") and unit == "pixels":  # Plain x and y are a corner, unless the numbers object.
        return formats[0]
    if fitting:
        return _Doubt(fitting, "their numbers fit the images in more than one way")
    return _Doubt(formats, "in no usual way do they all lie inside their images")


def _misfits(format: BoxFormat, placed: Sequence[_Placed]) -> int:
    count = 0
    for numbers, size in placed:
        width, height = size or (10**9, 10**9)
        x0, y0, x1, y1 = _in_pixels(numbers, format, (width, height))
        slack_x, slack_y = (max(1, side * _OVERHANG) for side in size or (0, 0))
        count += not (-slack_x <= x0 < x1 <= width + slack_x and -slack_y <= y0 < y1 <= height + slack_y)
    return count


def _fitting(formats: Sequence[BoxFormat], placed: Sequence[_Placed]) -> list[BoxFormat]:
    """Real datasets hold a few faulty boxes, so a format is ruled out only by clearly more than the best one has."""
    misfits = {format: _misfits(format, placed) for format in formats}
    fewest = min(misfits.values())
    if fewest > _FAULTY_SHARE * len(placed):
        return []
    by_chance = min(2, len(placed) // 50)  # Even where the best format has no misfit, a larger set may have some.
    tolerated = 3 * fewest + by_chance
    return [format for format, count in misfits.items() if count <= tolerated]


def _rival_units(orders: Sequence[str], placed: Sequence[_Placed]) -> list[BoxFormat]:
    """Percent or thousandths, where as pixels many boxes would lie outside, or all crowd into one corner."""
    sides = [max(size) for _, size in placed if size]
    if not sides:
        return []
    as_pixels = min(_misfits(BoxFormat(order, "pixels"), placed) for order in orders)
    for unit in ("percent", "thousandths"):
        if fitting := _fitting([BoxFormat(order, unit) for order in orders], placed):
            reach = max(max(as_corners(numbers, fitting[0].order)) for numbers, _ in placed) / FULL_SIDE[unit]
            crowded = len(placed) >= 8 and 0.8 < reach <= 1 + _OVERHANG and median(sides) > 1.5 * FULL_SIDE[unit]
            return fitting if crowded or as_pixels > len(placed) / 4 else []
    return []
