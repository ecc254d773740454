"""Bring what an earlier release has stored to today's version. No other code knows of earlier versions."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_mm.errors import ConfigError
from lit_mm.runtime import components

Stored = dict[str, Any]


def checkpoint(content: Stored) -> Stored:
    """A checkpoint of `lit-mm train`, in today's version."""
    if content["lit_mm"]["version"] == 1:
        content = {**content, "lit_mm": _record_from_version_1(content)}
    return content


def _record_from_version_1(content: Stored) -> Stored:
    """Version 1 holds all weights, and of the settings only `model` and `data`. Its defaults become plain settings."""
    record, stream = content["lit_mm"], content["MultimodalDataModule"]["stream"] or {}
    data = {"video": "frames", **record["data"]}
    return {
        **record,
        "version": 2,
        "model": {"dtype": "float32", **record["model"]},
        "data": data,
        "run": {"seed": data["seed"], "trainer": {"accumulate_grad_batches": stream.get("accumulation", 1)}},
        "optimizer": {"name": "adamw"},
        "schedule": {"name": "cosine"},
        "lessons": {name: _lesson_from_settings(entry, data) for name, entry in data["train"].items() if entry},
        "base": {},
        "from_base": [],
        "adapted": [],
        "added_tokens": None,
    }


def _lesson_from_settings(entry: str | Mapping[str, Any], data: Mapping[str, Any]) -> Stored:
    """How an entry was shown to the model, as far as its settings tell. They do not name a default task."""
    from lit_mm.tasks import TASKS
    from lit_mm.tasks.prompts import as_prompts, default_prompts
    from lit_mm.tasks.traits import Traits, traits_of
    from lit_mm.text.templates import template_source

    keys = {} if isinstance(entry, str) else {**entry, **components.options_of(entry.get("task") or {})}
    name = components.name_of(keys.get("task"))
    is_known = bool(keys.get("task")) and components.is_ours(name, TASKS)
    traits = traits_of(components.factory_of(name, TASKS, "task")) if is_known else Traits()
    listed = () if data.get("prompts") else default_prompts().get(traits.prompt_list or "", ())
    prompts = keys.get("prompts") or keys.get("prompt") or listed
    has_no_prompt = traits.prompt_list == "pretrain" and not keys.get("chat_format")
    template = keys.get("template") or ("plain" if has_no_prompt else None)
    try:
        template = template and template_source(template)
    except ConfigError:  # Its file is gone.
        template, is_known = None, False
    return {
        "task": name if is_known else None,
        "prompts": [""] if has_no_prompt else list(as_prompts(prompts)) if prompts else [],
        "instruction": keys.get("instruction", ""),
        "max_tiles": keys.get("max_tiles") or data["max_tiles"],
        "template": template,
        "framing": traits.framing if isinstance(traits.framing, str | None) else "custom",
        "has_boxes": "objects" in traits.needs,
    }


def values_before_step_log(run_folder: Path, first_logged: float) -> list[tuple[int, str, float]]:
    """Step, name and value of the losses and scores before the step `first_logged`, from Lightning's CSV logs.

    Runs with checkpoints of version 1 kept no step log. Each start of such a run wrote a CSV file of its own.
    """
    if first_logged <= 1:
        return []
    kept: list[tuple[int, str, float]] = []
    for path in sorted(run_folder.glob("logs/version_*/metrics.csv"), key=lambda path: (len(str(path)), path)):
        found = list(_csv_values(path))
        if trained := [step for step, name, _ in found if name == "train/loss"]:
            kept = [point for point in kept if point[0] < min(trained)] + found
    return [point for point in kept if point[0] < first_logged]


def _csv_values(path: Path) -> Iterator[tuple[int, str, float]]:
    """Steps count from 1 here. Lightning counts from 0, and also gives 0 to a validation before the first step."""
    has_trained = False
    with open(path, newline="", encoding="utf-8", errors="replace") as file:
        for row in csv.DictReader(file):
            names = [name for name, text in row.items() if text and name and name.startswith(("train/", "val/"))]
            try:
                step, values = int(row["step"]), {name: float(row[name]) for name in names}
            except (KeyError, TypeError, ValueError):  # The run was killed as it wrote this row.
                continue
            has_trained = has_trained or step > 0 or any(name.startswith("train/") for name in values)
            yield from ((step + has_trained, name, value) for name, value in values.items())
