"""The loss of each answer token, and from it how likely a label is wrong.

A label is suspect when a model that has learnt from all the other labels firmly disagrees with it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.batches.conversation import ConversationProducer, PlannedConversation
from lit_mm.conversation import Boxes, Listing, Picture, Turn
from lit_mm.families.family import Family
from lit_mm.results import Target
from lit_mm.samples import Object
from lit_mm.tools.review.records import Token, worst_if_nan
from lit_mm.training.evaluation.confidences import box_tokens
from lit_mm.training.losses.sample_losses import SampleLosses

_MOST_TOKENS_IN_A_CHARACTER = 4
WORST_TOKENS = 4
_BROKEN = "\ufffd"


@dataclass(frozen=True, slots=True)
class ScoredRow:
    """One sample's sequence."""

    ids: list[int]
    losses: NDArray[np.float64]
    """Of each token, and 0 where it is not supervised."""
    supervised: NDArray[np.bool_]
    answer_start: int

    @property
    def loss(self) -> float:
        return float(self.losses[self.supervised].mean())

    def answers(self) -> list[slice]:
        """Each run of supervised tokens before the last answer, and then that answer with any gaps that it has."""
        earlier = np.diff(self.supervised[: self.answer_start], prepend=False, append=False).nonzero()[0].tolist()
        runs = [slice(start, end) for start, end in zip(earlier[0::2], earlier[1::2], strict=True)]
        end = int(self.supervised.nonzero()[0][-1]) + 1
        return [*runs, slice(self.answer_start, end)] if end > self.answer_start else runs


def scored_rows(model: Any, batch: Batch) -> list[ScoredRow]:
    """Of a batch with one sample in each row."""
    losses = np.zeros(batch.input_ids.shape)
    found = SampleLosses(model).of_tokens(model, batch.to(model.device))
    losses.flat[batch.prepared["loss_places"].numpy()] = found.float().cpu().numpy()
    rows = zip(batch.input_ids.tolist(), losses, (batch.labels != IGNORE).numpy(), batch.prompt_len, strict=True)
    return [ScoredRow(ids, own, supervised, start) for ids, own, supervised, (start,) in rows]


class Speller:
    """Gives tokens the text that they have in their place. Those that spell one character together become one."""

    def __init__(self, family: Family) -> None:
        self._text_of = lru_cache(maxsize=1 << 16)(family.text_of)

    def __call__(self, row: ScoredRow, answer: slice) -> tuple[Token, ...]:
        ids, losses = row.ids[answer], row.losses[answer].tolist()
        return tuple(Token(text, sum(losses[place])) for text, place in self._pieces(ids))

    def _pieces(self, ids: Sequence[int]) -> Iterator[tuple[str, slice]]:
        """Each is decoded after the one before it, as some tokenizers drop the space at the start of a text."""
        before = start = 0
        for end in range(1, len(ids) + 1):
            text = self._text_of(tuple(ids[before:end]))[len(self._text_of(tuple(ids[before:start]))) :]
            is_partial = text.endswith(_BROKEN) and end - start < 4 * _MOST_TOKENS_IN_A_CHARACTER
            if end == len(ids) or not is_partial:
                yield text, slice(start, end)
                before, start = start, end


def suspicion_of(losses: NDArray[np.float64]) -> float:
    """The summed loss of a label's least likely tokens.

    The mean of all would hide one wrong word in a long answer, and the sum of all would rank answers by length.
    """
    return worst_if_nan(float(np.sort(losses)[-WORST_TOKENS:].sum()))


@dataclass(frozen=True, slots=True)
class Suspicions:
    """Of one answer."""

    most: float
    """Of its most suspect label."""
    objects: Sequence[tuple[Object, float]] = ()


def suspicions(
    producer: ConversationProducer, planned: PlannedConversation, ids: list[int], losses: NDArray[np.float64]
) -> Suspicions:
    """Of the last answer of `planned`, whose tokens these are.

    Each box in it is a label, and so is what follows the last box: an unlikely end tells of a missing object. An
    answer without boxes is one label, which belongs to the objects that the question points at.
    """
    *_, question, answer = planned.plan.turns
    written = list(objects_in(answer, planned))
    if not written:
        whole = suspicion_of(losses)
        return Suspicions(whole, [(item, whole) for item in objects_in(question, planned)])
    oriented = any(isinstance(part, Boxes | Listing) and part.oriented for part in answer.parts)
    frame = planned.plan.with_frame(Target("", oriented=oriented, template=producer.encoder.template))
    chat_format, found, end = producer.chat_format, [], 0
    for read, place in zip(chat_format.read(ids, frame).objects, box_tokens(chat_format, ids, frame), strict=True):
        if written:
            item = min(written, key=lambda true: _distance(true, read))
            written.remove(item)
            found.append((item, suspicion_of(losses[place])))
            end = place.stop
    return Suspicions(max([suspicion_of(losses[end:]), *(value for _, value in found)]), found)


def objects_in(turn: Turn, planned: PlannedConversation) -> Iterator[Object]:
    """Those of the sample's own that the turn writes or shows as a crop. A few-shot reference is another's."""
    sample = planned.visit.sample
    for part in turn.parts:
        if isinstance(part, Boxes | Listing):
            yield from part.objects
        elif isinstance(part, Picture) and part.crop and part.image in sample.images and not part.vary:
            yield part.crop


def _distance(true: Object, read: Object) -> tuple[bool, float]:
    """A box that is read back is a true one, rounded as the codec writes it."""
    other_category = bool(read.category) and read.category != true.category.strip()
    return other_category, math.dist(true.box or (0, 0, 0, 0), read.box or (0, 0, 0, 0))
