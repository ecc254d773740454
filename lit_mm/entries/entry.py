"""An entry at work: from a sample's number to its plan, and on to its tokens and tiles."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lit_mm import components
from lit_mm.batching import Encoded
from lit_mm.conversation import Boxes, Conversation, Listing, assistant
from lit_mm.encoding.encoder import Encoder, Plan
from lit_mm.entries.dataset import Dataset
from lit_mm.errors import BadSample, ConfigError
from lit_mm.results import Target
from lit_mm.samples import Answer, Sample
from lit_mm.seeding import generator, stable_hash
from lit_mm.sources.records import Record
from lit_mm.stream.lanes import Cost
from lit_mm.tasks import Task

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
        known = any(part.strip() if isinstance(part, str) else conversation.objects for part in answer.parts)
        answered = self.dataset.stage != "predict" or known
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
            prepared.key,
            self.task_name,
            plan.tokens,
            self.encoder.render(plan),
            tilings,
            plan.truncated,
            target,
            bool(prepared.sample.videos),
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
            group=self._group(prepared),
        )
        return plan.framed(target)

    def _group(self, prepared: Prepared) -> str | None:
        if field := self.dataset.config.report_by:
            return str(Record(prepared.sample.fields).get(field)).strip()
        categories, novel = prepared.conversation.categories, self.dataset.novel
        return None if not novel or len(categories) != 1 else "novel" if categories[0] in novel else "base"

    def _longest(self) -> list[int]:
        """The few samples that can hold the longest answer."""
        return np.argsort(-self.dataset.index.numbers("answer_size")[self.dataset.rows], kind="stable")[
            :_PROBED_ANSWERS
        ].tolist()

    def check_fit(self) -> None:
        """For tasks whose prompts cannot be shortened."""
        needed = 0
        for number in {*self._longest(), *range(min(len(self.dataset), _PROBED_ANSWERS))}:
            with suppress(BadSample):
                _, conversation, seed = self.converse(number)
                tokens = self.encoder.draft(conversation, conversation.turns, self.encoder.max_tiles, seed).tokens
                needed = max(needed, len(tokens.ids) if self.encoder.training else tokens.answer_start + 1)
        if needed > self.encoder.max_length:
            raise ConfigError(
                f"an episode needs max_length={needed}, and it is {self.encoder.max_length}. "
                "Raise it, or lower n_references, n_way or max_tiles."
            )

    @cached_property
    def max_new_tokens(self) -> int:
        """A quarter more than the longest answer. The index knows which few samples can hold that."""
        if self.dataset.config.max_new_tokens:
            return self.dataset.config.max_new_tokens
        longest = 0
        for number in self._longest():
            try:
                prepared = self.prepare(number)
            except BadSample:
                continue
            texts = [answer.text for answer in self._target(prepared).answers]
            longest = max([longest, *(len(self.encoder.language.vocabulary.encode(text)[0]) for text in texts)])
        return max(256 * (self.dataset.stage == "predict"), longest + longest // 4 + 8)
