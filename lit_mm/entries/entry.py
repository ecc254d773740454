"""An entry at work: from a sample's number to its plan, and on to its tokens and tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lit_mm import components
from lit_mm.batching import Encoded
from lit_mm.conversation import Boxes, Conversation, Listing, assistant
from lit_mm.encoding.encoder import Encoder, Plan
from lit_mm.encoding.framing import Framer
from lit_mm.encoding.language import Language
from lit_mm.entries.dataset import Dataset
from lit_mm.errors import BadSample, ConfigError
from lit_mm.results import Target
from lit_mm.samples import Answer, Sample
from lit_mm.seeding import generator, stable_hash
from lit_mm.sources.records import Record
from lit_mm.stream.lanes import Cost
from lit_mm.tasks import TASKS, Task
from lit_mm.vision.augmentation import Augmentation

_UNKNOWN_ANSWER = "?"
_PROBED_ANSWERS = 24


@dataclass(frozen=True, slots=True)
class Prepared:
    """A sample with everything drawn and no pixel read."""

    key: str
    sample: Sample
    conversation: Conversation
    plan: Plan
    answered: bool = True


@dataclass(frozen=True)
class Entry:
    dataset: Dataset
    task: Task
    encoder: Encoder
    seed: int

    @property
    def task_name(self) -> str:
        return components.name_of(self.dataset.task)

    def converse(self, number: int, visit: int = 0) -> tuple[Sample, Conversation, int]:
        """Every draw is keyed by seed, entry, sample and visit. Outside training the run's seed has no part in it."""
        sample = self.dataset[number]
        if self.dataset.config.prompt and not sample.question:
            sample = replace(sample, question=self.dataset.config.prompt)
        seed = stable_hash(self.seed, self.dataset.name, sample.key, visit)
        conversation = self.task(sample, generator(seed, "task"))
        if not isinstance(conversation, Conversation):
            raise ConfigError(f"the task {self.task_name} returned {type(conversation).__name__}, not a Conversation.")
        return sample, conversation, seed

    def prepare(self, number: int, visit: int = 0) -> Prepared:
        sample, conversation, seed = self.converse(number, visit)
        *asked, answer = conversation.turns
        answered = self.dataset.stage != "predict" or any(not isinstance(p, str) or p.strip() for p in answer.parts)
        if not answered:
            conversation = Conversation(*asked, assistant(_UNKNOWN_ANSWER))
        return Prepared(self.dataset.key(number), sample, conversation, self.encoder.plan(conversation, seed), answered)

    def cost(self, prepared: Prepared) -> Cost:
        return Cost(len(prepared.plan.tokens.ids), prepared.plan.tiles)

    def encode(self, prepared: Prepared) -> Encoded:
        plan = prepared.plan
        target = None if self.encoder.training else self._target(prepared)
        tilings = [picture.tiling for picture in plan.pictures]
        return Encoded(
            prepared.key, self.task_name, plan.tokens, self.encoder.render(plan), tilings, plan.truncated, target
        )

    def _target(self, prepared: Prepared) -> Target:
        plan, conversation = prepared.plan, prepared.conversation
        whole = len(plan.turns) == len(conversation.turns)
        answers = (whole and conversation.references) or (Answer(plan.answer),) * prepared.answered
        target = Target(
            prepared.key,
            plan.question,
            tuple(answer for answer in answers if answer.text),
            str(prepared.sample.image) if prepared.sample.images else None,
            conversation.objects,
            conversation.categories,
            oriented=any(isinstance(part, Boxes | Listing) and part.oriented for part in plan.turns[-1].parts),
            template=self.encoder.template,
            group=self.group_of(prepared.sample),
        )
        views = [framed.view for framed in plan.pictures if framed.picture.crop is None]
        if not views:
            return target
        inverse = tuple(map(tuple, np.linalg.inv(views[-1].matrix).tolist()))
        return replace(target, to_original=inverse, input_size=views[-1].size)

    def group_of(self, sample: Sample) -> str | None:
        field = self.dataset.config.report_by
        return None if field is None else str(Record(sample.fields).get(field)).strip()

    @cached_property
    def max_new_tokens(self) -> int:
        """A quarter more than the longest answer. The index knows which few samples can hold that."""
        if self.dataset.config.max_new_tokens:
            return self.dataset.config.max_new_tokens
        longest = 0
        sizes = self.dataset.index.numbers("answer_size")[self.dataset.rows]
        for number in np.argsort(-sizes, kind="stable")[:_PROBED_ANSWERS].tolist():
            try:
                prepared = self.prepare(number)
            except BadSample:
                continue
            texts = [answer.text for answer in self._target(prepared).answers]
            longest = max([longest, *(len(self.encoder.language.vocabulary.encode(text)[0]) for text in texts)])
        if self.dataset.stage == "predict" and ("objects" in getattr(self.task, "needs", ()) or not longest):
            return max(256, longest + longest // 4 + 8)
        return longest + longest // 4 + 8


def build_task(dataset: Dataset, prompts: Mapping[str, Sequence[str]], references: Any = None) -> Any:
    spec, config = dataset.task, dataset.config
    if components.is_built(spec):
        return spec
    factory = components.factory_of(spec, TASKS, "task")
    lists = getattr(factory, "prompt_lists", {})
    offered = {argument: [config.prompt] if config.prompt else prompts[name] for argument, name in lists.items()}
    offered |= {"stage": dataset.stage, "categories": dataset.categories, "references": references}
    options = {**config.task_options, **components.options_of(spec)}
    if "prompts" in options:  # The entry's own prompts stand for all of the task's lists.
        offered |= dict.fromkeys(lists, options["prompts"])
    if config.prompt and not lists and "answers" not in getattr(factory, "needs", ("answers",)):
        raise ConfigError(f"the task {components.name_of(spec)!r} takes no `prompt`. Remove it.")
    return components.construct(factory, options, f"{components.name_of(spec)} task", offered)


def augmentations(dataset: Dataset, task: Any) -> tuple[Augmentation, Augmentation]:
    """What the entry draws per visit, and what is left of it without augmentation."""
    framing = Augmentation.of(getattr(task, "framing", None))
    wanted = getattr(task, "augment", False) if dataset.config.augment is None else dataset.config.augment
    drawn = Augmentation.of(getattr(task, "augmentation", "mild") if wanted is True else wanted)
    if dataset.stage != "train" or not wanted:
        return framing, framing
    return replace(drawn, geometry=drawn.geometry or framing.geometry), framing


def build_entry(dataset: Dataset, task: Task, language: Language, seed: int, **encoding: Any) -> Entry:
    config, training = dataset.config, dataset.stage == "train"
    framer = Framer(language.family, *augmentations(dataset, task), getattr(task, "may_flip", True))
    encoding["max_tiles"] = config.max_tiles or encoding.get("max_tiles")
    template = config.template or getattr(task, "template", None)
    language.encoder(template)  # A template that cannot work fails here, not in a worker.
    encoder = Encoder(language, framer, template=template, training=training, **encoding)
    return Entry(dataset, task, encoder, seed if training else 0)
