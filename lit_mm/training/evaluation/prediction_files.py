"""The files in a run's `predictions/`: a line of JSON for each sample."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lit_mm.errors import StorageError, warn
from lit_mm.results import Prediction
from lit_mm.runtime.cache import replacing, write_text
from lit_mm.training.evaluation.scoring import Outcome


def _path(run_folder: Path, stage: str, name: str) -> Path:
    """A val entry often has the name of a test entry."""
    return run_folder / "predictions" / ("val" if stage == "val" else "") / f"{name}.jsonl"


def write_predictions(run_folder: Path, stage: str, name: str, outcomes: Sequence[Outcome], step: int | None) -> None:
    of_weights = {} if step is None else {"step": step}
    lines = (json.dumps(_line(outcome) | of_weights, ensure_ascii=False) + "\n" for outcome in outcomes)
    # A file name that is not UTF-8 holds lone surrogates. Their escapes are JSON's own.
    write_text(_path(run_folder, stage, name), "".join(lines).encode("utf-8", "backslashreplace").decode())


def keep_as_best(run_folder: Path, names: Iterable[str]) -> None:
    """Copy the latest validation's files to where later ones leave them alone."""
    for name in names:
        latest = _path(run_folder, "val", name)
        with only_warning(), replacing(latest.parent.with_name("val_best") / latest.name) as draft:
            shutil.copyfile(latest, draft)


@contextmanager
def only_warning() -> Iterator[None]:
    """Predictions that cannot be written are no reason to end a training."""
    try:
        yield
    except StorageError as error:
        warn(f"{error} Training goes on without these predictions.")


def plain_number(value: float) -> float | None:
    """To six digits, which is what float32 holds. JSON has no NaN."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _line(outcome: Outcome) -> dict[str, object]:
    target, prediction = outcome.target, outcome.prediction
    if outcome.error is not None:
        return {"key": target.key, "prediction": None, "error": outcome.error}
    line: dict[str, object] = {
        "key": target.key,
        "image": target.image,
        "prompt": target.prompt,
        "prediction": prediction and prediction.text,
    }
    if prediction:
        line |= _places(prediction)
    if target.answers:
        line["answers"] = [answer.text for answer in target.answers]
    if target.rejected:
        line["rejected"] = target.rejected
    if outcome.tokens:
        line["loss"] = plain_number(outcome.loss / outcome.tokens)
    if outcome.scores:
        line["scores"] = {name: plain_number(value) for name, value in outcome.scores.items()}
    return line


def _places(prediction: Prediction) -> dict[str, object]:
    boxes: list[dict[str, object]] = [
        {"category": item.category, "box": _rounded(item.box), **({"quad": _rounded(item.quad)} if item.quad else {})}
        for item in prediction.objects
    ]
    for box, confidence in zip(boxes, prediction.confidences, strict=False):
        box["confidence"] = confidence
    places = {"boxes": boxes, "points": list(map(_rounded, prediction.points))}
    return {name: value for name, value in places.items() if value}


def _rounded(values: Sequence[float] | None) -> list[float]:
    return [round(value, 2) for value in values or ()]
