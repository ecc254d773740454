"""ms-swift's `objects`, which fill the placeholders `<ref-object>` and `<bbox>` in order."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Message, Object, Sample
from lit_mm.sources.formats.shapes import checked_box
from lit_mm.sources.headers import upright_size
from lit_mm.sources.parsing.box_formats import LARGEST_FRACTION
from lit_mm.sources.parsing.records import Record, as_list, as_number, as_numbers, as_text
from lit_mm.sources.source import Source

_REF, _BBOX = "<ref-object>", "<bbox>"
_TAGS = re.compile(r"(<image>|<ref-object>|(?:<bbox>)+)")
_FULL_SCALE = {"real": None, "norm1": 1, "norm1000": 1000}
"""By `bbox_type`, the number that stands for the image's whole width or height."""


@dataclass(frozen=True, slots=True)
class _Place:
    """What one `<bbox>` stands for."""

    shapes: tuple[tuple[float, ...], ...]
    """Boxes of four numbers, or points of two."""
    scale: int | None
    image: int
    states_scale: bool


def with_objects(sample: Sample, record: Record, source: Source) -> Sample:
    """The sample with names in place of `<ref-object>`, and `<boxes>` or `<points>` in place of `<bbox>`."""
    if record.look("objects") is None or not any(_REF in turn.text or _BBOX in turn.text for turn in sample.turns):
        return sample
    value = record.opened("objects")
    refs, places = _columns(Record(value)) if isinstance(value, dict) else _rows(as_list(value))
    for tag, given in ((_REF, refs), (_BBOX, places)):
        count = sum(turn.text.count(tag) for turn in sample.turns)
        if count != len(given) and (count or isinstance(value, dict)):
            raise DataError(f"the text has {count} {tag} placeholders, and `objects` fills {len(given)}.")
    if any(_BBOX in turn.text for turn in sample.rejected):
        raise DataError(f"the rejected answer has a {_BBOX}, and `objects` holds only the boxes of the chosen one.")
    numbers = [number for place in places if not place.states_scale for shape in place.shapes for number in shape]
    if numbers and 0 < max(numbers) < LARGEST_FRACTION:
        cause = "seems to hold fractions of the image's size, which would be taken for pixels"
        source.doubt_field("objects.bbox", f'{cause}. Write `"bbox_type": "norm1"` beside it, or "real".')
    filler = _Filler(sample, source, iter(refs), iter(places))
    turns = tuple(map(filler.filled, sample.turns))
    return replace(
        sample, images=filler.images, turns=turns, objects=tuple(filler.objects), points=tuple(filler.points)
    )


def _columns(objects: Record) -> tuple[list[str], list[_Place]]:
    boxes, scale = _shapes(objects.get("bbox")), _scale(objects)
    images = as_list(objects.get("image_id")) or [0] * len(boxes)
    if len(images) != len(boxes):
        raise DataError(f"`objects` has {len(boxes)} boxes and {len(images)} image ids.")
    stated = objects.look("bbox_type") is not None
    places = [_Place((box,), scale, _image_number(image), stated) for box, image in zip(boxes, images, strict=True)]
    return [as_text(ref, "ref") for ref in as_list(objects.get("ref"))], places


def _rows(items: Sequence[Any]) -> tuple[list[str], list[_Place]]:
    """As ms-swift wrote them before its version 3: one placeholder may stand for several boxes."""
    rows = [Record(item) for item in items]
    places = [
        _Place(
            _shapes(row.need("bbox")), _scale(row), _image_number(row.get("image") or 0), bool(row.look("bbox_type"))
        )
        for row in rows
    ]
    return [as_text(row.get("caption"), "caption") for row in rows], places


def _shapes(value: Any) -> tuple[tuple[float, ...], ...]:
    items = as_list(value)
    shapes = tuple(
        as_numbers(item, "a bbox") for item in ([items] if items and not isinstance(items[0], list | tuple) else items)
    )
    for shape in shapes:
        if len(shape) not in (2, 4):
            raise DataError(f"a bbox must be 4 numbers, or 2 for a point, not {len(shape)}.")
    return shapes


def _scale(objects: Record) -> int | None:
    kind = as_text(objects.get("bbox_type"), "bbox_type").lower().replace("_", "") or "real"
    if kind not in _FULL_SCALE:
        raise DataError(f"the bbox_type is {kind!r}. Use one of: {', '.join(_FULL_SCALE)}.")
    return _FULL_SCALE[kind]


def _image_number(value: Any) -> int:
    return int(as_number(value, "the number of a box's image"))


class _Filler:
    """Walks the turns in order, and knows which image was shown last."""

    def __init__(self, sample: Sample, source: Source, refs: Iterator[str], places: Iterator[_Place]) -> None:
        self.images, self._source, self._refs, self._places = sample.images, source, refs, places
        self.objects: list[Object] = []
        self.points: list[tuple[float, float]] = []
        has_markers = any("<image>" in turn.text for turn in sample.turns)
        self._shown = 0 if has_markers else len(sample.images)

    def filled(self, turn: Message) -> Message:
        pieces = []
        lists: dict[str, list[tuple[int, ...]]] = {"<boxes>": [], "<points>": []}
        for piece in _TAGS.split(turn.text):
            self._shown += piece == "<image>"
            if piece == _REF:
                piece = next(self._refs)
            elif piece.startswith(_BBOX):
                shapes = [shape for _ in range(piece.count(_BBOX)) for shape in self._in_pixels(next(self._places))]
                piece, indexes = self._kept(shapes)
                lists[piece].append(indexes)
            pieces.append(piece)
        return replace(turn, text="".join(pieces), boxes=tuple(lists["<boxes>"]), points=tuple(lists["<points>"]))

    def _kept(self, shapes: Sequence[tuple[float, ...]]) -> tuple[str, tuple[int, ...]]:
        """The marker for a run of shapes, and their indexes."""
        lengths = set(map(len, shapes))
        if lengths == {4}:
            self.objects += [Object("", checked_box(*shape)) for shape in shapes]
            return "<boxes>", tuple(range(len(self.objects) - len(shapes), len(self.objects)))
        if lengths != {2}:
            raise DataError(f"a run of {_BBOX} placeholders must stand for boxes or for points, and for one at least.")
        self.points += [(x, y) for x, y in shapes]
        return "<points>", tuple(range(len(self.points) - len(shapes), len(self.points)))

    def _in_pixels(self, place: _Place) -> Sequence[tuple[float, ...]]:
        if not self.images or not self._shown:
            raise DataError(f"a {_BBOX} stands before any image.")
        if place.image != self._shown - 1:
            raise DataError(
                f"a box belongs to image {place.image}, and would be drawn on image {self._shown - 1}, the last one "
                "before it (both count from 0). Move its image's marker, or correct `image_id`."
            )
        if place.image:
            raise DataError(f"a box belongs to image {place.image}, and only a record's first image can have boxes.")
        if place.scale is None:
            return place.shapes
        if any(not -0.05 <= number / place.scale <= 1.05 for shape in place.shapes for number in shape):
            raise DataError(
                f"the bbox_type says that numbers run from 0 to {place.scale}, and a bbox is {place.shapes}."
            )
        if self.images[0].width is None:
            width, height = upright_size(self._source.readable(self.images[0])) or (place.scale, place.scale)
            self.images = replace(self.images[0], width=width, height=height), *self.images[1:]
        size = self.images[0].size
        return [tuple(n * size[axis % 2] / place.scale for axis, n in enumerate(shape)) for shape in place.shapes]
