"""A chosen and a rejected answer to one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from numpy.random import Generator

from lit_mm.conversation import Conversation
from lit_mm.errors import BadSample, EmptyAnswer
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import checked
from lit_mm.samples import Message, Sample, after_last_question
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.prompts import Prompted, default_prompts


@dataclass
@checked
class Preference(Prompted, Chat):
    """Learn to prefer a chosen answer to a rejected one. Its entries give a `PairBatch`, and train by DPO.

    The prompt is a chat up to its last user turn. A pair of captions gets its image and a drawn prompt.
    """

    supervise: Literal["all", "last"] = field(default="all", init=False)
    prompts: Sequence[str] = default_prompts()["caption"]
    """For records without a prompt of their own."""

    needs: ClassVar = ("rejected",)
    takes_prompt: ClassVar = True
    prompt_list: ClassVar = "caption"
    batch_kind: ClassVar = "preference"

    def each_question(self, sample: Sample) -> list[Sample]:
        pairs = () if sample.turns else zip(sample.captions, sample.rejected, strict=False)
        return [replace(sample, captions=(caption,), rejected=(worse,)) for caption, worse in pairs if worse.text]

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        if not sample.rejected:
            raise EmptyAnswer("the rejected answer is empty or missing.")
        if not sample.turns:
            sample = self._as_chat(sample, rng)
        if any(message.role in ("system", "user") for message in sample.rejected):
            raise BadSample("the rejected answer follows another prompt than the chosen one.")
        place = after_last_question(sample.turns)
        _check_answer("chosen", sample.turns[place:])
        _check_answer("rejected", sample.rejected)
        chosen = super().__call__(sample, rng)
        rejected = super().__call__(replace(sample, turns=(*sample.turns[:place], *sample.rejected)), rng)
        answer = rejected.turns[after_last_question(rejected.turns) :]
        return Conversation(*chosen.turns, rejected=answer, tools=chosen.tools)

    def _as_chat(self, sample: Sample, rng: Generator) -> Sample:
        """Where a reader gives several captions, each with its own negative, one pair is drawn per visit."""
        pairs = list(zip(sample.captions or ("",), sample.rejected, strict=False))
        caption, negative = pick(rng, [pair for pair in pairs if pair[1].text] or pairs)
        turns = Message("user", pick(rng, self.prompts)), Message("assistant", caption)
        return replace(sample, turns=turns, rejected=(negative,))


def _check_answer(side: str, answer: Sequence[Message]) -> None:
    said = [message for message in answer if message.role == "assistant"]
    if not said or not all(message.text.strip() or message.calls for message in said):
        raise EmptyAnswer(f"the {side} answer is empty.")
    if not said[-1].loss:
        raise BadSample(f"the {side} answer is marked as one not to train on.")
