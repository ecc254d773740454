"""The commonest chat record, read without looking for all else that a record can hold.

It has an id, at most one image's name, turns of a speaker and a text, and plain values that nothing reads. Which field
is which is worked out once for each shape of record. Any record that might be read otherwise, refused or doubted is
left to `llava.chat_samples`, which takes over twice as long.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from lit_mm.errors import DataError
from lit_mm.samples import Message, Sample
from lit_mm.sources.diagnostics.accounting import Ignore
from lit_mm.sources.diagnostics.passed_over import judging
from lit_mm.sources.formats.chats.layouts import SPREAD_FIELDS
from lit_mm.sources.formats.chats.turns import SPEAKERS
from lit_mm.sources.formats.choice_options import has_option_fields
from lit_mm.sources.formats.question_images import check_no_unread_image
from lit_mm.sources.parsing.records import Record
from lit_mm.sources.source import Source

_PLAIN_ROLES = "id", "image", "turns"
_OTHER_ROLES = (
    *SPREAD_FIELDS,
    "page",
    *("split", "video", "audio", "audios", "system", "system_instruction", "functions", "objects", "label", "kto_tag"),
)
"""All else that is read of a record which lists its turns."""
_FILE_NAME = re.compile(r"[^\s\\:][^\\:]*\.\w+")
"""No URL, no base64, and nothing that the finder of images would respell."""
_ODD_TAG = re.compile(r"<(?!image>)[^\s\d=]")
"""What may be another tag than `<image>`, unlike the `<` of `a < b`."""


class _Shape(NamedTuple):
    """The names of a record's fields."""

    id: str | None
    image: str | None
    turns: str
    others: tuple[str, ...]


def plain_chat(source: Source, file: str, record: Any) -> Sample | None:
    """The sample of a JSON value of the file, or None if the value is no plain record."""
    shape = _shape(tuple(record), source.ignored.patterns) if type(record) is dict else None
    if shape is None:
        return None
    key, image = record.get(shape.id), record.get(shape.image)
    if type(image) is list and len(image) == 1 and image[0]:
        image = image[0]
    if image is not None and not (type(image) is str and _FILE_NAME.fullmatch(image)):
        return None
    if key is not None and type(key) not in (str, int):
        return None
    others = {name: record[name] for name in shape.others}
    if others and not _are_plain(others, has_image=image is not None):
        return None
    if not (turns := _turns(record[shape.turns])) or turns[-1].role != "assistant" or judging(shape.others):
        return None
    for name, value in others.items():
        source.ignored.hides_field(name)  # A pattern that matches no field is reported.
        if value not in (None, ""):
            source.unused.name(name)
    return Sample(
        "" if key is None else str(key).strip(),
        images=(source.image(image, file),) if image else (),
        turns=turns,
        fields={name: value for name, value in others.items() if value is not None},
    )


@lru_cache(maxsize=256)
def _shape(names: tuple[str, ...], ignored: tuple[str, ...]) -> _Shape | None:
    key, image, turns = map(Record(dict.fromkeys(names, True)).field_for, _PLAIN_ROLES)
    others = tuple(name for name in names if name not in (key, image, turns))
    rest = Record(dict.fromkeys(others))
    if turns is None or "" in others or any(map(rest.has, _PLAIN_ROLES + _OTHER_ROLES)) or has_option_fields(rest):
        return None
    read = *filter(None, (key, image, turns)), *(f"{turns}.{name}" for name in ("from", "value", "role", "content"))
    return None if Ignore(ignored).covers(*read) else _Shape(key, image, turns, others)


def _are_plain(others: dict[str, Any], has_image: bool) -> bool:
    """A list, also one written as text, may be the options of a question."""
    if any(isinstance(value, list | dict) or (type(value) is str and "[" in value) for value in others.values()):
        return False
    if not has_image:
        try:
            check_no_unread_image(Record(others))
        except DataError:
            return False
    return True


def _turns(items: Any) -> tuple[Message, ...]:
    """The turns, or none unless each is a speaker and a text with no tag but `<image>`."""
    if type(items) is not list:
        return ()
    try:
        who, what = ("from", "value") if "from" in items[0] else ("role", "content")
        turns = tuple([Message(SPEAKERS[item[who]], item[what]) for item in items])
        text = "\n".join([turn.text for turn in turns])
    except (LookupError, TypeError):
        return ()
    return () if sum(map(len, items)) != 2 * len(items) or _ODD_TAG.search(text) else turns
