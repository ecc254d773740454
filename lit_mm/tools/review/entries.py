"""Review one entry: score every sample, rank them, generate answers for the worst, and say what to beware of."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, TypeVar

import torch

from lit_mm.errors import BadSample
from lit_mm.models.detector import Detector
from lit_mm.pipeline.datasets import Dataset
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Skipped
from lit_mm.runtime.console import with_progress
from lit_mm.tasks.fewshot_classification import FewshotClassification
from lit_mm.tasks.ocr import Reading
from lit_mm.tasks.referring import Reg
from lit_mm.tools.review.detections import Detections
from lit_mm.tools.review.judges import Judge, Place, judge_for
from lit_mm.tools.review.records import ReviewedEntry, ReviewedSample
from lit_mm.training.detector_module import DetectorEvaluation
from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.training.evaluation.outcomes import Outcome

T = TypeVar("T")
_TOP = 100
_TIMES_ITS_SHARE = 3
_PROBES = 48
_SKILLS, _LEAST_SKILL = ("map_50", "iou_accuracy", "accuracy", "exact_match"), 0.1
"""A model can judge boxes once the first of these scores that the entry has reaches that value."""
_PERFECT = {
    **dict.fromkeys(("accuracy", "exact_match", "vqa_accuracy", "anls", "iou_accuracy", "map_50", "field_f1"), 1.0),
    **dict.fromkeys(("cer", "wer"), 0.0),
}
"""The scores that tell a right answer from a wrong one, each with its value for a right one."""


@dataclass(frozen=True, slots=True)
class _Ranked:
    number: int
    sample: ReviewedSample
    place: Place


@torch.inference_mode()
def review_entry(
    model: Any, pipeline: Pipeline, stage: str, name: str, most_generated: int, detector: Detector | None = None
) -> tuple[ReviewedEntry, list[str]]:
    """The entry, and what its reader should know of it."""
    dataset = pipeline.entry(name, stage).dataset
    kind = partial(DetectorEvaluation, recipe=detector) if detector else Evaluation
    evaluation = kind(pipeline.validating_on(name), "val") if stage == "train" else kind(pipeline, stage)
    entry, every_label = evaluation.pipeline.entry(name, evaluation.stage), stage == "train"
    judge = Detections(entry, every_label, detector) if detector else judge_for(entry, every_label)
    size = pipeline.options.eval_rows
    skipped: list[Skipped] = []
    ranked = sorted(_scored(judge, model, dataset, size, skipped), key=lambda item: -item.sample.badness)
    worst = ranked[:most_generated]
    outcomes = evaluation.with_own_scores(name, list(_generated(judge, model, evaluation, dataset, worst, size)))
    samples = [_with_outcome(item.sample, own, bool(detector)) for item, own in zip(worst, outcomes, strict=True)]
    reviewed = ReviewedEntry(
        stage,
        name,
        entry.producer.setup.task_name,
        (*samples, *(item.sample for item in ranked[most_generated:])),
        judge.ranked_by,
        compares_characters=isinstance(entry.producer.setup.task, Reading),
        excluded=excluded_keys(dataset),
        exclude_setting=exclude_setting(dataset),
        skipped=tuple(skipped),
        key_prefix=_key_prefix(dataset),
    )
    notes = list(_notes(reviewed, len(samples)))
    if len(worst) == len(ranked):
        reviewed = replace(reviewed, scores=_scores(entry, outcomes))
    if any(box.suspicion is not None for sample in reviewed.samples for box in sample.true_boxes):
        probes = ranked[:: math.ceil(len(ranked) / _PROBES)]  # The worst alone would say that no model has learnt.
        scores = reviewed.scores or _scores(entry, list(_generated(judge, model, evaluation, dataset, probes, size)))
        if (skill := next((name for name in _SKILLS if name in scores), None)) and scores[skill] < _LEAST_SKILL:
            cause = f"its {skill} on these samples is only {scores[skill]:.2f}, so it doubts right labels too"
            note = f"{reviewed.label}: the model cannot judge the labels: {cause}. No box is marked. Train it further."
            return replace(reviewed, can_judge=False), [note, *notes]
    return reviewed, [*caveats(reviewed, entry.producer.setup.task), *notes]


def _scores(entry: OpenEntry, outcomes: Sequence[Outcome]) -> dict[str, float]:
    """The entry's metrics over these outcomes, without those of single categories and fields."""
    if not outcomes or not len(metrics := entry.new_metrics()):
        return {}
    metrics.update([outcome.prediction for outcome in outcomes], [outcome.target for outcome in outcomes])
    return {name: float(value) for name, value in metrics.compute().items() if "/" not in name}


