"""The record by which a later command is known to mean the same run. It gets another name when the run ends."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from lit_mm import migrations
from lit_mm.runtime.cache import write_text
from lit_mm.training.checkpoint.contents import stored_sections
from lit_mm.training.config.settings import Key, Settings, leaves, overlap, rule_of

VERSION = 2
FILE, FINISHED = ".unfinished.json", ".finished.json"
_ORIGIN = ("ckpt", "init_from")

Flat = dict[str, str]
"""Each setting as JSON, by its dotted key."""
_CHOSEN_BY_US = ("data.family", "data.image_tokens")
"""Where nobody names these, only a checkpoint says which they are."""


@dataclass(frozen=True)
class Unfinished:
    settings: Flat
    """As they were given. They tell the same command even when its `init_from` is gone."""
    earlier: int | None
    """The number of the run that this one moved aside."""
    completed: Flat = field(default_factory=dict)
    """As the run uses them. They tell another spelling of the command, such as the run's config.yaml."""
    not_compared: list[str] = field(default_factory=list)
    """The keys whose defaults have changed since the record was written."""
    version: int = VERSION

    @staticmethod
    def of(given: Settings, completed: Settings | None = None, earlier: int | None = None) -> "Unfinished":
        return Unfinished(_flat(given.values()), earlier, _in_one_spelling(completed) if completed else {})

    @staticmethod
    def read(folder: Path, name: str = FILE) -> "Unfinished | None":
        """A run whose record cannot be read is not resumed, but moved aside."""
        try:
            record = Unfinished(**migrations.unfinished(json.loads((folder / name).read_text(encoding="utf-8"))))
        except (FileNotFoundError, KeyError, ValueError, TypeError):
            return None
        return record if record.version == VERSION else None

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps(asdict(self), indent=1) + "\n")

    def was_started_by(self, given: Settings, swept: Collection[str] = ()) -> bool:
        """A key that is `swept` tells a sweep's jobs apart, also if it decides no result."""
        return set(_differences(self.settings, _flat(given.values()), swept)) <= set(self.not_compared)

    def is_meant_by(self, given: Settings, completed: Settings) -> bool:
        return self.was_started_by(given) or not self.changes(completed)

    def changes(self, completed: Settings) -> list[str]:
        """The keys in which a run with these settings differs from this one."""
        now = _in_one_spelling(completed)
        chosen = {key for key in _CHOSEN_BY_US if key not in now or key not in self.completed}
        return [key for key in _differences(self.completed, now) if key not in (*chosen, *self.not_compared)]


def after_resume(record: Unfinished | None, given: Settings, completed: Settings) -> Unfinished:
    """For `ckpt=last.ckpt` in its own folder. If that changes nothing, the first command still means this run."""
    if record and not any(rule_of(_key(key)).taken for key in record.changes(completed)):
        return record
    new = Unfinished.of(given, replace(completed, ckpt=None), record.earlier if record else None)
    origin = {key: value for key, value in record.completed.items() if key in _ORIGIN} if record else {}
    return replace(new, completed=new.completed | origin)


def is_config_of(file: Path, settings: Settings) -> bool:
    """Whether a run with these resolved settings wrote the file."""
    if not file.is_file():
        return False
    earlier, now = (_flat(yaml.safe_load(text)) for text in (file.read_text(encoding="utf-8"), settings.as_yaml()))
    return not _differences(earlier, now)


def _flat(settings: Mapping[str, Any]) -> Flat:
    return {".".join(key): json.dumps(value, default=str) for key, value in leaves(settings) if value != {}}


def _in_one_spelling(completed: Settings) -> Flat:
    """With absolute paths, as a checkpoint has them, and without the keys that are null."""
    flat = _flat(completed.values() | stored_sections(completed))
    return {key: value for key, value in flat.items() if value != "null"}


def _differences(earlier: Flat, now: Flat, swept: Collection[str] = ()) -> list[str]:
    """The keys whose values differ and make it another run. A key that one side lacks counts as null there."""
    differing = (key for key in earlier | now if earlier.get(key, "null") != now.get(key, "null"))
    return [
        key
        for key in differing
        if rule_of(_key(key)).decides_result or any(overlap(_key(key), _key(other)) for other in swept)
    ]


def _key(dotted: str) -> Key:
    return tuple(dotted.split("."))
