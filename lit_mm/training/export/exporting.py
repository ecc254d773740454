"""A checkpoint as a folder that transformers or peft loads without lit_mm, with the inputs of training."""

import copy
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from lit_mm.errors import ConfigError, located, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.spec import ModelSpec
from lit_mm.text.templates import ANSWER, QUESTION, ChatTemplate, Said
from lit_mm.training.checkpoint.bases import base_dtype
from lit_mm.training.checkpoint.record import Checkpoint, Lesson
from lit_mm.training.checkpoint.restoring import Restored, restore, untrained
from lit_mm.training.export.adapter import Adapter, adapter_of, check_has_adapter
from lit_mm.training.export.model_card import AdapterBase, Usage, model_card

Value = TypeVar("Value")
_ODD_SIZE = (4001, 2999)
"""Of an image that has no model's own size."""

# A processor hands its template lists of typed parts. This joins them as training did, for a template that takes text.
_AS_TEXT = (
    "{% set all = namespace(turns=[]) %}{% for m in messages %}{% set own = namespace(text='') %}"
    "{% for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content or []) %}"
    "{% set piece = part.text if part.type == 'text' else MARKER %}"
    "{% set apart = piece == MARKER or (own.text.endswith(MARKER) and not piece.startswith('\n')) %}"
    "{% set own.text = own.text + ('\n' if apart and own.text and not own.text.endswith('\n') else '') + piece %}"
    "{% endfor %}{% set all.turns = all.turns + [dict(m, content=own.text)] %}{% endfor %}"
    "{% set messages = all.turns %}"
)


