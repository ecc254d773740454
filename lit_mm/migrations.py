"""Bring what an earlier release has stored to today's version. No other code knows of earlier versions."""

from collections.abc import Mapping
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
