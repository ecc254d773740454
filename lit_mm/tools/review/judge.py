"""What the review of an entry asks of each kind of batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from lit_mm.batches.batch import Batch
from lit_mm.tools.review.records import ReviewedSample

RowT = TypeVar("RowT")
ScoredT = TypeVar("ScoredT")
Place = tuple[int, int]
"""Of an answer in its sample: the number of its question, and of its round in that."""


class Judge(ABC, Generic[RowT, ScoredT]):
    """Makes rows of a sample, scores a batch of rows, and makes a reviewed sample of the scored rows of one."""

    def __init__(self, ranked_by: str) -> None:
        self.ranked_by = ranked_by
        self.shortened: set[str] = set()
        """The keys of the samples that were shortened to fit."""

    @abstractmethod
    def rows(self, number: int) -> list[RowT]:
        """Raises `BadSample` for a sample that cannot be used."""

    @abstractmethod
    def score(self, model: Any, rows: Sequence[RowT]) -> list[ScoredT]: ...

    @abstractmethod
    def sample(self, number: int, scored: Sequence[tuple[RowT, ScoredT]]) -> tuple[ReviewedSample, Place]:
        """The sample without a prediction, and the answer that is to get one."""

    @abstractmethod
    def to_generate_from(self, chosen: Iterable[tuple[int, Place]]) -> Batch:
        """A row for each sample's number and answer."""