def excluded_keys(dataset: Dataset) -> tuple[str, ...]:
    return tuple(_key_prefix(dataset) + dataset.index.key(row) for row in dataset.excluded.tolist())


def _key_prefix(dataset: Dataset) -> str:
    """A dataset's val and test splits share the list of its train entry, and often count their ids anew."""
    return f"{dataset.label}/" if dataset.from_train_entry and not dataset.config.holdout else ""


def exclude_setting(dataset: Dataset) -> str:
    """An entry that comes of `holdout` or of a dataset's own splits has the settings of its train entry."""
    return f"data.{'train' if dataset.from_train_entry else dataset.stage}.{dataset.name}.exclude"


def _scored(
    judge: Judge[Any, Any], model: Any, dataset: Dataset, size: int, skipped: list[Skipped]
) -> Iterator[_Ranked]:
    """Batches are full, though a sample may have any number of rows. Bad samples go into `skipped`."""

    def rows() -> Iterator[tuple[int, object]]:
        for number in with_progress(range(len(dataset)), f"{dataset.label}: losses"):
            try:
                yield from [(number, row) for row in judge.rows(number)]
            except BadSample as error:
                skipped.append(Skipped(dataset.key(number), str(error)))

    def scored_rows() -> Iterator[tuple[int, object, object]]:
        for batch in _in_batches(rows(), size):
            for (number, row), scored in zip(batch, judge.score(model, [row for _, row in batch]), strict=True):
                yield number, row, scored

    for number, own in groupby(scored_rows(), lambda item: item[0]):
        yield _Ranked(number, *judge.sample(number, [(row, scored) for _, row, scored in own]))


def _generated(
    judge: Judge[Any, Any], model: Any, evaluation: Evaluation, dataset: Dataset, chosen: Sequence[_Ranked], size: int
) -> Iterator[Outcome]:
    for items in _in_batches(with_progress(chosen, f"{dataset.label}: predictions"), size):
        batch = judge.to_generate_from((item.number, item.place) for item in items).to(model.device)
        for at, said in enumerate(evaluation.predictions(model, dataset.name, batch)):
            yield Outcome(items[at].number, batch.targets[at], prediction=said)


def _with_outcome(sample: ReviewedSample, outcome: Outcome, only_sure: bool) -> ReviewedSample:
    if outcome.prediction is None:
        return sample
    scores = {**sample.scores, **outcome.scores}
    return replace(sample.answered(outcome.prediction, only_sure), scores=scores, verdict=_verdict(sample, outcome))


def _verdict(sample: ReviewedSample, outcome: Outcome) -> str:
    """An answer that is partly right counts as wrong. A caption or a free answer is neither."""
    if sample.rejected is not None:
        return "right" if sample.badness < 0 else "wrong"
    if name := next((name for name in _PERFECT if name in outcome.scores), None):
        return "right" if math.isclose(outcome.scores[name], _PERFECT[name]) else "wrong"
    return ""


def _notes(entry: ReviewedEntry, generated: int) -> Iterator[str]:
    if generated < len(entry.samples):
        yield f"{entry.label}: the worst {generated:,} of {len(entry.samples):,} samples have a prediction and scores."
    if entry.skipped:
        first = entry.skipped[0]
        yield f"{entry.label}: {len(entry.skipped):,} bad samples are not ranked, such as {first.key}: {first.cause}"


def _in_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def caveats(entry: ReviewedEntry, task: object) -> Iterator[str]:
    """What the reader must know before trusting the ranking of a train entry's boxes."""
    boxes = [box for sample in entry.samples for box in sample.true_boxes if box.suspicion is not None]
    if boxes and isinstance(task, Reg | FewshotClassification):
        yield (
            f"{entry.label}: {entry.task} has the box in its question, so this ranking finds wrong names and misses "
            "most misplaced boxes. For those, train and review an entry whose task is detection or rec."
        )
    everywhere = Counter(box.category for box in boxes)
    at_the_top = Counter(box.category for box in sorted(boxes, key=lambda box: -(box.suspicion or 0.0))[:_TOP])
    crowding = [
        name
        for name, count in at_the_top.most_common()
        if count / _TOP >= _TIMES_ITS_SHARE * everywhere[name] / len(boxes)
    ]
    if (count := sum(at_the_top[name] for name in crowding)) > _TOP / 2:
        share = sum(everywhere[name] for name in crowding) / len(boxes)
        names = ", ".join(crowding[:5]) + (", …" if crowding[5:] else "")
        yield (
            f"{entry.label}: {count} of the {_TOP} most suspect boxes are of categories that have only {share:.0%} of "
            f"all boxes ({names}). The model may doubt them just because they are rare. To compare like with like, "
            "set Rank to single boxes on the page and choose a category."
        )
