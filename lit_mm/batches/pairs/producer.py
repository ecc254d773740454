"""The producer of preference pairs. Each side is made as a conversation is, and the tiles are rendered once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lit_mm.batches.batch import Encoded
from lit_mm.batches.cards import Card
from lit_mm.batches.conversation import ConversationProducer, PlannedConversation
from lit_mm.batches.encoder import Encoder, Plan
from lit_mm.batches.pairs.batch import PairBatch, RejectedBatch
from lit_mm.batches.producer import EntrySetup, Producer, Visit
from lit_mm.batches.readable import conversation_cards, describe_pairs
from lit_mm.conversation import THINK_TAG, Conversation, answer_place
from lit_mm.errors import BadSample, ConfigError, SameAnswers, TooLong
from lit_mm.families.chat_format import ChatFormat
from lit_mm.results import Skipped
from lit_mm.runtime.console import screen_size
from lit_mm.stream.lanes import Cost


@dataclass(frozen=True, slots=True)
class PlannedPair:
    chosen: PlannedConversation
    rejected: PlannedConversation


@dataclass(frozen=True, slots=True)
class EncodedPair:
    """The two sides hold the same tiles."""

    chosen: Encoded
    rejected: Encoded


class PairProducer(Producer[PlannedPair, EncodedPair, PairBatch]):
    has_tokens = True
    resizes_on_device = True

    def __init__(self, setup: EntrySetup, chat_format: Callable[[], ChatFormat]) -> None:
        if setup.stage == "predict":
            raise ConfigError("a pair has nothing to predict. Make it a test entry, or set `task` to chat or caption.")
        self.setup = setup
        self.sides = ConversationProducer(setup, chat_format)

    def plan(self, visit: Visit) -> PlannedPair:
        made = self.sides.made_by_task(visit)
        if not made.rejected:
            raise ConfigError(f"the task {self.setup.task_name} makes pairs, and gave its Conversation no `rejected`.")
        chosen, rejected = (self.sides.finished(side, visit) for side in made.sides())
        ours, theirs = plan_pair(self.sides.encoder, chosen, rejected, visit.seed)
        return PlannedPair(
            PlannedConversation(visit, chosen, ours, answered=True),
            PlannedConversation(visit, rejected, theirs, answered=True),
        )

    def cost(self, planned: PlannedPair) -> Cost:
        """Of the longer side, so that a packed row fits on both."""
        return max(self.sides.cost(planned.chosen), self.sides.cost(planned.rejected))

    def pixels(self, planned: PlannedPair) -> int:
        return self.sides.pixels(planned.chosen)

    def render(self, planned: PlannedPair) -> EncodedPair:
        chosen = self.sides.render(planned.chosen)
        if chosen.target is not None:
            chosen = replace(chosen, target=replace(chosen.target, rejected=self.sides.true_answer(planned.rejected)))
        return EncodedPair(chosen, replace(chosen, tokens=planned.rejected.plan.tokens))

    def filler(self) -> EncodedPair:
        filler = self.sides.filler()
        return EncodedPair(filler, filler)

    def collate(self, rows: Sequence[Sequence[EncodedPair]], skipped: Sequence[Skipped], ranks: int) -> PairBatch:
        chosen = self.sides.collate([[pair.chosen for pair in row] for row in rows], skipped, ranks)
        rejected = [[pair.rejected for pair in row] for row in rows]
        stand_in = self.sides.stand_in_for(rejected, ranks)
        fields = self.sides.collator.text_fields(rejected, skipped, packed=self.setup.packing, stand_in=stand_in)
        return PairBatch(RejectedBatch(chosen=chosen, **fields))

    def check(self, probes: Iterable[Visit]) -> None:
        if any(visit.sample.turns and visit.sample.question for visit in probes):
            raise ConfigError("`prompt` has no effect, as the records have prompts of their own. Remove it.")

    def check_mix(self, first: "PairProducer") -> None:
        self.sides.check_mix(first.sides)

    def longest_answer(self, probes: Iterable[Visit]) -> int:
        return self.sides.longest_answer(probes, lambda visit: self.plan(visit).chosen)

    def faults(self, planned: PlannedPair) -> Iterator[tuple[str, str]]:
        return self.sides.faults(planned.chosen)

    def describe(self, batch: PairBatch) -> str:
        return describe_pairs(batch.chosen, batch.rejected, self.sides.chat_format, screen_size())

    def cards(self, batch: PairBatch) -> Iterator[Card]:
        sides = (conversation_cards(side, self.sides.chat_format) for side in (batch.chosen, batch.rejected))
        return map(_pair_card, *sides)


def plan_pair(encoder: Encoder, chosen: Conversation, rejected: Conversation, seed: int) -> tuple[Plan, Plan]:
    """Fit both answers into `max_length` behind one prompt, whose turns the longer one decides."""
    first = encoder.plan(chosen, seed)
    second = _behind_prompt(encoder, first, rejected)
    if encoder.fits(second):
        second = encoder.cut(second)
    else:
        second = encoder.plan(rejected, seed)
        first = encoder.cut(_behind_prompt(encoder, second, chosen))
    truncated = first.truncated or second.truncated
    if np.array_equal(first.tokens.ids, second.tokens.ids):
        if truncated:
            raise TooLong(f"the two answers differ only beyond max_length={encoder.max_length}.")
        raise SameAnswers("the template writes the two answers alike.")
    start = _answer_start(encoder, first, second)
    return _answering_from(first, start, truncated), _answering_from(second, start, truncated)


def _behind_prompt(encoder: Encoder, plan: Plan, conversation: Conversation) -> Plan:
    """The answer of `conversation` behind the prompt and the views of `plan`, whatever its length."""
    answer = conversation.turns[answer_place(conversation.turns) :]
    return encoder.write(conversation, (*plan.turns[: answer_place(plan.turns)], *answer), plan.pictures)


def _answer_start(encoder: Encoder, *plans: Plan) -> int:
    """The first token that carries a loss on either side, or in which the sides differ.

    They can differ before the answer's words: by white space, or by an empty thought that the template adds to one.
    """
    ours, theirs = (plan.tokens.ids for plan in plans)
    length = min(len(ours), len(theirs))
    alike = int(np.append(ours[:length] != theirs[:length], True).argmax())
    own_starts = [int(plan.tokens.supervised.argmax()) for plan in plans]
    start = min(alike, *own_starts)
    written, prompted = encoder.text.template.openings
    for plan, own_start in zip(plans, own_starts, strict=True):
        between = encoder.chat_format.family.text_of(plan.tokens.ids[start:own_start].tolist())
        if THINK_TAG.sub("", between.replace(prompted.removeprefix(written), "")).strip():
            raise BadSample("the template writes the prompt differently before the two answers. Try template=chatml.")
    return start


def _answering_from(plan: Plan, start: int, truncated: bool) -> Plan:
    supervised = plan.tokens.supervised.copy()
    supervised[start : supervised.argmax()] = True
    return replace(plan, tokens=replace(plan.tokens, supervised=supervised, answer_start=start), truncated=truncated)


def _pair_card(chosen: Card, rejected: Card) -> Card:
    """The prompt and its pictures once, and then each answer under its name. Tokens count on both sides."""
    for ours, theirs in zip(chosen.figures, rejected.figures, strict=True):
        only_theirs = [shape for shape in theirs.shapes if shape not in ours.shapes]
        ours.shapes += [(f"rejected {label}", outline) for label, outline in only_theirs]
    start = next(place for place, (_, has_loss) in enumerate(chosen.spans) if has_loss)
    answers = ("[chosen]\n", False), *chosen.spans[start:], ("\n[rejected]\n", False), *rejected.spans[start:]
    return replace(
        chosen,
        spans=[*chosen.spans[:start], ("\n", False), *answers],
        tokens=chosen.tokens + rejected.tokens,
        supervised=chosen.supervised + rejected.supervised,
        padding=chosen.padding + rejected.padding,
    )
