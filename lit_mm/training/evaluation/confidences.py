"""A confidence for each box of an answer, from the probabilities of its tokens."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from lit_mm.families.chat_format import ChatFormat
from lit_mm.results import Target
from lit_mm.samples import Object

_PART_OF_A_NUMBER = re.compile(r"[\d.]{2,}")


def _first(holds: Callable[[int], bool], start: int, last: int) -> int:
    """The least count from `start` on that `holds`, else `last`. The search widens from `start`, as it is near."""
    reach = 4
    while start + reach < last and not holds(start + reach):
        start, reach = start + reach + 1, 2 * reach
    return start + bisect_left(range(start, min(start + reach, last)), True, key=holds)


def box_tokens(chat_format: ChatFormat, ids: list[int], target: Target) -> Iterator[slice]:
    """Where each box of `chat_format.read` is in `ids`: from the end of the box before it to its own.

    A box ends with the first token after which it can be read in full, with its label. That asks nothing of a codec
    but its parser.
    """
    text_of = chat_format.family.text_of
    answer = chat_format.read(ids, target)

    def has_thought(count: int) -> bool:
        return "</think>" in text_of(ids[:count])

    def has_box(number: int, box: Object, count: int) -> bool:
        return chat_format.read(ids[:count], target).objects[number : number + 1] == (box,)

    start = _first(has_thought, 0, len(ids)) if has_thought(len(ids)) and "</think>" not in answer.text else 0
    for number, box in enumerate(answer.objects):
        end = _first(partial(has_box, number, box), min(start + 1, len(ids)), len(ids))
        # 0.500 can be read in full after its 5.
        while end < len(ids) and _PART_OF_A_NUMBER.fullmatch(text_of([ids[end - 1]])[-1:] + text_of([ids[end]])):
            end += 1
        yield slice(min(start, end - 1), end)
        start = end


def confidences(
    chat_format: ChatFormat, ids: list[int], log_probs: Sequence[float], target: Target
) -> tuple[float, ...]:
    """For each box, the probability of its least likely token. benchmarks/confidences.py compares other rules."""
    return tuple(math.exp(min(log_probs[place])) for place in box_tokens(chat_format, ids, target))
