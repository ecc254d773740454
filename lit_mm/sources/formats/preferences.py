"""Preference pairs in files of records, with a sample for each pair."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from lit_mm.errors import DataError
from lit_mm.samples import Message, Sample
from lit_mm.sources.formats.captions import NEGATIVES, caption_text
from lit_mm.sources.formats.chats.layouts import CHOSEN, REJECTED, has_prompt
from lit_mm.sources.formats.chats.media import Media
from lit_mm.sources.formats.chats.refusals import refusal
from lit_mm.sources.formats.dataset_info import DatasetInfo
from lit_mm.sources.formats.llava import chat_sample, doubt_unshown_parts
from lit_mm.sources.parsing.records import Record, as_list, as_texts
from lit_mm.sources.source import Reader, Source

_PARTS_OF_A_PROMPT = {"image": "images", "video": "videos", "audio": "audios", "tool": "tools", "object": "objects"}
"""ms-swift lets the rejected side have its own of each, as in `rejected_images`."""


class Preferences(Reader):
    task = "preference"
    provides = ("turns", "captions", "rejected")

    def recognise(self, source: Source) -> list[str]:
        """Only for a task that wants pairs. To any other, the same files are chats or captions."""
        if not source.wants_pairs:
            return []
        if ranked := list(DatasetInfo.beside(source).ranked):
            return ranked
        tables = set(source.with_suffix(".parquet", ".arrow"))  # They are the format `hf`'s.
        return [file for file in source.record_files if file not in tables and is_pair(source.peek(file))]

    def files(self, source: Source) -> list[str]:
        info = DatasetInfo.beside(source)
        return [*source.of_split(list(info.ranked)), info.path] if info.ranked else super().files(source)

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        info = DatasetInfo.beside(source)
        for file in files:
            if file != info.path or not info.ranked:
                columns = {**info.columns(file, source), **source.columns}
                yield from chain.from_iterable(source.each_record(file, partial(_samples, source, file, columns)))


def _samples(source: Source, file: str, columns: dict[str, str], record: Record) -> list[Sample]:
    return pair_samples(source, file, Record(record.values, columns))


def is_pair(record: Record) -> bool:
    return any(map(record.has, (*REJECTED, *NEGATIVES, "rejected_images")))


def pair_samples(source: Source, file: str, record: Record) -> list[Sample]:
    _refuse_a_second_prompt(record)
    if has_prompt(record) or record.look("image", "video") in (None, []):
        sample = chat_sample(source, file, record)
        doubt_unshown_parts(source, record, sample)
        return [sample]
    return _described(source, file, record)


def _refuse_a_second_prompt(record: Record) -> None:
    for one, several in _PARTS_OF_A_PROMPT.items():
        names = f"rejected_{one}", f"rejected_{several}"
        if not (theirs := as_list(record.look(*names))):
            continue
        if theirs != as_list(record.look(one, several)):
            role = next(name for name in names if record.look(name))
            cause = f"differs from the chosen answer's {several}, and the two answers of a pair share one prompt"
            raise refusal(record, role, cause, f"show both answers the chosen one's {several}")
        record.whole(*names)


def _described(source: Source, file: str, record: Record) -> list[Sample]:
    """Captions of an image or a video, whose prompt the task gives. One text may stand against a list of others."""
    better_roles, worse_roles = (*CHOSEN, "caption"), (*REJECTED, *NEGATIVES)
    if not any(map(record.has, better_roles)):
        record.need("chosen")
    better, worse = (
        [caption_text(value) for value in as_texts(record.get(*roles))] or [""] for roles in (better_roles, worse_roles)
    )
    count = max(len(better), len(worse))
    if not {len(better), len(worse)} <= {1, count}:
        names = record.field_for(*better_roles), record.field_for(*worse_roles)
        raise DataError(
            f"the {len(better)} texts of `{names[0]}` cannot be paired with the {len(worse)} of `{names[1]}`."
        )
    media = Media(source, file)
    images = tuple(map(media.image, as_texts(record.get("image"))))
    videos = tuple(media.video(record, item) for item in as_texts(record.get("video")))
    fields = record.others("id", "image", "video", *better_roles, *worse_roles)
    return [
        Sample(record.key(), images, videos, (chosen,), fields=fields, rejected=(Message("assistant", rejected),))
        for chosen, rejected in zip(better * (count // len(better)), worse * (count // len(worse)), strict=True)
    ]
