"""The commonest chat record, packed without looking for all else that a record can hold.

It has an id, at most one image's name, turns of a speaker and a text, and plain values that nothing reads. Which field
is which is worked out once for each shape of record. Any record that might be read otherwise, refused or doubted is
left as it is, for `llava.chat_samples`.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lit_mm.errors import DataError
from lit_mm.sources.diagnostics.accounting import Ignore
from lit_mm.sources.formats.chats.layouts import SPREAD_FIELDS
from lit_mm.sources.formats.chats.turns import SPEAKERS
from lit_mm.sources.formats.choice_options import has_option_fields
from lit_mm.sources.formats.vqa_images import check_no_unread_image
from lit_mm.sources.index.packed import PackedChats
from lit_mm.sources.parsing.records import Record

_PLAIN_ROLES = "id", "image", "turns"
_OTHER_ROLES = (
    *SPREAD_FIELDS,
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


def pack_plain_chats(ignored: tuple[str, ...], values: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """The values with each run of plain records as one `PackedChats`, and where each starts."""
    run, start = PackedChats(), 0
    for index, value in enumerate(values):
        shape = _shape(tuple(value), ignored) if type(value) is dict else None
        if shape is None or not _add(run, value, shape):
            if run.rows:
                yield start, run
                run = PackedChats()
            yield index, value
            start = index + 1
    if run.rows:
        yield start, run


@lru_cache(maxsize=256)
def _shape(names: tuple[str, ...], ignored: tuple[str, ...]) -> _Shape | None:
    key, image, turns = map(Record(dict.fromkeys(names, True)).field_for, _PLAIN_ROLES)
    others = tuple(name for name in names if name not in (key, image, turns))
    rest = Record(dict.fromkeys(others))
    if turns is None or "" in others or any(map(rest.has, _PLAIN_ROLES + _OTHER_ROLES)) or has_option_fields(rest):
        return None
    read = *filter(None, (key, image, turns)), *(f"{turns}.{name}" for name in ("from", "value", "role", "content"))
    return None if Ignore(ignored).covers(*read) else _Shape(key, image, turns, others)


def _add(run: PackedChats, record: dict[str | None, Any], shape: _Shape) -> bool:
    """Whether the record is plain, and so was added."""
    key, image = record.get(shape.id), record.get(shape.image)
    if type(image) is list and len(image) == 1 and image[0]:
        image = image[0]
    if image is not None and not (type(image) is str and _FILE_NAME.fullmatch(image)):
        return False
    if key is not None and type(key) not in (str, int):
        return False
    others = {name: record[name] for name in shape.others}
    if others and not _are_plain(others, has_image=image is not None):
        return False
    if not (turns := _turns(record[shape.turns])):
        return False
    run.add("" if key is None else str(key).strip(), image or "", turns, others)
    return True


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


def _turns(items: Any) -> list[tuple[str, str]]:
    """Each role with its text. Empty unless all are plain, with no tag or link that `doubts` would look into."""
    if type(items) is not list:
        return []
    try:
        who, what = ("from", "value") if "from" in items[0] else ("role", "content")
        turns = [(SPEAKERS[item[who]], item[what]) for item in items]
        text = "\n".join([text for _, text in turns])
    except (LookupError, TypeError):
        return []
    if sum(map(len, items)) != 2 * len(items) or _ODD_TAG.search(text):
        return []
    return [] if "[" in text and ("[IMG]" in text or "![" in text) else turns
