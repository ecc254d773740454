"""A sample as the JSON that its row of the index holds. Keys and fingerprints are hashes of it."""

import dataclasses
import json
import unicodedata
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii as _quoted
from operator import attrgetter
from typing import Any

from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef, Message, Sample, Video
from lit_mm.sources.index.table import NESTED, unpack

_NOT_CONTENT = "path", "key", "span", "as_released"
_DEFAULTS = {
    kind: [(item.name, item.default) for item in dataclasses.fields(kind) if item.name not in _NOT_CONTENT]
    for kind in (Sample, ImageRef, Video, *NESTED.values())
}
_LATER_FIELDS = ("tools", "options", "correct", "hint", "rejected")
"""Those that release 0.1.0 lacked."""
_later_fields = attrgetter(*_LATER_FIELDS)
_later_turn_fields = attrgetter("loss", "reasoning", "calls", "call_id", "tool_name")
_NO_LATER_TURN_FIELDS = _later_turn_fields(Message("", ""))


def _without_location(value: Any) -> dict[str, Any]:
    """The fields of a record that are not at their defaults."""
    if (defaults := _DEFAULTS.get(type(value))) is None:
        return value.tolist()  # A user's reader may hand over numpy numbers.
    return {
        name: item
        for name, default in defaults
        if (item := getattr(value, name)) is not default and item != default and item != {}
    }


_ENCODER = json.JSONEncoder(default=_without_location, separators=(",", ":"), check_circular=False)
_TAG_ENCODER = json.JSONEncoder(default=_without_location, ensure_ascii=False, check_circular=False)


def pack(sample: Sample) -> tuple[str, str]:
    """The sample's content, which is the same wherever the dataset lies, and the locations of its images."""
    files = (*sample.images, *(video.file for video in sample.videos), *sample.parallels)  # In the order of the fields.
    return _ENCODER.encode(sample), f"[{','.join([location(image) for image in files])}]"


def location(image: ImageRef) -> str:
    return f"[{_quoted(image.path)},{'null' if image.span is None else _ENCODER.encode(image.span)}]"


def pack_chat(image: str, turns: Iterable[tuple[str, str]], fields: Mapping[str, object]) -> str:
    """The content that `pack` gives for an image's name, roles with their texts, and fields, without their `Sample`."""
    shown = f'"images":[{{"name":{_quoted(image)}}}],' if image else ""
    said = ",".join([f'{{"role":"{role}","text":{_quoted(text)}}}' for role, text in turns])
    beside = f',"fields":{_ENCODER.encode(fields)}' if fields else ""
    return f'{{{shown}"turns":[{said}]{beside}}}'


def as_released(sample: Sample) -> Sample:
    """The sample as release 0.1.0 read it. It is the same object where nothing has been corrected since."""
    if sample.as_released is not None:
        return sample.as_released
    later_turns = any(_later_turn_fields(turn) != _NO_LATER_TURN_FIELDS for turn in sample.turns)
    if not later_turns and not any(_later_fields(sample)):
        return sample
    turns = tuple(Message(turn.role, turn.text, turn.boxes, turn.points) for turn in sample.turns)
    return dataclasses.replace(sample, turns=turns, **{name: getattr(Sample(), name) for name in _LATER_FIELDS})


def content_tag(sample: Sample) -> str:
    """For keys: a hash of what the sample says, which an added column or a re-saved file leaves as it is."""
    bare = tuple(ImageRef("", image.name) for image in sample.images)
    return _tag(dataclasses.replace(sample, images=bare, fields={}))


def tag_of_packed(content: str) -> str:
    """The `content_tag` of the sample that was packed as `content`."""
    if ":[]" in content:  # A reader's empty list, which unpacks to a default and is then left out.
        return content_tag(unpack("", content))
    values = json.loads(content)
    values.pop("fields", None)
    if "images" in values:
        values["images"] = [{"name": image["name"]} if "name" in image else {} for image in values["images"]]
    return _tag(values)


def _tag(said: object) -> str:
    return f"#{stable_hash(unicodedata.normalize('NFC', _TAG_ENCODER.encode(said))):016x}"
