"""A sample as the JSON that its row of the index holds. Keys and fingerprints are hashes of it."""

import dataclasses
import json
import posixpath
import re
import unicodedata
from collections import ChainMap
from collections.abc import Collection, Mapping
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

from lit_mm.runtime.seeding import stable_hash
from lit_mm.samples import ImageRef, Sample, Video
from lit_mm.sources.images import named_pages
from lit_mm.sources.index.table import NESTED

_NOT_CONTENT = "path", "key", "span"
_DEFAULTS = {
    kind: [(item.name, item.default) for item in dataclasses.fields(kind) if item.name not in _NOT_CONTENT]
    for kind in (Sample, ImageRef, Video, *NESTED.values())
}
_KEYED = frozenset(
    ("images", "videos", "captions", "turns", "question", "answers", "objects", "points", "words", "document")
) | {"parallels", "unlisted", "hidden", "episode"}
_KEYED_OF_TURN = frozenset(("role", "text", "boxes", "points"))
"""The fields that a key hashes. Users store keys, so a field that `Sample` or `Message` gains stays out of these."""
_TAGGED = re.compile(r".*#[0-9a-f]{16}(-\d+)?", re.DOTALL)


def _without_location(value: Any) -> dict[str, Any]:
    """The fields of a record that are not at their defaults."""
    if (defaults := _DEFAULTS.get(type(value))) is None:
        return value.tolist()  # A user's reader may hand over numpy numbers.
    return {
        name: item
        for name, default in defaults
        if (item := getattr(value, name)) is not default and (type(item) is ChainMap or item not in (default, {}))
    }


_ENCODER = json.JSONEncoder(default=_without_location, separators=(",", ":"), check_circular=False)
_TAG_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)


def pack(sample: Sample) -> tuple[str, str]:
    """The sample's content, which is the same wherever the dataset lies, and the locations of its images.

    Checkpoints store a hash of the content, so the further `fields` of `Record.others` follow the locations, on a line
    of their own.
    """
    files = (*sample.images, *(video.file for video in sample.videos), *sample.parallels)  # In the order of the fields.
    values, locations = _without_location(sample), f"[{','.join([_location(image) for image in files])}]"
    if isinstance(sample.fields, ChainMap):
        values["fields"], further = sample.fields.maps
        locations += "\n" + _ENCODER.encode(further)
        if not values["fields"]:
            del values["fields"]
    return _ENCODER.encode(values), locations


def _location(image: ImageRef) -> str:
    """The path, the span, and any pages that are named."""
    pages = "".join([f",{page}" for page in named_pages(image)])
    return f"[{_quoted(image.path)},{'null' if image.span is None else _ENCODER.encode(image.span)}{pages}]"


def first_file(sample: Sample) -> ImageRef | None:
    return sample.image if sample.images else sample.videos[0].file if sample.videos else None


def name_of(sample: Sample) -> str:
    """The name of the sample's first image or video."""
    file = first_file(sample)
    return "" if file is None else file.name or posixpath.basename(file.path)


def content_key(sample: Sample) -> str:
    """The key that the index gives a sample without an id, as in `a.jpg#eb1446a962f41cac`."""
    return name_of(sample) + content_tag(pack(sample)[0])


def content_tag(content: str, whole: bool = False) -> str:
    """A hash of what a packed sample says, which an added column or a re-saved file leaves as it is.

    The `whole` hash also covers options, flags and rejected answers. Preference pairs may differ in nothing else.
    """
    said = json.loads(content)
    said.pop("fields", None)
    if "images" in said:
        said["images"] = [_only(("name", "page"), image) for image in said["images"]]
    if not whole:
        said = _only(_KEYED, said)
        if "turns" in said:
            said["turns"] = [_only(_KEYED_OF_TURN, turn) for turn in said["turns"]]
    return f"#{stable_hash(unicodedata.normalize('NFC', _TAG_ENCODER.encode(said))):016x}"


def _only(names: Collection[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def has_tag(key: str) -> bool:
    """Whether the key ends with a `content_tag`, and so depends on how its record is read."""
    return _TAGGED.fullmatch(key) is not None
