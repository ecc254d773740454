"""The record of a run that has not ended, by which a later command is known to mean the same run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lit_mm.runtime.cache import write_text
from lit_mm.training.config.inheritance import is_stored, settings_to_store
from lit_mm.training.config.settings import Settings, leaves

VERSION = 1
FILE = ".unfinished.json"
_FREE_TO_CHANGE = (
    *("run_dir", "choices", "typed", "threads", "logger", "checkpoint.every_n_steps", "model.feature_cache_gb"),
    *("trainer.log_every_n_steps", "trainer.enable_progress_bar", "trainer.enable_model_summary"),
    *("data.num_workers", "data.prefetch_factor", "data.pin_memory", "data.multiprocessing_context"),
    *("data.resize_on_device", "data.allow_changed_data", "data.fewshot.near_copy_seconds"),
)
"""With other values of these, it is still the same run."""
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
        return Unfinished(_flat(given), earlier, _in_one_spelling(completed))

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
        return not _differences(self.settings, _flat(given))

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
    if record and not any(is_stored(key) for key in record.changes(completed)):
        return record
    new = Unfinished.of(given, {**completed, "ckpt": None}, record.earlier if record else None)
    origin = {key: value for key, value in record.completed.items() if key in _ORIGIN} if record else {}
    return replace(new, completed=new.completed | origin)


def _flat(settings: Mapping[str, Any]) -> Flat:
    return {".".join(key): json.dumps(value, default=str) for key, value in leaves(settings) if value != {}}


def _in_one_spelling(completed: Settings) -> Flat:
    """With absolute paths, as a checkpoint has them, and without the keys that are null."""
    stored = settings_to_store(completed)
    flat = _flat({**completed, **{key: stored[key] for key in ("model", "data", "optimizer", "schedule")}})
    return {key: value for key, value in flat.items() if value != "null"}


def _differences(earlier: Flat, now: Flat) -> list[str]:
    return [key for key in earlier | now if earlier.get(key) != now.get(key) and _makes_another_run(key)]


def _makes_another_run(key: str) -> bool:
    """A key of the user's own, such as `root`, counts only through the settings that refer to it."""
    is_ours = key.partition(".")[0] in Settings.__annotations__
    return is_ours and not any(f"{key}.".startswith(f"{free}.") for free in _FREE_TO_CHANGE)
