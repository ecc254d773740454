"""A conversation as release 0.1.0 read it, from which keys and fingerprints are still made."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lit_mm.samples import ImageRef, Message, Sample
from lit_mm.sources.formats.chats.media import Media
from lit_mm.sources.formats.chats.turns import SPEAKERS, as_literal, index_lists, joined
from lit_mm.sources.parsing.records import Record, as_list, as_text


def with_released(sample: Sample, record: Record, listed: Sequence[ImageRef], media: Media) -> Sample:
    """Sets `as_released` where the release read the record's list of turns without an error, but otherwise."""
    written = [dict.get(turn, "value") or dict.get(turn, "content") for turn in as_list(record.look("turns"))]
    if written == [turn.text for turn in sample.turns] and tuple(listed) == sample.images:
        return sample
    released = _released(record, listed, media)
    if released is None:
        return sample
    turns, images = released
    if images == sample.images and [(t.role, t.text) for t in turns] == [(t.role, t.text) for t in sample.turns]:
        return sample
    return replace(sample, as_released=Sample(sample.key, images, sample.videos, turns=turns, fields=sample.fields))


def _released(
    record: Record, listed: Sequence[ImageRef], media: Media
) -> tuple[tuple[Message, ...], tuple[ImageRef, ...]] | None:
    system = record.look("system")
    if isinstance(system, dict | list):
        return None
    turns = [Message("system", as_text(system, "system prompt"))] if system else []
    images, self_named, rest = [], [], iter(listed)
    for turn in map(Record, as_list(record.look("turns"))):
        role = SPEAKERS.get(str(turn.look("from", "role")).strip().lower())
        parts = list(map(_part, as_list(turn.look("value", "content", "text"))))
        if role is None or None in parts or not any(map(turn.has, ("value", "content", "text"))):
            return None
        for text, named in filter(None, parts):
            for _ in range(text.count("<image>")):
                if image := media.image(named) if named else next(rest, None):
                    images.append(image)
                    self_named += [image] * bool(named)
        text = joined([text for text, _ in filter(None, parts)])
        turns.append(Message(role, text, index_lists(turn, "boxes_seq"), index_lists(turn, "points_seq")))
    return tuple(turns), (*images, *(image for image in rest if image not in self_named))


def _part(part: Any) -> tuple[str, Any] | None:
    """The part as text with markers, and the image that it names. None for a type that the release refused."""
    if not isinstance(part, dict):
        return as_text(part, "turn"), None
    record = Record(part)
    kind = str(record.look("type") or ("text" if record.has("text") else "image")).lower()
    if kind in ("text", "input_text", "output_text"):
        return as_literal(as_text(record.look("text"), "text")), None
    if kind in ("image", "image_url", "input_image"):
        return "<image>", record.look("image_url", "url", "image")
    return ("<video>", None) if kind == "video" else None
