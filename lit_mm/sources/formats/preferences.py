"""Preference pairs in files of records, with a sample for each pair."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Message, Sample
from lit_mm.sources import storage
from lit_mm.sources.formats.captions import NEGATIVES, caption_text
from lit_mm.sources.formats.chats.layouts import CHOSEN, REJECTED, has_prompt
from lit_mm.sources.formats.chats.media import Media
from lit_mm.sources.formats.chats.turns import ROLES
from lit_mm.sources.formats.llava import chat_sample, doubt_unshown_parts
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.parsing.records import Record, as_list, as_texts
from lit_mm.sources.source import Reader, Source

_PARTS_OF_A_PROMPT = {"image": "images", "video": "videos", "audio": "audios", "tool": "tools", "object": "objects"}
"""ms-swift lets the rejected side have its own of each, as in `rejected_images`."""
_INFO_FILE = "dataset_info.json"
_INFO_READ = "file_name", "ranking", "formatting", "columns", "tags"
_ROLE_OF_COLUMN = {
    **{name: name for name in ("chosen", "rejected", "response", "history", "system", "tools", "kto_tag")},
    **{"prompt": "instruction", "query": "input", "messages": "turns"},
    **{"images": "image", "videos": "video", "audios": "audio"},
}
_KNOWN_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content", "text"),
    **{
        f"{tag}_tag": tuple(name for name, role in ROLES.items() if role == meant)
        for tag, meant in dict(
            user="user", assistant="assistant", system="system", observation="tool", function="call"
        ).items()
    },
}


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
                parse = partial(pair_samples, source, file, columns={**info.columns(file, source), **source.columns})
                yield from chain.from_iterable(source.each_record(file, parse))


def is_pair(record: Record) -> bool:
    return any(map(record.has, (*REJECTED, *NEGATIVES, "rejected_images")))


def pair_samples(source: Source, file: str, record: Record, columns: Mapping[str, str] | None = None) -> list[Sample]:
    record = Record(record.values, columns) if columns else record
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
            raise record.refusal(role, cause, f"show both answers the chosen one's {several}")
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


@dataclass(frozen=True)
class DatasetInfo:
    """LLaMA-Factory's dataset_info.json: which files hold preference pairs, and what their columns are called."""

    path: str
    ranked: Mapping[str, Mapping[str, Any]]
    """The source's files that it lists with `ranking: true`, each with what it says of them."""

    @classmethod
    def beside(cls, source: Source) -> "DatasetInfo":
        """Without such a file, nothing is ranked. A source that is the file itself has all that it lists."""
        path = f"{source.folder}/{_INFO_FILE}"
        if not storage.exists(path) or source.ignores_file(path):
            return cls(path, {})
        _, datasets = next(read_values(path), ("", None))
        ranked: dict[str, Mapping[str, Any]] = {}
        for about in datasets.values() if isinstance(datasets, dict) else ():
            if isinstance(about, dict) and about.get("ranking") and isinstance(about.get("file_name"), str):
                place = storage.join(source.folder, about["file_name"])
                files = storage.walk(place) if storage.is_folder(place) else [place] * storage.exists(place)
                ranked |= dict.fromkeys(files, about)
        covered = set(ranked if source.path == path else source.files)
        return cls(path, {file: about for file, about in ranked.items() if file in covered})

    def columns(self, file: str, source: Source) -> dict[str, str]:
        """The file's fields by role. What else is said of it, and cannot be followed, is refused or noted."""
        about, where = self.ranked.get(file, {}), f"{self.path}, on {source.relative(file)}"
        columns, tags = about.get("columns") or {}, about.get("tags") or {}
        if not (isinstance(columns, dict) and isinstance(tags, dict)):
            raise DataError(f"{where}: `columns` and `tags` must be objects.")
        for tag, value in tags.items():
            if tag in _KNOWN_TAGS and str(value).lower() not in _KNOWN_TAGS[tag]:
                raise DataError(f"{where}: `{tag}` is {value!r}. Rename it to one of: {', '.join(_KNOWN_TAGS[tag])}.")
        unread = [name for name in about if name not in _INFO_READ]
        unread += [f"columns.{name}" for name in columns if name not in _ROLE_OF_COLUMN]
        unread += [f"tags.{name}" for name in tags if name not in _KNOWN_TAGS]
        if unread:
            source.notes[f"of what {_INFO_FILE} says on {source.relative(file)}, {', '.join(unread)} is not used"] = 1
        return {
            _ROLE_OF_COLUMN[name]: str(field) for name, field in columns.items() if field and name in _ROLE_OF_COLUMN
        }
