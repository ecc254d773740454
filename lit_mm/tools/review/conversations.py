"""Review the samples of an entry whose task makes conversations."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from lit_mm.batches.batch import Batch, Encoded
from lit_mm.batches.conversation import ConversationProducer, PlannedConversation
from lit_mm.batches.encoder import Plan
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Target
from lit_mm.samples import Box, ImageRef, Object, Sample
from lit_mm.sources.headers import measure
from lit_mm.tools.review.judge import Judge, Place
from lit_mm.tools.review.questions import Question, questions_of
from lit_mm.tools.review.records import ReviewedSample, ScoredAnswer, ShownBox
from lit_mm.tools.review.suspicion import Suspicions, objects_in, suspicion_of, suspicions, worst_if_nan
from lit_mm.tools.review.tokens import ScoredRow, Speller, scored_rows


@dataclass(frozen=True, slots=True)
class Row:
    question: Question
    encoded: Encoded


@dataclass(frozen=True, slots=True)
class _Answer:
    place: Place
    planned: PlannedConversation
    shown: ScoredAnswer
    suspicions: Suspicions


class Conversations(Judge[Row, ScoredRow]):
    """With `every_label` the samples are ranked by suspicion, and otherwise by their loss in evaluation."""

    def __init__(self, entry: OpenEntry, every_label: bool) -> None:
        super().__init__(ranked_by="suspicion" if every_label else "loss")
        self._dataset, self._producer = entry.dataset, cast(ConversationProducer, entry.producer)
        self._every_label, self._spelt = every_label, Speller(self._producer.chat_format.family)

    def rows(self, number: int) -> list[Row]:
        questions = questions_of(self._producer, self._dataset.visit(number), self._every_label)
        return [Row(question, self._producer.render(question.whole)) for question in questions]

    def score(self, model: Any, rows: Sequence[Row]) -> list[ScoredRow]:
        batch = self._collated(row.encoded for row in rows)
        self.shortened.update(batch.truncated)
        return scored_rows(model, batch)

    def _collated(self, encoded: Iterable[Encoded]) -> Batch:
        return self._producer.collate([[item] for item in encoded], (), 1)

    def sample(self, number: int, scored: Sequence[tuple[Row, ScoredRow]]) -> tuple[ReviewedSample, Place]:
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
            images=images_of(shown.planned.visit.sample, row.question.whole.plan),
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


def images_of(sample: Sample, plan: Plan) -> tuple[ImageRef, ...]:
    """The sample's own images, and then the frames that the model saw of its videos."""
    frames = (frame for seen in plan.pictures for frame in seen.frames or [seen.picture.image] * seen.picture.in_video)
    return (*sample.images, *frames)
