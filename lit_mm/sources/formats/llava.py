"""Conversations as LLaVA, ShareGPT, LLaMA-Factory, ms-swift, TRL and the chat APIs write them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from lit_mm.errors import DataError
from lit_mm.samples import Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.chats.flags import is_desirable
from lit_mm.sources.formats.chats.grounding import with_objects
from lit_mm.sources.formats.chats.layouts import (
    SPREAD_FIELDS,
    is_spread,
    list_of_turns,
    may_show_media,
    read_turns,
    request_in,
)
from lit_mm.sources.formats.chats.media import Media, in_marker_order
from lit_mm.sources.formats.chats.options import doubt_unshown_options
from lit_mm.sources.formats.chats.plain import plain_chat
from lit_mm.sources.formats.chats.tools import read_tools
from lit_mm.sources.formats.chats.turns import TurnReader, is_turn, refuse_audio
from lit_mm.sources.formats.question_images import check_no_unread_image, has_numbered_tags, place_numbered
from lit_mm.sources.parsing import columnar, jsonfiles
from lit_mm.sources.parsing.records import Record, as_texts, is_json, read_records
from lit_mm.sources.source import Reader, Source

_LOOKED_AT = 1000
"""The records of a file in which an image is looked for."""


class Llava(Reader):
    task = "chat"
    provides = ("turns",)

    def recognise(self, source: Source) -> list[str]:
        return _likeliest(source, [file for file in source.record_files if _is_chat(source, file)])

    def files(self, source: Source) -> list[str]:
        """Where the user names the format, it also takes a `question` with an `output`."""
        if not source.is_folder or self.recognise(source):
            return super().files(source)
        return source.of_split(_likeliest(source, [file for file in source.record_files if is_chat(source.peek(file))]))

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        if source.is_folder:
            _note_mixed_layouts(source, files)
        for file in files:
            is_text = storage.suffix(file) not in columnar.SUFFIXES
            is_plain = is_text and not (source.columns or source.only or source.is_split_by_record)
            if not (is_plain and is_json(file)):
                yield from _samples(source, file)
                continue
            for place, value in jsonfiles.read_values(file):
                sample = plain_chat(source, file, value)
                yield from _samples(source, file, [(place, value)]) if sample is None else [sample]


def _samples(source: Source, file: str, parsed: Iterable[tuple[str, object]] | None = None) -> Iterator[Sample]:
    return chain.from_iterable(source.each_record(file, partial(chat_samples, source, file), parsed))


def _likeliest(source: Source, files: list[str]) -> list[str]:
    """A log of a model's guesses also has a `prompt` and an `output`, so such files give way to surer ones."""
    if len(files) < 2 or not source.is_folder:
        return files
    sure = [file for file in files if is_surely_chat(source, file)]
    return sure or [file for file in files if shows_media(source, file)] or files


def _note_mixed_layouts(source: Source, files: Sequence[str]) -> None:
    spread = [file for file in files if not is_surely_chat(source, file)]
    by_layout = {tuple(map(source.peek(file).has, SPREAD_FIELDS)): source.relative(file) for file in spread}
    if len(by_layout) > 1:
        names = ", ".join(by_layout.values())
        source.notes[f"files with unlike fields ({names}) are read as one. List any that is no data under `ignore`"] = 1


def is_surely_chat(source: Source, file: str) -> bool:
    """Whether its records list their turns under a name that nothing else goes by, such as `messages`."""
    record = source.peek(file)
    if not record.values and storage.suffix(file) in (".json", ".jsonl"):
        first = jsonfiles.first_key(file, ("conversations", "messages", "file_name", "question_id"))
        return first in ("conversations", "messages")
    return record.has("turns")


def shows_media(source: Source, file: str) -> bool:
    with suppress(DataError):  # It is reported if the file is read.
        rows = islice(read_records(file, source.columns), _LOOKED_AT)
        return any(may_show_media(Record(values, source.columns)) for _, values in rows)
    return True


