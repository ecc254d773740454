"""A review or a comparison as JSON, for programs."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict

from lit_mm.tools.review.records import Comparison, Review, ReviewedEntry, ReviewedSample, ShownBox, Spike

VERSION = 1
Json = dict[str, object]


def review_json(review: Review) -> str:
    """Several entries are in one order. They are all val or test entries then, whose badness is a loss."""
    samples = sorted(
        ((entry, sample) for entry in review.entries for sample in entry.samples), key=lambda pair: -pair[1].badness
    )
    content = {
        "version": VERSION,
        "run": review.run,
        "checkpoint": review.checkpoint,
        "step": review.step,
        "notes": review.notes,
        "entries": list(map(_entry, review.entries)),
        "samples": [_sample(entry, sample) for entry, sample in samples],
        "boxes": list(_suspect_boxes(review)),
        "spikes": list(map(_spike, review.spikes)),
    }
    return json.dumps(content, allow_nan=False) + "\n"


def comparison_json(comparison: Comparison) -> str:
    scores = [
        {
            "entry": one.entry,
            "score": one.score,
            "a": _number(one.first),
            "b": _number(one.second),
            "difference": _number(one.second - one.first),
            "interval": one.interval and list(map(_number, one.interval)),
            "verdict": one.verdict,
        }
        for one in comparison.differences
    ]
    samples = [
        {"key": sample.key, "entry": entry.label, "by": entry.ranked_by, "verdict": sample.verdict}
        for entry in comparison.entries
        for sample in entry.samples
    ]
    content = {"version": VERSION, "runs": comparison.runs, "notes": comparison.notes}
    return json.dumps(content | {"scores": scores, "samples": samples}, allow_nan=False) + "\n"


def _number(value: float | None) -> float | None:
    """JSON has no NaN."""
    return round(value, 5) if value is not None and math.isfinite(value) else None


def _entry(entry: ReviewedEntry) -> Json:
    return {
        "entry": entry.label,
        "task": entry.task,
        "ranked_by": entry.ranked_by,
        "scores": {name: _number(value) for name, value in entry.scores.items()},
        "can_judge": entry.can_judge,
        "excluded": entry.excluded,
        "skipped": list(map(asdict, entry.skipped)),
    }


def _sample(entry: ReviewedEntry, sample: ReviewedSample) -> Json:
    return {
        "key": sample.key,
        "entry": entry.label,
        "badness": _number(sample.badness),
        "loss": _number(sample.loss),
        "scores": {name: _number(value) for name, value in sample.scores.items()},
        "prompt": sample.prompt,
        "truths": sample.truths,
        "rejected": sample.rejected,
        "prediction": sample.prediction,
        "verdict": sample.verdict,
        "categories": sample.categories,
        "group": sample.group,
        "images": list(map(str, sample.images)),
        "true_boxes": list(map(_box, sample.true_boxes)),
        "predicted_boxes": list(map(_box, sample.predicted_boxes)),
        "predicted_points": sample.predicted_points,
        "answers": [
            {
                "prompt": answer.prompt,
                "role": answer.role,
                "tokens": [token.text for token in answer.tokens],
                "losses": [_number(token.loss) for token in answer.tokens],
            }
            for answer in sample.answers
        ],
    }


def _box(box: ShownBox) -> Json:
    numbers = {"confidence": box.confidence, "suspicion": box.suspicion}
    given = {"category": box.category, "box": box.box, "quad": box.quad, "number": box.number, "ignored": box.ignored}
    return {
        **{name: value for name, value in given.items() if value is not None},
        **{name: _number(value) for name, value in numbers.items() if value is not None},
    }


def _suspect_boxes(review: Review) -> Iterator[Json]:
    samples = (sample for entry in review.entries for sample in entry.samples)
    boxes = [(sample.key, box) for sample in samples for box in sample.true_boxes if box.suspicion is not None]
    for key, box in sorted(boxes, key=lambda pair: -(pair[1].suspicion or 0.0)):
        yield {"key": key, **_box(box)}


def _spike(spike: Spike) -> Json:
    samples = [{"key": item.key, "loss": _number(item.loss), "tokens": item.tokens} for item in spike.samples]
    return {"step": spike.step, "loss": _number(spike.loss), "usual": _number(spike.usual), "samples": samples}
