"""Find and read the predictions of two runs, and pair their lines."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_mm.errors import ConfigError, DataError
from lit_mm.results import Prediction, Target
from lit_mm.samples import Answer, ImageRef, Object


@dataclass(frozen=True, slots=True)
class Line:
    """One question in a file of predictions."""

    target: Target
    prediction: Prediction | None
    scores: Mapping[str, float]
    """Its own, with its loss."""
    scoring: Mapping[str, Mapping[str, Any]]
    """By score, how the line counts in the entry's: its `weight`, or the metric's options."""
    step: int | None = None

    @property
    def image(self) -> object:
        """Equal for the questions about one image, page or video."""
        first = self.target.images[0] if self.target.images else None
        return (first.path, first.span, first.page) if first else self.target.key.partition("#q")[0]


Pair = tuple[Line, Line]


def prediction_files(run: Path) -> dict[str, Path]:
    """By `STAGE.NAME`. A val entry's are those of the validation that chose best.ckpt, if one did."""
    if not run.is_dir():
        raise ConfigError(f"{run} is no folder. Give the folders of two runs, or two files from their predictions/.")
    folders = ("test", ""), ("val", "val"), ("val", "val_best")
    files = {
        f"{stage}.{file.stem}": file
        for stage, folder in folders
        for file in sorted((run / "predictions" / folder).glob("*.jsonl"))
    }
    if not files:
        raise ConfigError(f"{run} has no predictions/. Give the folder of a run that has validated or tested.")
    return files


def read_lines(path: Path) -> dict[str, Line]:
    """The lines that were scored, by their keys without the entry's name. Bad samples and predict entries have none."""
    lines: dict[str, Line] = {}
    try:
        with open(path, "rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    fields = json.loads(text)
                    key = fields["key"].partition("/")[2]
                    lines |= {key: _line(fields)} if "loss" in fields else {}
                except (ValueError, KeyError, TypeError, AttributeError):
                    raise DataError(
                        f"{path}, line {number}: it is damaged, or of an earlier release, which wrote too little for a "
                        "comparison. Score the run again: lit-mm train ckpt=CKPT mode=test run_dir=NEW"
                    ) from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    return lines


def _line(fields: Mapping[str, Any]) -> Line:
    true_boxes, boxes = fields.get("true_boxes", ()), fields.get("boxes", ())
    images = fields.get("images", [{"path": fields["image"]}] if fields["image"] else ())
    target = Target(
        fields["key"],
        fields["prompt"],
        tuple(map(Answer, fields.get("answers", ()))),
        objects=tuple(map(_object, true_boxes)),
        categories=(fields["category"],) if "category" in fields else (),
        oriented=any("quad" in box for box in true_boxes),
        groups=tuple(fields.get("groups", ())),
        rejected=fields.get("rejected"),
        images=tuple(ImageRef(**{name: _frozen(value) for name, value in image.items()}) for image in images),
    )
    prediction = None
    if fields["prediction"] is not None:
        confidences = tuple(box["confidence"] for box in boxes if "confidence" in box)
        points = _frozen(fields.get("points", []))
        prediction = Prediction(fields["prediction"], tuple(map(_object, boxes)), points, confidences=confidences)
    scores = {**fields.get("scores", {}), "loss": fields["loss"]}
    scores = {name: math.nan if value is None else float(value) for name, value in scores.items()}
    return Line(target, prediction, scores, fields["scoring"], fields.get("step"))


def _object(box: Mapping[str, Any]) -> Object:
    flags = {name: box.get(name, False) for name in ("crowd", "difficult")}
    return Object(box["category"], tuple(box["box"]), _frozen(box.get("quad")), **flags)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def paired(first: Mapping[str, Line], second: Mapping[str, Line]) -> tuple[list[Pair], Counter[str]]:
    """The samples that both have with the same image and truth, and the counts of the others by cause.

    They come in the order in which metrics take them, as that settles ties between boxes.
    """
    left_out = Counter({"only in A": len(first.keys() - second), "only in B": len(second.keys() - first)})
    pairs = []
    for key in sorted(first.keys() & second, key=lambda key: (len(key), key)):
        if _image_names(first[key]) != _image_names(second[key]):
            left_out["with another image"] += 1
        elif _truth(first[key]) != _truth(second[key]):
            left_out["with another truth"] += 1
        else:
            pairs.append((first[key], second[key]))
    return pairs, +left_out


def _image_names(line: Line) -> list[tuple[str, int | None]]:
    """A dataset may have moved between the runs."""
    return [((image.name or image.path).rpartition("/")[2], image.page) for image in line.target.images]


def _truth(line: Line) -> Sequence[object]:
    """Boxes, where the question is about some: each model writes them in its own way."""
    boxes = sorted((item.category, item.box) for item in line.target.objects if not item.ignored)
    return boxes if boxes or "map" in line.scoring else line.target.answers
