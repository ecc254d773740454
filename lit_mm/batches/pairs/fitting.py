"""Fit both answers of a pair into `max_length` behind one prompt."""

from dataclasses import replace

import numpy as np

from lit_mm.batches.encoder import Encoder, Plan
from lit_mm.conversation import THINK_TAG, Conversation, answer_place
from lit_mm.errors import BadSample, SameAnswers, TooLong


def plan_pair(encoder: Encoder, chosen: Conversation, rejected: Conversation, seed: int) -> tuple[Plan, Plan]:
    """The answer that needs more room decides the prompt's turns, frames and tiles. The other gets that very prompt."""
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
    for plan, own_start in zip(plans, own_starts, strict=True):
        between = plan.tokens.ids[start:own_start].tolist()
        if between and THINK_TAG.sub("", encoder.chat_format.family.text_of(between)).strip():
            raise BadSample("the template writes the prompt differently before the two answers. Try template=chatml.")
    return start


def _answering_from(plan: Plan, start: int, truncated: bool) -> Plan:
    supervised = plan.tokens.supervised.copy()
    supervised[start : supervised.argmax()] = True
    return replace(plan, tokens=replace(plan.tokens, supervised=supervised, answer_start=start), truncated=truncated)