def _is_chat(source: Source, file: str) -> bool:
    record = source.peek(file)
    if any(map(record.has, ("boxes", "points", "target"))):
        return False
    left_to_vqa = record.has("question") and not (record.has("response") or record.has("chosen"))
    return is_surely_chat(source, file) or asks_in_turns(record) or (is_chat(record) and not left_to_vqa)


def is_chat(record: Record) -> bool:
    """Whether a record of a container, such as a Parquet file or a tar shard, is a conversation."""
    return list_of_turns(record) is not None or is_spread(record) or asks_in_turns(record)


def asks_in_turns(record: Record) -> bool:
    """As prompts for reinforcement learning do, beside an `answer`."""
    asked = record.look("question", "prompt")
    return isinstance(asked, list) and record.has("answer") and is_turn(next(iter(asked), None))


def chat_samples(source: Source, file: str, record: Record) -> list[Sample]:
    """The record's sample, unless its only answer is undesirable, as in half of a KTO dataset."""
    desirable = is_desirable(source, file, record)
    sample = _sample(source, file, record, desirable)
    if not desirable and not any(turn.role == "assistant" and turn.loss for turn in sample.turns):
        source.leave_out("records whose only answer is undesirable are left out")
        return []
    doubt_unshown_parts(source, record, sample)
    return [sample]


def chat_sample(source: Source, file: str, record: Record) -> Sample:
    return _sample(source, file, record, is_desirable(source, file, record))


def doubt_unshown_parts(source: Source, record: Record, sample: Sample) -> None:
    """Options or an image that the record seems to hold, and that its sample lacks."""
    doubt_unshown_options(source, record, sample.turns)
    if not sample.images and not sample.videos:
        try:
            check_no_unread_image(record)
        except DataError as error:
            source.doubt("`image`", str(error))


def _sample(source: Source, file: str, record: Record, desirable: bool) -> Sample:
    refuse_audio(record)
    listing = list_of_turns(record)
    fields = record.others("id", "image", "video", "system", "turns", *(() if listing else SPREAD_FIELDS))
    media = Media(source, file)
    reader = TurnReader(media)
    videos = [media.video(record, item) for item in as_texts(record.get("video"))]
    listed = [media.image(name) for name in as_texts(record.get("image"))]
    turns, rejected = read_turns(record, reader, desirable)
    if turns and turns[-1].message.role == "user" and len(as_texts(record.look("answer"))) == 1:
        turns += reader.spoken("assistant", as_texts(record.get("answer"))[0])
    sample = Sample(
        record.key(),
        images=tuple(in_marker_order([slot for said in turns for slot in said.slots], listed)),
        videos=(*videos, *(video for said in turns for video in said.videos)),
        turns=tuple(said.message for said in turns),
        fields=fields,
        tools=read_tools(request_in(record) or record, reader.padded),
        rejected=tuple(rejected),
    )
    return with_objects(_with_numbered_images(sample), record, source)


def _with_numbered_images(sample: Sample) -> Sample:
    """Numbered tags beside plain markers only refer to the images. They stay, for `doubts` to ask about."""
    shown = [place for place, turn in enumerate(sample.turns) if turn.role in ("user", "tool")]
    if not sample.images or not has_numbered_tags([sample.turns[place].text for place in shown]):
        return sample
    if any("<image>" in turn.text for turn in sample.turns):
        return sample
    turns = [*sample.turns, *sample.rejected]
    order = shown + [place for place in range(len(turns)) if place not in shown]
    texts, images = place_numbered([turns[place].text for place in order], sample.images)
    if any("<image>" in text for text in texts[len(shown) :]):
        raise DataError("an answer names an image that no question has a tag for. Add its tag to a question.")
    for place, text in zip(order, texts, strict=True):
        turns[place] = replace(turns[place], text=text)
    own = len(sample.turns)
    return replace(sample, images=tuple(images), turns=tuple(turns[:own]), rejected=tuple(turns[own:]))
