"""An export's processor and decoding settings, with which plain transformers answers as the run did."""

import copy
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lit_mm.batches.budget import ImageBudget
from lit_mm.errors import warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import LARGE_IMAGES, Family
from lit_mm.families.llava import square_images
from lit_mm.families.spec import ModelSpec
from lit_mm.models.generation import greedy_config
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.tasks import TASKS
from lit_mm.tasks.detection import Detection
from lit_mm.tasks.pretrain import Pretrain
from lit_mm.tasks.traits import traits_of
from lit_mm.text.masking import TextEncoder
from lit_mm.text.templates import ANSWER, QUESTION, ChatTemplate, Said, template_source
from lit_mm.training.checkpoint.record import Lesson

Value = TypeVar("Value")
_LEAST_NEW_TOKENS = 256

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
# Ends a template's generation prompt in the words that training had there.
_OPENED = (
    "whole[: whole | length - WRITTEN | length] + TRAINED"
    " if add_generation_prompt and whole.endswith(WRITTEN) else whole"
)
_LLAMA_CPP_IMAGE = "<__media_"
"""llama.cpp hands a template an image as text that starts so."""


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
    framing = setup.traits.framing if setup.framing.geometry else None
    return Lesson(
        task=setup.task_name,
        prompts=[prompts] if isinstance(prompts, str) else list(map(str, prompts)),
        instruction=str(getattr(setup.task, "instruction", "")),
        max_tiles=setup.max_tiles,
        template=setup.template and template_source(setup.template),
        framing=framing if isinstance(framing, str | None) else "custom",
        has_boxes="objects" in setup.traits.needs,
        has_videos="videos" in setup.provides,
        levels=list(entry.dataset.index.levels or ()) or None,
        max_new_tokens=entry.max_new_tokens if entry.producer.has_tokens else 0,
    )


