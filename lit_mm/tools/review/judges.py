"""Turn a conversation or a preference pair into rows for the model, and the rows' losses into a reviewed sample."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

from lit_mm.batches.batch import Batch, Encoded
from lit_mm.batches.boxes import BoxBatch
from lit_mm.batches.conversation import ConversationProducer, PlannedConversation
from lit_mm.batches.encoder import Plan
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.batches.pairs.producer import EncodedPair, PairProducer, PlannedPair
from lit_mm.errors import ConfigError
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Target
from lit_mm.samples import Box, ImageRef, Object, Sample
from lit_mm.sources.headers import measure
from lit_mm.tools.review.questions import Question, one_label_each, questions_of
from lit_mm.tools.review.records import ReviewedSample, ScoredAnswer, ShownBox, worst_if_nan
from lit_mm.tools.review.suspicion import (
    ScoredRow,
    Speller,
    Suspicions,
    objects_in,
    scored_rows,
    suspicion_of,
    suspicions,
)

RowT = TypeVar("RowT")
ScoredT = TypeVar("ScoredT")
Place = tuple[int, int]
"""Of an answer in its sample: the number of its question, and of its round in that."""


class Judge(ABC, Generic[RowT, ScoredT]):
    """Makes rows of a sample, scores a batch of rows, and makes a reviewed sample of the scored rows of one."""

    def __init__(self, ranked_by: str) -> None:
        self.ranked_by = ranked_by

    @abstractmethod
    def rows(self, number: int) -> list[RowT]:
        """Raises `BadSample` for a sample that cannot be used."""

    @abstractmethod
    def score(self, model: Any, rows: Sequence[RowT]) -> list[ScoredT]: ...

    @abstractmethod
    def sample(self, number: int, scored: Sequence[tuple[RowT, ScoredT]]) -> tuple[ReviewedSample, Place]:
        """The sample without a prediction, and the answer that is to get one."""

    @abstractmethod
    def to_generate_from(self, chosen: Iterable[tuple[int, Place]]) -> Batch | BoxBatch:
        """A row for each sample's number and answer."""


@dataclass(frozen=True, slots=True)
class QuestionRow:
    question: Question
    encoded: Encoded


@dataclass(frozen=True, slots=True)
class _Answer:
    place: Place
    planned: PlannedConversation
    shown: ScoredAnswer
    suspicions: Suspicions


class Conversations(Judge[QuestionRow, ScoredRow]):
    """Ranks samples by their loss in evaluation, or with `every_label` by the suspicion of their worst label."""

    def __init__(self, entry: OpenEntry, every_label: bool) -> None:
        super().__init__(ranked_by="suspicion" if every_label else "loss")
        self._dataset, self._producer = entry.dataset, cast(ConversationProducer, entry.producer)
        self._every_label, self._spelt = every_label, Speller(self._producer.chat_format.family)

    def rows(self, number: int) -> list[QuestionRow]:
        questions = questions_of(self._producer, self._dataset.visit(number), self._every_label)
        return [QuestionRow(question, self._producer.render(question.whole)) for question in questions]

    def score(self, model: Any, rows: Sequence[QuestionRow]) -> list[ScoredRow]:
        return scored_rows(model, self._collated(row.encoded for row in rows))

    def _collated(self, encoded: Iterable[Encoded]) -> Batch:
        return self._producer.collate([[item] for item in encoded], (), 1)

    def sample(self, number: int, scored: Sequence[tuple[QuestionRow, ScoredRow]]) -> tuple[ReviewedSample, Place]:
        answers = [answer for at, (row, own) in enumerate(scored) for answer in self._answers(at, row.question, own)]
        shown = max(answers, key=lambda answer: answer.suspicions.most) if self._every_label else answers[-1]
        row = scored[shown.place[0]][0]
        target, plan = cast(Target, row.encoded.target), shown.planned.plan
        truths = tuple(answer.text for answer in target.answers) if shown.planned is row.question.whole else ()
        loss = float(sum(own.losses.sum() for _, own in scored) / sum(own.supervised.sum() for _, own in scored))
        boxes = self._true_boxes(number, [row.question.whole for row, _ in scored], answers)
        asked = (name for row, _ in scored for name in row.question.whole.conversation.categories)
        reviewed = ReviewedSample(
            key=target.key,
            badness=shown.suspicions.most if self._every_label else worst_if_nan(loss),
            prompt=plan.question,
            truths=truths or (plan.answer,),
            loss=loss,
            categories=tuple(sorted({box.category for box in boxes} - {""} or set(asked))),
            group=target.group,
            images=_images_of(shown.planned.visit.sample, row.question.whole.plan),
            true_boxes=boxes,
            answers=tuple(answer.shown for answer in answers),
        )
        return reviewed, shown.place

    def _answers(self, number: int, question: Question, row: ScoredRow) -> Iterator[_Answer]:
        places = row.answers()
        # A template may part an answer's loss or drop a round. Which round a run of tokens is from is then not known.
        known = len(places) == len(question.rounds)
        for at, place in enumerate(places):
            round_number = at if known else len(question.rounds) - 1
            planned, prompt = question.rounds[round_number], ""
            found = Suspicions(suspicion_of(row.losses[place]))
            if known or at == len(places) - 1:
                prompt = planned.plan.question
                if self._every_label:
                    found = suspicions(self._producer, planned, row.ids[place], row.losses[place])
            yield _Answer((number, round_number), planned, ScoredAnswer(prompt, self._spelt(row, place)), found)

    def _true_boxes(
        self, number: int, plans: Sequence[PlannedConversation], answers: Sequence[_Answer]
    ) -> tuple[ShownBox, ...]:
        """The objects that the questions are about, numbered as the dataset lists them."""
        objects = {_identity(item): item for planned in plans for item in _objects_of(planned)}
        if not objects or len(plans[0].visit.sample.images) != 1:
            return ()
        suspicion: dict[tuple[str, Box | None], float] = {}
        for item, value in (pair for answer in answers for pair in answer.suspicions.objects):
            suspicion[_identity(item)] = max(value, suspicion.get(_identity(item), 0.0))
        listed = measure(self._dataset.index[int(self._dataset.rows[number])]).objects
        numbers: dict[tuple[str, Box | None], list[int | None]] = {}
        for at, item in enumerate(listed):
            numbers.setdefault(_identity(item), []).append(at)
        boxes = [
            ShownBox(item.category, item.box, item.quad, item.ignored, suspicion=suspicion.get(identity), number=at)
            for identity, item in objects.items()
            for at in numbers.get(identity, [None])  # A task of the user's own may make objects.
            if item.box
        ]
        return tuple(sorted(boxes, key=lambda box: box.number or 0))

    def to_generate_from(self, chosen: Iterable[tuple[int, Place]]) -> Batch:
        rows = []
        for number, (question, round_number) in chosen:
            questions = questions_of(self._producer, self._dataset.visit(number), self._every_label)
            rows.append(self._producer.render(questions[question].rounds[round_number]))
        return self._collated(rows)


