"""LLaMA-Factory's dataset_info.json: which files hold preference pairs, and what their columns are called."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lit_mm.errors import DataError
from lit_mm.sources import storage
from lit_mm.sources.formats.chats.turns import ROLES
from lit_mm.sources.parsing.jsonfiles import read_values
from lit_mm.sources.source import Source

_NAME = "dataset_info.json"
_READ = "file_name", "ranking", "formatting", "columns", "tags"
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


@dataclass(frozen=True)
class DatasetInfo:
    path: str
    ranked: Mapping[str, Mapping[str, Any]]
    """The source's files that it lists with `ranking: true`, each with what it says of them."""

    @classmethod
    def beside(cls, source: Source) -> "DatasetInfo":
        """Without such a file, nothing is ranked. A source that is the file itself has all that it lists."""
        path = f"{source.folder}/{_NAME}"
        if not storage.exists(path) or source.ignores_file(path):
            return cls(path, {})
        _, datasets = next(read_values(path), ("", None))
        ranked: dict[str, Mapping[str, Any]] = {}
        for about in datasets.values() if isinstance(datasets, dict) else ():
            if isinstance(about, dict) and about.get("ranking") and isinstance(about.get("file_name"), str):
                place = storage.normalise(f"{source.folder}/{about['file_name']}")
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
        unread = [name for name in about if name not in _READ]
        unread += [f"columns.{name}" for name in columns if name not in _ROLE_OF_COLUMN]
        unread += [f"tags.{name}" for name in tags if name not in _KNOWN_TAGS]
        if unread:
            source.notes[f"of what {_NAME} says on {source.relative(file)}, {', '.join(unread)} is not used"] = 1
        return {
            _ROLE_OF_COLUMN[name]: str(field) for name, field in columns.items() if field and name in _ROLE_OF_COLUMN
        }
