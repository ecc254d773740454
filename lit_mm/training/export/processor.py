"""An export's processor and its README.md, which together give the model the inputs that training gave it."""

import copy
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from jinja2 import Template

from lit_mm.batches.budget import ImageBudget
from lit_mm.errors import warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import Family
from lit_mm.families.spec import ModelSpec
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.tasks.detection import Detection
from lit_mm.tasks.pretrain import Pretrain
from lit_mm.text.masking import TextEncoder
from lit_mm.text.templates import ANSWER, QUESTION, ChatTemplate, Said, template_source
from lit_mm.training.checkpoint.record import Lesson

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


def lesson_of(entry: OpenEntry) -> Lesson:
    """How a train entry is shown to the model."""
    setup = entry.producer.setup
    prompts = getattr(setup.task, "prompts", None)
    if not isinstance(prompts, Sequence):  # A task of the user's own may keep anything under that name.
        prompts = entry.dataset.config.prompt or ()
    if isinstance(setup.task, Pretrain) and not setup.task.chat_format:
        prompts = [""]
    if isinstance(setup.task, Detection):  # Evaluation names all categories, so those questions come first.
        slot, names = "{categories}", setup.task.separator.join(setup.task.categories)
        prompts = [*(prompt.replace(slot, names) for prompt in prompts if slot in prompt), *prompts]
    return Lesson(
        task=setup.task_name,
        prompts=[prompts] if isinstance(prompts, str) else list(map(str, prompts)),
        instruction=str(getattr(setup.task, "instruction", "")),
        max_tiles=setup.max_tiles,
        template=setup.template and template_source(setup.template),
        framing=setup.traits.framing if isinstance(setup.traits.framing, str | None) else "custom",
        has_boxes="objects" in setup.traits.needs,
        has_videos="videos" in setup.provides,
        levels=list(entry.dataset.index.levels or ()) or None,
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


def _opening(encoder: TextEncoder) -> tuple[str, str] | None:
    """A template may prompt for an answer in other words than it writes before one, as with an open think tag."""
    template, asked = encoder.template, Said("user", [None, QUESTION])
    written = template.probe([asked], prompting=True)
    trained = encoder.opened(template.render([asked, Said("assistant", [ANSWER])]).partition(ANSWER)[0].rstrip(" "))
    (start, _, end), (trained_start, _, trained_end) = written.partition(QUESTION), trained.partition(QUESTION)
    # One that differs before the question too, as PaliGemma's, leaves the rest of the prompt to its processor.
    return (end, trained_end) if start == trained_start and end != trained_end else None


def _shared(values: Iterable[Value], default: Value) -> Value:
    """What all entries agree on, or else the run's setting."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else default


def budget_of(family: Family, lessons: Iterable[Lesson], data: Mapping[str, Any]) -> ImageBudget:
    """The image budget with which a run has taught these lessons, given its data options."""
    max_tiles = _shared((lesson.max_tiles for lesson in lessons), data["max_tiles"])
    return ImageBudget.of(family, data["max_length"], data["image_tokens"], max_tiles)


class Usage(TypedDict, total=False):
    """How to ask the model what one train entry taught it: an item of the card's `TASKS`."""

    task: str
    prompts: list[str]
    instruction: str
    levels: list[float]
    """The values that become black and white in an image of more than 8 bits."""
    options: dict[str, object]
    """For the processor, with every image."""
    max_tiles: int | None
    """Present where the family's `plan` is called for each image."""
    place: float
    """Where the image is padded to its canvas: 0 puts it at the top left, 0.5 in the centre."""
    template: str
    """The file of the entry's own chat template."""
    opening: tuple[str, str]
    """How the template's generation prompt ends, and what training had there instead, where the two differ."""


class ServedInputs:
    """Splits what training did to an input into the processor's settings, the card's lines, and gaps."""

    def __init__(
        self, chat_format: ChatFormat, lessons: Mapping[str, Lesson], data: Mapping[str, Any], recipe: Any = None
    ) -> None:
        """`data` holds the run's data options."""
        family = chat_format.family
        self._format, self._family, self._budget = chat_format, family, budget_of(family, lessons.values(), data)
        lessons = {
            name: replace(lesson, max_tiles=replace(self._budget, max_tiles=lesson.max_tiles).cap())
            for name, lesson in lessons.items()
        }
        self.processor = _llava_processor(family) if isinstance(family, ModelSpec) else family.processor
        self.processor = self.processor or recipe.processor
        self.serving = family.serving(self._budget.cap())
        self.template = self._template(_shared((one.template for one in lessons.values()), None))
        self.template_files: dict[str, str] = {}
        self._in_card: list[str] = []
        self.gaps: list[str] = []
        self.usages = {name: self._usage(name, lesson) for name, lesson in lessons.items()}

    @property
    def left_to_the_card(self) -> str:
        """In words: what the processor cannot express, and the card's lines do."""
        return ", ".join(dict.fromkeys(self._in_card))

    def _template(self, template: str | None) -> ChatTemplate:
        return self._format.encoder(template).template

    def _usage(self, name: str, lesson: Lesson) -> Usage:
        usage = Usage(prompts=list(lesson.prompts))
        if lesson.task is None:
            self.gaps.append(f"{name}: the checkpoint does not tell all of its prompts, padding and template.")
        else:
            usage["task"] = lesson.task
        if lesson.instruction:
            usage["instruction"] = lesson.instruction
        if lesson.levels:
            usage["levels"] = lesson.levels
            self._in_card.append(f"the levels of {name}")
        if lesson.has_videos:
            self.gaps.append(f"{name}: the processor may choose and size a video's frames in another way.")
        self._tile(name, lesson, usage)
        self._pad(name, lesson, usage)
        template = self._template(lesson.template)
        if template.source != self.template.source:
            usage["template"] = f"templates/{len(self.template_files) + 1}.jinja"
            self.template_files[usage["template"]] = _source(template)
            self._in_card.append(f"the chat template of {name}")
        if opening := _opening(self._format.encoder(lesson.template)):
            usage["opening"] = opening
            self._in_card.append("the words before an answer")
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
        if options := {key: _plain(value) for key, value in before.items()} | dict(own.settings or {}):
            usage["options"] = options
        if own.settings is None and not own.plan:
            self.gaps.append(f"{name}: the processor tiles as it does by itself, not by max_tiles={lesson.max_tiles}.")
            return
        if own.settings is None:
            usage["max_tiles"] = lesson.max_tiles
        self._in_card.append(f"max_tiles={lesson.max_tiles}")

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
        usage["max_tiles"], usage["place"] = lesson.max_tiles, 0.0 if lesson.framing else 0.5
        if serving.resizes_canvas:
            usage.setdefault("options", {})["do_resize"] = False
        self._in_card.append(f"the padding of {lesson.task}")

    def save_processor(self, folder: Path) -> None:
        processor = copy.deepcopy(self.processor)  # The family goes on reading its own.
        processor.chat_template = _source(self.template)
        for key, value in (self.serving.settings or {}).items():
            setattr(processor.image_processor, key, value)
        if self._family.video:
            vars(processor.video_processor).update(self._family.video.serving(self._budget.tokens))
        processor.save_pretrained(folder)

    def save_card(self, folder: Path, adapter: object = None) -> None:
        """The card's code has only the steps that some entry needs."""
        caps = [usage["max_tiles"] for usage in self.usages.values() if "max_tiles" in usage]
        source = Path(__file__).with_name("model_card.md.jinja").read_text(encoding="utf-8")
        card = Template(source, trim_blocks=True).render(
            usages=self.usages,
            needs={key for usage in self.usages.values() for key in usage},
            plan=self._family.serving(caps[0]).plan if caps else "",
            fill=tuple(int(255 * value) for value in self._family.layout.mean),
            gaps=self.gaps,
            adapter=adapter,
            repr=repr,
        )
        for file, text in {**self.template_files, "README.md": card}.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")


def _plain(setting: Any) -> object:
    """An image processor's sizes may be objects of transformers' own."""
    return {key: value for key, value in vars(setting).items() if value} if is_dataclass(setting) else setting


def save_processor(pipeline: Pipeline, folder: Path) -> None:
    """An export's processor, without the README that makes up for what it cannot express."""
    lessons = {name: lesson_of(entry) for name, entry in pipeline.entries["train"].items()}
    inputs = ServedInputs(pipeline.chat_format, lessons, vars(pipeline.options))
    inputs.save_processor(folder)
    if missing := inputs.left_to_the_card:
        warn(f"the saved processor cannot express {missing}. `PipelineTrainer.predict` uses training's own code.")
    for gap in inputs.gaps:
        warn(f"the saved processor differs from training on {gap} `PipelineTrainer.predict` uses training's own code.")