def _identity(item: Object) -> tuple[str, Box | None]:
    return item.category, item.box


def _objects_of(planned: PlannedConversation) -> Iterator[Object]:
    yield from planned.conversation.objects
    for turn in planned.conversation.turns:
        yield from objects_in(turn, planned)


def _images_of(sample: Sample, plan: Plan) -> tuple[ImageRef, ...]:
    """The sample's own images, and then the frames that the model saw of its videos."""
    frames = (frame for seen in plan.pictures for frame in seen.frames or [seen.picture.image] * seen.picture.in_video)
    return (*sample.images, *frames)


@dataclass(frozen=True, slots=True)
class PairRow:
    planned: PlannedPair
    encoded: EncodedPair


@dataclass(frozen=True, slots=True)
class ScoredPair:
    chosen: ScoredRow
    rejected: ScoredRow

    @property
    def badness(self) -> float:
        return worst_if_nan(self.chosen.loss - self.rejected.loss)


class Pairs(Judge[PairRow, ScoredPair]):
    """Ranks preference pairs by their two losses, so it needs no reference model.

    With `every_label`, a sample that has several pairs is ranked by the worst of them.
    """

    def __init__(self, entry: OpenEntry, every_label: bool) -> None:
        super().__init__(ranked_by="chosen loss minus rejected loss")
        self._dataset, self._producer = entry.dataset, cast(PairProducer, entry.producer)
        self._every_label, self._spelt = every_label, Speller(self._producer.sides.chat_format.family)

    def rows(self, number: int) -> list[PairRow]:
        visit = self._dataset.visit(number)
        samples = list(one_label_each(self._producer.setup.task, visit.sample)) if self._every_label else []
        plans = (self._producer.plan(replace(visit, sample=sample)) for sample in samples or [visit.sample])
        return [PairRow(planned, self._producer.render(planned)) for planned in plans]

    def _collated(self, rows: Iterable[PairRow]) -> PairBatch:
        return self._producer.collate([[row.encoded] for row in rows], (), 1)

    def score(self, model: Any, rows: Sequence[PairRow]) -> list[ScoredPair]:
        batch = self._collated(rows)
        return list(map(ScoredPair, scored_rows(model, batch.chosen), scored_rows(model, batch.rejected)))

    def sample(self, number: int, scored: Sequence[tuple[PairRow, ScoredPair]]) -> tuple[ReviewedSample, Place]:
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
            images=_images_of(chosen.visit.sample, chosen.plan),
            answers=tuple(answer for row, pair in scored for answer in self._answers(row, pair)),
        )
        return reviewed, (worst, 0)

    def _answers(self, row: PairRow, pair: ScoredPair) -> Iterator[ScoredAnswer]:
        for role, side in (("chosen", pair.chosen), ("rejected", pair.rejected)):
            for place in side.answers():
                yield ScoredAnswer(row.planned.chosen.plan.question, self._spelt(side, place), role)

    def to_generate_from(self, chosen: Iterable[tuple[int, Place]]) -> Batch:
        return self._collated(self.rows(number)[pair] for number, (pair, _) in chosen).chosen


def judge_for(entry: OpenEntry, every_label: bool) -> Judge[Any, Any]:
    if isinstance(entry.producer, PairProducer):
        return Pairs(entry, every_label)
    if isinstance(entry.producer, ConversationProducer):
        return Conversations(entry, every_label)
    kind = entry.producer.setup.traits.batch_kind
    raise ConfigError(f"{entry.dataset.name}: {kind} batches have no answers to review.")