def _llava_processor(spec: ModelSpec) -> Any:
    from transformers import LlavaProcessor

    images = square_images(spec.tiling(LARGE_IMAGES[0], 1), spec.layout)
    tokens = spec.tokens_per_tile or 1
    patch = spec.image_size // math.isqrt(tokens)
    extra = tokens - (spec.image_size // patch) ** 2
    return LlavaProcessor(
        images, spec.tokenizer, patch, "full", image_token=spec.image_token, num_additional_image_tokens=extra
    )


def _source(encoder: TextEncoder) -> str:
    """The template for a processor, which is to write what the encoder does."""
    template = encoder.template
    source = ("" if template.typed else _AS_TEXT.replace("MARKER", json.dumps(template.image_token))) + template.source
    if opening := _opening(encoder):
        written, trained = (json.dumps(text, ensure_ascii=False) for text in opening)
        source = _rewritten(source, _OPENED.replace("WRITTEN", written).replace("TRAINED", trained))
    if role := _role_without_space(template):
        spaced, joined = (json.dumps(role + gap + _LLAMA_CPP_IMAGE, ensure_ascii=False) for gap in (" ", ""))
        source = _rewritten(source, f"whole.replace({spaced}, {joined})")
    return source


def _rewritten(source: str, expression: str) -> str:
    """A template that writes `expression`, in which `whole` is the text of `source`."""
    # Jinja drops a template's last newline, and under transformers also the first after a tag.
    return "{% set whole %}\n" + source.removesuffix("\n") + "{% endset %}{{ " + expression + " }}"


def _role_without_space(template: ChatTemplate) -> str | None:
    """What opens a question, if a space follows it before text but not before an image, as SmolVLM's `User:`."""
    before_image = template.probe([Said("user", [None, QUESTION])]).partition(template.image_token)[0]
    before_text = template.probe([Said("user", [_LLAMA_CPP_IMAGE])]).partition(_LLAMA_CPP_IMAGE)[0]
    return re.split(r"[>\n]", before_image)[-1] if before_text == before_image + " " else None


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


def template_of(lessons: Iterable[Lesson]) -> str | None:
    """The template that these lessons share, or None for the run's."""
    return _shared((lesson.template for lesson in lessons), None)


def new_tokens_of(lessons: Iterable[Lesson]) -> int:
    """A limit that cuts none of their answers."""
    return max([_LEAST_NEW_TOKENS, *(lesson.max_new_tokens for lesson in lessons)])


def is_shown_whole(lesson: Lesson) -> bool:
    """Whether its images were padded where the model's processor would crop them."""
    return lesson.has_boxes or (lesson.task in TASKS and traits_of(TASKS[lesson.task]).reads_pages)


class ServedInputs:
    """What training did to an input, as the settings of a processor, and in words where it has none."""

    def __init__(
        self, chat_format: ChatFormat, lessons: Mapping[str, Lesson], data: Mapping[str, Any], recipe: Any = None
    ) -> None:
        """`data` holds the run's data options."""
        family = chat_format.family
        self._format, self._family, self._budget = chat_format, family, budget_of(family, lessons.values(), data)
        self._lessons, self._template = lessons, template_of(lessons.values())
        self._processor = _llava_processor(family) if isinstance(family, ModelSpec) else family.processor
        self._processor = self._processor or recipe.processor
        self._settings = family.serving(self._budget.cap())
        self._crops = family.tiling(LARGE_IMAGES[0], 1).fit == "crop"
        self._pads = self._crops and bool(lessons) and all(map(is_shown_whole, lessons.values()))
        self.gaps = [f"{name}: {gap}" for name, lesson in lessons.items() for gap in self._gaps(lesson)]

    @classmethod
    def of(cls, pipeline: Pipeline) -> "ServedInputs":
        lessons = {name: lesson_of(entry) for name, entry in pipeline.entries["train"].items()}
        return cls(pipeline.chat_format, lessons, vars(pipeline.options))

    def _gaps(self, lesson: Lesson) -> Iterator[str]:
        cap = replace(self._budget, max_tiles=lesson.max_tiles).cap()
        if lesson.task is None:
            yield "the checkpoint does not tell all of its prompts, padding and template."
        if lesson.has_videos:
            yield "the processor may choose and size a video's frames in another way."
        if (own := self._family.serving(cap)) is None:
            yield f"the processor tiles as it does by itself, not by max_tiles={cap}."
        elif own != (self._settings or {}):
            yield f"the processor has another entry's cap, not max_tiles={cap}."
        if lesson.framing:
            yield "training fitted each page to the model's canvas before the processor saw it."
        elif self._crops and not self._pads and is_shown_whole(lesson):
            yield "training padded its images, and the processor crops them as it does the other entries'."
        if _source(self._format.encoder(lesson.template)) != _source(self._format.encoder(self._template)):
            yield "the processor has the run's chat template, not this entry's own."

    def processor(self) -> Any:
        processor, family = copy.deepcopy(self._processor), self._family  # The family goes on reading its own.
        processor.chat_template = _source(self._format.encoder(self._template))
        if self._pads:
            processor.image_processor = square_images(
                replace(family.tiling(LARGE_IMAGES[0], 1), fit="pad"), family.layout
            )
        vars(processor.image_processor).update(self._settings or {})
        if family.video:
            vars(processor.video_processor).update(family.video.serving(self._budget.tokens))
        return processor

    def generation_config(self, model: Any) -> Any:
        """Greedy, whatever the base asks for. It says so, as a caller fills what is left out with its own defaults."""
        templates = None, *(lesson.template for lesson in self._lessons.values())
        stops = dict.fromkeys(stop for template in templates for stop in self._format.stop_ids(template))
        config = greedy_config(model.generation_config)
        config.update(eos_token_id=list(stops), pad_token_id=self._format.pad_id)
        config.update(do_sample=False, repetition_penalty=1.0, max_new_tokens=new_tokens_of(self._lessons.values()))
        return config


def save_processor(pipeline: Pipeline, folder: Path) -> None:
    """The processor that an export of a model trained on this pipeline would have."""
    inputs = ServedInputs.of(pipeline)
    inputs.processor().save_pretrained(folder)
    for gap in inputs.gaps:
        warn(f"the saved processor differs from training on {gap} `PipelineTrainer.predict` uses training's own code.")
