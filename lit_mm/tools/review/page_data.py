"""The records of a review as the JSON that the page's scripts read. records.js names the same fields."""

import json
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TypeVar

from rapidfuzz.distance import Levenshtein

from lit_mm.batches.cards import Card
from lit_mm.samples import Polygon, corners
from lit_mm.tools.review.records import (
    Curve,
    ReviewedEntry,
    ReviewedSample,
    ScoredAnswer,
    ShownBox,
    Spike,
    worst_if_nan,
)
from lit_mm.tools.templates import encodable

Json = dict[str, object]
BoxRanks = dict[tuple[int, int], int]
"""From a sample's rank and a true box's place in it, to the box's rank by suspicion in its entry. All count from 0."""
_MOST_CHARACTERS = 20_000
_MOST_TOKENS = 5000
_MOST_SKIPPED = 200
_MOST_IMAGES = 8
_Image = TypeVar("_Image")


def as_json(value: object) -> str:
    """Has no `<`, so that no text can end the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return encodable(text).replace("<", "\\u003c")


def number(value: float | None, digits: int = 4) -> float | str | None:
    """NaN and the infinities, which JSON lacks, become the strings that JavaScript's `Number` reads."""
    if value is None:
        return None
    return float(f"{value:.{digits}g}") if math.isfinite(value) else json.dumps(float(value))


def a_few(images: Sequence[_Image]) -> Sequence[_Image]:
    """Of many images, such as a video's frames: evenly spaced ones, from the first to the last."""
    if len(images) <= _MOST_IMAGES:
        return images
    return [images[round(turn * (len(images) - 1) / (_MOST_IMAGES - 1))] for turn in range(_MOST_IMAGES)]


def _shortened(text: str) -> str:
    rest = len(text) - _MOST_CHARACTERS
    return f"{text[:_MOST_CHARACTERS]}… ({rest:,} more characters)" if rest > 0 else text


def _mean(values: Sequence[float | None]) -> float | str | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return number(fmean(finite)) if finite else None


def score_names(entry: ReviewedEntry) -> list[str]:
    return list(dict.fromkeys(name for sample in entry.samples for name in sample.scores))


def entry_data(entry: ReviewedEntry, box_ranks: BoxRanks) -> Json:
    return {
        "label": entry.label,
        "name": entry.name,
        "task": entry.task,
        "count": len(entry.samples),
        "rankedBy": entry.ranked_by,
        "meanLoss": _mean([sample.loss for sample in entry.samples]),
        "scores": [[name, number(value)] for name, value in entry.scores.items()],
        "canJudge": entry.can_judge,
        "keyPrefix": entry.key_prefix,
        "scoreNames": score_names(entry),
        "rankedBoxes": len(box_ranks),
        "setting": entry.exclude_setting,
        "skipped": [[item.key, item.cause[:500]] for item in entry.skipped[:_MOST_SKIPPED]],
        "skippedCount": len(entry.skipped),
    }


def sample_row(entry_number: int, sample: ReviewedSample, names: Sequence[str]) -> list[object]:
    """What ranking and filters need. It is a list, as the names of the fields would double its size."""
    scores = [number(sample.scores.get(name)) for name in names]
    numbers = [number(sample.badness), number(sample.loss), scores]
    return [entry_number, sample.key, *numbers, sample.categories, sample.group, len(sample.images), sample.verdict]


def ranked_boxes(entry: ReviewedEntry) -> BoxRanks:
    suspicions = {
        (rank, place): worst_if_nan(box.suspicion)
        for rank, sample in enumerate(entry.samples)
        for place, box in enumerate(sample.true_boxes)
        if box.suspicion is not None and entry.can_judge
    }
    return {box: rank for rank, box in enumerate(sorted(suspicions, key=lambda box: -suspicions[box]))}


def sample_details(entry: ReviewedEntry, rank: int, box_ranks: BoxRanks) -> Json:
    """Fields without a value are left out."""
    sample = entry.samples[rank]
    truths = [_shortened(truth) for truth in sample.truths]
    details: Json = {
        "prompt": _shortened(sample.prompt),
        "truths": truths,
        "rejected": None if sample.rejected is None else _shortened(sample.rejected),
        "trueBoxes": [_box(box, box_ranks.get((rank, place))) for place, box in enumerate(sample.true_boxes)],
        "answers": [_answer(answer, _MOST_TOKENS // len(sample.answers)) for answer in sample.answers],
        **_prediction(sample, truths if entry.compares_characters else []),
    }
    if earlier := sample.earlier:
        scores = {name: number(value) for name, value in {"loss": earlier.loss, **earlier.scores}.items()}
        details["earlier"] = {"scores": scores, **_prediction(earlier, truths if entry.compares_characters else [])}
    return {name: value for name, value in details.items() if value not in (None, [])}


def _prediction(sample: ReviewedSample, truths: Sequence[str]) -> Json:
    """With its difference from the nearest of the `truths`, if there are any."""
    text = None if sample.prediction is None else _shortened(sample.prediction)
    details: Json = {
        "prediction": text,
        "predictedBoxes": [_box(box, None) for box in sample.predicted_boxes],
        "points": [_coordinates(point) for point in sample.predicted_points],
    }
    if truths and text is not None:
        details["diff"] = list(character_diff(min(truths, key=lambda truth: Levenshtein.distance(truth, text)), text))
    return details


def character_diff(truth: str, prediction: str) -> Iterator[list[str]]:
    """The fewest edits: `[text]` where the two agree, and `[true text, predicted text]` where they do not."""
    for edit in Levenshtein.opcodes(truth, prediction):
        true, predicted = truth[edit.src_start : edit.src_end], prediction[edit.dest_start : edit.dest_end]
        yield [true] if edit.tag == "equal" else [true, predicted]


def _coordinates(shape: Polygon) -> list[float]:
    return [round(float(value), 1) if math.isfinite(value) else 0 for value in shape]


def _box(box: ShownBox, rank: int | None) -> Json:
    fields: Json = {
        "category": box.category,
        "outline": _coordinates(box.quad or corners(box.box)),
        "ignored": box.ignored or None,
        "confidence": number(box.confidence, 2),
        "suspicion": number(box.suspicion),
        "number": box.number,
        "rank": rank,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _answer(answer: ScoredAnswer, most_tokens: int) -> Json:
    shown = answer.tokens[:most_tokens]
    return {
        "prompt": _shortened(answer.prompt),
        "role": answer.role,
        "texts": [token.text for token in shown],
        "losses": [number(round(token.loss, 2)) for token in shown],
        "more": len(answer.tokens) - len(shown),
    }


def card_data(card: Card) -> Json:
    """All but its pictures."""
    figures = a_few(card.figures)
    return {
        "spans": [[_shortened(text), carries_loss] for text, carries_loss in card.spans],
        "shapes": [[[label, _coordinates(shape)] for label, shape in figure.shapes] for figure in figures],
    }


def step_row(step: Spike) -> list[object]:
    samples = [[sample.key, number(sample.loss, 3), sample.tokens] for sample in step.samples]
    return [step.step, number(step.loss), step.more, samples]


def curve_data(curve: Curve) -> Json:
    return {"name": curve.name, "steps": curve.steps, "values": list(map(number, curve.values))}
