"""The record of a run that has not ended, by which a later command is known to mean the same run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lit_mm.runtime.cache import write_text
from lit_mm.training.checkpoint.contents import stored_sections
from lit_mm.training.config.settings import Key, Settings, leaves, rule_of

VERSION = 1
FILE = ".unfinished.json"
_ORIGIN = ("ckpt", "init_from")

Flat = dict[str, str]
"""Each setting as JSON, by its dotted key."""


@dataclass(frozen=True)
class Unfinished:
    settings: Flat
    """As they were given. They tell the same command even when its `init_from` is gone."""
    earlier: int | None
    """The number of the run that this one moved aside."""
    completed: Flat = field(default_factory=dict)
    """As the run uses them. They tell another spelling of the command, such as the run's config.yaml."""
    version: int = VERSION

    @staticmethod
    def of(given: Settings, completed: Settings, earlier: int | None) -> "Unfinished":
        return Unfinished(_flat(given.values()), earlier, _in_one_spelling(completed))

    @staticmethod
    def read(folder: Path) -> "Unfinished | None":
        """A run whose record cannot be read is not resumed, but moved aside."""
        try:
            record = Unfinished(**json.loads((folder / FILE).read_text(encoding="utf-8")))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return record if record.version == VERSION else None

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps(asdict(self), indent=1) + "\n")

    def was_started_by(self, given: Settings) -> bool:
        return not _differences(self.settings, _flat(given.values()))

    def is_meant_by(self, given: Settings, completed: Settings) -> bool:
        return self.was_started_by(given) or not self.changes(completed)

    def changes(self, completed: Settings) -> list[str]:
        """The keys in which a run with these settings differs from this one."""
        now = _in_one_spelling(completed)
        # A family that nobody named is chosen by us, and only a checkpoint says which.
        has_chosen_family = "data.family" not in now or "data.family" not in self.completed
        return [key for key in _differences(self.completed, now) if not (key == "data.family" and has_chosen_family)]


def after_resume(record: Unfinished | None, given: Settings, completed: Settings) -> Unfinished:
    """For `ckpt=last.ckpt` in its own folder. If that changes nothing, the first command still means this run."""
    if record and not any(rule_of(_key(key)).taken for key in record.changes(completed)):
        return record
    new = Unfinished.of(given, replace(completed, ckpt=None), record.earlier if record else None)
    origin = {key: value for key, value in record.completed.items() if key in _ORIGIN} if record else {}
    return replace(new, completed=new.completed | origin)


def _flat(settings: Mapping[str, Any]) -> Flat:
    return {".".join(key): json.dumps(value, default=str) for key, value in leaves(settings) if value != {}}


def _in_one_spelling(completed: Settings) -> Flat:
    """With absolute paths, as a checkpoint has them, and without the keys that are null."""
    flat = _flat(completed.values() | stored_sections(completed))
    return {key: value for key, value in flat.items() if value != "null"}


def _differences(earlier: Flat, now: Flat) -> list[str]:
    """The keys whose values differ and make it another run. A key that one side lacks counts as null there."""
    differing = (key for key in earlier | now if earlier.get(key, "null") != now.get(key, "null"))
    return [key for key in differing if rule_of(_key(key)).decides_result]


def _key(dotted: str) -> Key:
    return tuple(dotted.split("."))
