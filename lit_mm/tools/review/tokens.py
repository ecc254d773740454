"""The loss of each answer token in a batch, and those tokens as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.families.family import Family
from lit_mm.tools.review.records import Token
from lit_mm.training.losses.sample_losses import SampleLosses

_MOST_TOKENS_IN_A_CHARACTER = 4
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
