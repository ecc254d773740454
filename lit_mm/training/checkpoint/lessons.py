"""How a run showed each train entry to the model. A checkpoint keeps this, so that an export needs no data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lit_mm.errors import ConfigError
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.runtime import components
from lit_mm.tasks import TASKS
from lit_mm.tasks.pretrain import Pretrain
from lit_mm.tasks.prompts import as_prompts, default_prompts
from lit_mm.tasks.traits import Traits, traits_of
from lit_mm.text.templates import template_source


@dataclass(frozen=True)
class Lesson:
    task: str | None
    """None where an older checkpoint does not tell the entry's task or template."""
    prompts: list[str]
    instruction: str
    """Follows each question, on a line of its own."""
    max_tiles: int | None
    template: str | None
    """The entry's own, where it has one."""
    framing: str | None
    """The preset that places the image, or `custom`."""
    has_boxes: bool
    has_videos: bool = False


def lesson_of(entry: OpenEntry) -> Lesson:
    setup = entry.producer.setup
    prompts = getattr(setup.task, "prompts", None)
    if not isinstance(prompts, Sequence):  # A task of the user's own may keep anything under that name.
        prompts = entry.dataset.config.prompt or ()
    if isinstance(setup.task, Pretrain) and not setup.task.chat_format:
        prompts = [""]
    return Lesson(
        task=setup.task_name,
        prompts=[prompts] if isinstance(prompts, str) else list(map(str, prompts)),
        instruction=str(getattr(setup.task, "instruction", "")),
        max_tiles=setup.max_tiles,
        template=setup.template and template_source(setup.template),
        framing=_framing(setup.traits),
        has_boxes="objects" in setup.traits.needs,
        has_videos="videos" in setup.provides,
    )


def lessons_in(stored: Mapping[str, Any]) -> dict[str, Lesson]:
    """By entry, from what `lit-mm train` adds to a checkpoint."""
    if "lessons" in stored:
        return {name: Lesson(**values) for name, values in stored["lessons"].items()}
    data = stored["data"]
    return {name: _from_settings(entry, data) for name, entry in data["train"].items() if entry}


def _framing(traits: Traits) -> str | None:
    return traits.framing if isinstance(traits.framing, str | None) else "custom"


def _from_settings(entry: str | Mapping[str, Any], data: Mapping[str, Any]) -> Lesson:
    """Release 0.1.0 kept only the settings, which do not name a task that was left to its default."""
    keys = {} if isinstance(entry, str) else {**entry, **components.options_of(entry.get("task") or {})}
    name = components.name_of(keys.get("task"))
    known = bool(keys.get("task")) and components.is_ours(name, TASKS)
    traits = traits_of(components.factory_of(name, TASKS, "task")) if known else Traits()
    listed = () if data.get("prompts") else default_prompts().get(traits.prompt_list or "", ())
    prompts = keys.get("prompts") or keys.get("prompt") or listed
    bare = traits.prompt_list == "pretrain" and not keys.get("chat_format")
    template = keys.get("template") or ("plain" if bare else None)
    try:
        template = template and template_source(template)
    except ConfigError:  # Its file is gone.
        template, known = None, False
    return Lesson(
        task=name if known else None,
        prompts=[""] if bare else list(as_prompts(prompts)) if prompts else [],
        instruction=keys.get("instruction", ""),
        max_tiles=keys.get("max_tiles") or data["max_tiles"],
        template=template,
        framing=_framing(traits),
        has_boxes="objects" in traits.needs,
    )
