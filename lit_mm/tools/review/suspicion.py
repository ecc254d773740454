"""How likely a label is wrong: how firmly a model that has learnt from all the other labels disagrees with it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lit_mm.batches.conversation import ConversationProducer, PlannedConversation
from lit_mm.conversation import Boxes, Listing, Picture, Turn
from lit_mm.results import Target
from lit_mm.samples import Object
from lit_mm.training.evaluation.confidences import box_tokens

WORST_TOKENS = 4


def suspicion_of(losses: NDArray[np.float64]) -> float:
    """The summed loss of a label's least likely tokens.

    The mean of all would hide one wrong word in a long answer, and the sum of all would rank answers by length.
    """
    return worst_if_nan(float(np.sort(losses)[-WORST_TOKENS:].sum()))


def worst_if_nan(value: float) -> float:
    """NaN has no place in an order."""
    return math.inf if math.isnan(value) else value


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