def _llava_processor(spec: ModelSpec) -> Any:
    from transformers import LlavaImageProcessor, LlavaProcessor

    square = {"height": spec.image_size, "width": spec.image_size}
    size = {"shortest_edge": spec.image_size} if spec.fit == "crop" else square
    images = LlavaImageProcessor(
        size=size, crop_size=square, do_pad=spec.fit == "pad", image_mean=list(spec.mean), image_std=list(spec.std)
    )
    tokens = spec.tokens_per_tile or 1
    patch = spec.image_size // math.isqrt(tokens)
    extra = tokens - (spec.image_size // patch) ** 2
    return LlavaProcessor(
        images, spec.tokenizer, patch, "full", image_token=spec.image_token, num_additional_image_tokens=extra
    )


def _source(template: ChatTemplate) -> str:
    if template.typed:
        return template.source
    return _AS_TEXT.replace("MARKER", json.dumps(template.image_token)) + template.source


def _opening(template: ChatTemplate) -> tuple[str, str] | None:
    """A template may prompt for an answer in other words than it writes before one, as with an open think tag."""
    asked = Said("user", [None, QUESTION])
    written = template.probe([asked], prompting=True)
    trained = template.render([asked, Said("assistant", [ANSWER])]).partition(ANSWER)[0].rstrip(" ")
    (start, _, end), (trained_start, _, trained_end) = written.partition(QUESTION), trained.partition(QUESTION)
    # One that differs before the question too, as PaliGemma's, leaves the rest of the prompt to its processor.
    return (end, trained_end) if start == trained_start and end != trained_end else None


def _shared(values: Iterable[Value], default: Value) -> Value:
    """What all entries agree on, or else the run's setting."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else default


class _Inputs:
    """Splits what training did to an input into the processor's settings, the card's lines, and gaps."""

    def __init__(
        self, chat_format: ChatFormat, lessons: Mapping[str, Lesson], max_tiles: int | None, recipe: Any = None
    ) -> None:
        family = chat_format.family
        self._format, self._family = chat_format, family
        self.processor = _llava_processor(family) if isinstance(family, ModelSpec) else family.processor
        self.processor = self.processor or recipe.processor
        self.serving = family.serving(_shared((one.max_tiles for one in lessons.values()), max_tiles))
        self.template = self._template(_shared((one.template for one in lessons.values()), None))
        self.template_files: dict[str, str] = {}
        self.in_card: list[str] = []
        self.gaps: list[str] = []
        self.usages = {name: self._usage(name, lesson) for name, lesson in lessons.items()}

    def _template(self, template: str | None) -> ChatTemplate:
        return self._format.encoder(template).template

    def _usage(self, name: str, lesson: Lesson) -> Usage:
        usage = Usage(lesson.task, lesson.prompts, lesson.instruction, max_tiles=lesson.max_tiles)
        if lesson.task is None:
            self.gaps.append(f"{name}: the checkpoint is too old to tell all of its prompts, padding and template.")
        if lesson.has_videos:
            self.gaps.append(f"{name}: the processor may choose and size a video's frames in another way.")
        self._tile(name, lesson, usage)
        self._pad(name, lesson, usage)
        template = self._template(lesson.template)
        if template.source != self.template.source:
            usage.template_file = f"templates/{len(self.template_files) + 1}.jinja"
            self.template_files[usage.template_file] = _source(template)
            self.in_card.append(f"the chat template of {name}")
        if opening := _opening(template):
            usage.opening = opening
            self.in_card.append("the words before an answer")
        return usage

    def _tile(self, name: str, lesson: Lesson, usage: Usage) -> None:
        own, saved = self._family.serving(lesson.max_tiles), self.serving.settings or {}
        if own.settings == saved:
            return
        if not own.in_a_call:
            self.gaps.append(f"{name}: the processor has another entry's cap, not max_tiles={lesson.max_tiles}.")
            return
        # The entry's own settings take the place of those that are saved.
        before = {key: getattr(self.processor.image_processor, key) for key in saved}
        usage.options = {key: _plain(value) for key, value in before.items()} | dict(own.settings or {})
        usage.planned = own.settings is None and bool(own.plan)
        if own.settings is None and not own.plan:
            self.gaps.append(f"{name}: the processor tiles as it does by itself, not by max_tiles={lesson.max_tiles}.")
        else:
            self.in_card.append(f"max_tiles={lesson.max_tiles}")

    def _pad(self, name: str, lesson: Lesson, usage: Usage) -> None:
        tiling = self._family.tiling(_ODD_SIZE, lesson.max_tiles)
        if not (lesson.framing or (tiling.fit == "crop" and lesson.has_boxes)):
            return
        if lesson.framing == "identity" and tiling.canvas == _ODD_SIZE:
            return  # The family hands each image over as it is.
        serving = self._family.serving(lesson.max_tiles)
        if lesson.framing not in (None, "identity") or not serving.plan:
            self.gaps.append(f"{name}: training fitted each page to the model's canvas before the processor saw it.")
            return
        usage.planned, usage.place = True, 0.0 if lesson.framing else 0.5
        if serving.resizes_canvas:
            usage.options["do_resize"] = False
        self.in_card.append(f"the padding of {lesson.task}")

    def save_processor(self, folder: Path) -> None:
        processor = copy.deepcopy(self.processor)  # The family goes on reading its own.
        processor.chat_template = _source(self.template)
        for key, value in (self.serving.settings or {}).items():
            setattr(processor.image_processor, key, value)
        processor.save_pretrained(folder)

    def save(self, folder: Path, base: AdapterBase | None) -> None:
        self.save_processor(folder)
        fill = tuple(int(255 * value) for value in self._family.layout.mean)
        plan = next((self._family.serving(one.max_tiles).plan for one in self.usages.values() if one.planned), "")
        card = model_card(self.usages, plan, fill, self.gaps, base)
        for file, text in {**self.template_files, "README.md": card}.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")


def _plain(setting: Any) -> object:
    """An image processor's sizes may be objects of transformers' own."""
    return {key: value for key, value in vars(setting).items() if value} if is_dataclass(setting) else setting


def save_processor(chat_format: ChatFormat, lessons: Mapping[str, Lesson], max_tiles: int | None, folder: Path) -> None:
    """An export's processor, without the README that makes up for what it cannot express."""
    inputs = _Inputs(chat_format, lessons, max_tiles)
    inputs.save_processor(folder)
    if inputs.in_card:
        missing = ", ".join(dict.fromkeys(inputs.in_card))
        warn(f"the saved processor cannot express {missing}. `PipelineTrainer.predict` uses training's own code.")
    for gap in inputs.gaps:
        warn(f"the saved processor differs from training on {gap} `PipelineTrainer.predict` uses training's own code.")


def save_export(restored: Restored, folder: Path, adapter: Adapter | None = None) -> None:
    """With an `adapter`, that is saved in place of the model."""
    chat_format = restored.chat_format
    inputs = _Inputs(chat_format, restored.lessons, restored.data["max_tiles"], restored.recipe)
    templates = None, *(lesson.template for lesson in restored.lessons.values())
    stops = dict.fromkeys(stop for template in templates for stop in chat_format.stop_ids(template))
    restored.model.generation_config.update(eos_token_id=list(stops), pad_token_id=chat_format.pad_id)
    if adapter:
        adapter.save(folder)
        restored.model.generation_config.save_pretrained(folder)
    else:
        config = restored.model.config
        for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
            part.dtype = restored.model.dtype  # transformers records the type in the outer config only.
        restored.model.save_pretrained(folder)
    inputs.save(folder, adapter.base if adapter else None)
    if inputs.in_card:
        warn(
            f"the exported processor cannot express {', '.join(dict.fromkeys(inputs.in_card))}. "
            f"Use the lines in {folder / 'README.md'}."
        )
    for gap in inputs.gaps:
        warn(f"the export differs from training on {gap} `ChatSession` and mode=predict use training's own code.")


def export(
    checkpoint: str | Path,
    folder: Path,
    trust: bool = False,
    *,
    adapter: bool = False,
    base: Sequence[str] = (),
    dtype: str | None = None,
) -> None:
    """`dtype` is that of a whole model's weights. By default it is the type of the base's files."""
    if folder.is_file() or any(folder.glob("*")):
        raise ConfigError(f"{folder} is not empty. Give a new folder.")
    stored = Checkpoint.open(checkpoint)
    if adapter:
        with located(str(checkpoint)):
            check_has_adapter(stored)
            restored = untrained(stored, trust, base)
            found = adapter_of(stored, restored, base)
        save_export(restored, folder, found)
    else:
        restored = restore(stored, trust, base, getattr(torch, dtype) if dtype else base_dtype(stored))
        save_export(restored, folder)
    if stored.model["quantize"]:
        warn("the run trained on a 4-bit copy of its base. The export uses the base itself, so its answers may differ.")
