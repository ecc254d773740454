"""Review the samples of a preference entry. It needs no reference model: a pair is judged by its two losses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.batches.pairs.producer import EncodedPair, PairProducer, PlannedPair
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Target
from lit_mm.tools.review.conversations import images_of
from lit_mm.tools.review.judge import Judge, Place
from lit_mm.tools.review.questions import one_label_each
from lit_mm.tools.review.records import ReviewedSample, ScoredAnswer
from lit_mm.tools.review.suspicion import worst_if_nan
from lit_mm.tools.review.tokens import ScoredRow, Speller, scored_rows


@dataclass(frozen=True, slots=True)
class Row:
    planned: PlannedPair
    encoded: EncodedPair


@dataclass(frozen=True, slots=True)
class ScoredPair:
    chosen: ScoredRow
    rejected: ScoredRow

    @property
    def badness(self) -> float:
        return worst_if_nan(self.chosen.loss - self.rejected.loss)


class Pairs(Judge[Row, ScoredPair]):
    """With `every_label`, a sample that has several pairs is ranked by the worst of them."""

    def __init__(self, entry: OpenEntry, every_label: bool) -> None:
        super().__init__(ranked_by="chosen loss minus rejected loss")
        self._dataset, self._producer = entry.dataset, cast(PairProducer, entry.producer)
        self._every_label, self._spelt = every_label, Speller(self._producer.sides.chat_format.family)

    def rows(self, number: int) -> list[Row]:
        visit = self._dataset.visit(number)
        samples = list(one_label_each(self._producer.setup.task, visit.sample)) if self._every_label else []
        plans = (self._producer.plan(replace(visit, sample=sample)) for sample in samples or [visit.sample])
        return [Row(planned, self._producer.render(planned)) for planned in plans]

    def _collated(self, rows: Iterable[Row]) -> PairBatch:
        return self._producer.collate([[row.encoded] for row in rows], (), 1)

    def score(self, model: Any, rows: Sequence[Row]) -> list[ScoredPair]:
        batch = self._collated(rows)
        self.shortened.update(batch.truncated)
        return list(map(ScoredPair, scored_rows(model, batch.chosen), scored_rows(model, batch.rejected)))

    def sample(self, number: int, scored: Sequence[tuple[Row, ScoredPair]]) -> tuple[ReviewedSample, Place]:
        worst = max(range(len(scored)), key=lambda at: scored[at][1].badness)
        row, pair = scored[worst]
        target, chosen = cast(Target, row.encoded.chosen.target), row.planned.chosen
        reviewed = ReviewedSample(
            key=target.key,
            badness=pair.badness,
            prompt=target.prompt,
            truths=tuple(answer.text for answer in target.answers),
            rejected=target.rejected,
            loss=pair.chosen.loss,
            scores={"rejected_loss": pair.rejected.loss},
            group=target.group,
            images=images_of(chosen.visit.sample, chosen.plan),
            answers=tuple(answer for row, pair in scored for answer in self._answers(row, pair)),
        )
        return reviewed, (worst, 0)

    def _answers(self, row: Row, pair: ScoredPair) -> Iterator[ScoredAnswer]:
        for role, side in (("chosen", pair.chosen), ("rejected", pair.rejected)):
            for place in side.answers():
                yield ScoredAnswer(row.planned.chosen.plan.question, self._spelt(side, place), role)

    def to_generate_from(self, chosen: Iterable[tuple[int, Place]]) -> Batch:
        return self._collated(self.rows(number)[pair] for number, (pair, _) in chosen).chosen
