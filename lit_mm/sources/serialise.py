"""A sample as JSON, and back."""

import dataclasses
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

from lit_mm.samples import Answer, ImageRef, Message, Object, Sample, Video, Word
from lit_mm.seeding import stable_hash

_NESTED = {"turns": Message, "answers": Answer, "objects": Object, "words": Word}
_DEFAULTS = {
    kind: [(item.name, item.default) for item in dataclasses.fields(kind)]
    for kind in (Sample, ImageRef, Video, *_NESTED.values())
}


def to_plain(value: Any) -> dict[str, Any]:
    """The fields of a record that are not at their defaults."""
    return {
        name: item
        for name, default in _DEFAULTS[type(value)]
        if (item := getattr(value, name)) != default and item != {}
    }


def _without_location(value: Any) -> dict[str, Any]:
    if type(value) not in _DEFAULTS:
        return value.tolist()  # A user's reader may hand over numpy numbers.
    plain = to_plain(value)
    plain.pop("path", None)
    plain.pop("key", None)
    plain.pop("span", None)
    return plain


_ENCODER = json.JSONEncoder(default=_without_location, separators=(",", ":"), check_circular=False)


def pack(sample: Sample) -> tuple[str, str]:
    """The sample's content, which is the same wherever the dataset lies, and the locations of its images."""
    files = (*sample.images, *(video.file for video in sample.videos), *sample.parallels)  # In the order of the fields.
    locations = [[image.path, image.span] for image in files]
    return _ENCODER.encode(sample), _ENCODER.encode(locations)


def content_tag(sample: Sample) -> str:
    """For keys: a hash of what the sample says, which an added column or a re-saved file leaves as it is."""
    bare = tuple(ImageRef("", image.name) for image in sample.images)
    text = json.dumps(
        dataclasses.replace(sample, images=bare, fields={}), default=_without_location, ensure_ascii=False
    )
    return f"#{stable_hash(unicodedata.normalize('NFC', text)):016x}"


def _frozen(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return tuple(map(_frozen, value)) if value and isinstance(value[0], list) else tuple(value)


def _records(kind: type, items: Sequence[dict[str, Any]]) -> tuple[Any, ...]:
    return tuple(kind(**{name: _frozen(value) for name, value in item.items()}) for item in items)


def unpack(key: str, content: str, locations: str) -> Sample:
    values, places = json.loads(content), iter(json.loads(locations))
    for name, value in values.items():
        if name in ("images", "parallels"):
            located = zip(value, places, strict=False)
            values[name] = tuple(ImageRef(path, span=_frozen(span), **item) for item, (path, span) in located)
        elif name == "videos":
            located = zip(value, places, strict=False)
            values[name] = tuple(
                Video(**{**item, "file": ImageRef(path, **item["file"])}) for item, (path, _) in located
            )
        else:
            values[name] = _records(_NESTED[name], value) if name in _NESTED else _frozen(value)
    return Sample(key=key, **values)
