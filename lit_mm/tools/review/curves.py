"""A run's losses and scores by step, whatever logger it had."""

import math
from collections import defaultdict
from pathlib import Path

from lit_mm import migrations
from lit_mm.tools.review.records import Curve
from lit_mm.training import step_log
from lit_mm.training.step_log import LoggedScores, LoggedStep

TRAIN_LOSS = "train/loss"
_MOST_STRETCHES = 2000
_COUNTS = ("samples", "bad_samples", "truncated")

Points = dict[int, float]
"""By step."""


def step_losses(step: LoggedStep) -> dict[str, float]:
    """The mean loss per term: of the whole step as `train/loss`, and of each of its entries."""
    sums: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, int] = defaultdict(int)
    for key, loss, terms in zip(step.keys, step.losses, step.terms, strict=True):
        entry = key.partition("/")[0]
        sums[entry] += loss * terms
        counts[entry] += terms
    of_entries = {f"train/{entry}/loss": sums[entry] / count for entry, count in counts.items() if count}
    total = sum(counts.values())
    return {TRAIN_LOSS: sum(sums.values()) / total, **of_entries} if total else {}


def logged_points(run_folder: Path) -> defaultdict[str, Points]:
    """The losses and validation scores in the run's step log, by their names."""
    points: defaultdict[str, Points] = defaultdict(dict)
    for record in step_log.read(run_folder):
        if isinstance(record, LoggedStep):
            for name, point in step_losses(record).items():
                points[name][record.step] = point
        elif isinstance(record, LoggedScores):
            for name, value in record.scores.items():
                points[name][record.step] = value
    return points


def curves(run_folder: Path) -> tuple[Curve, ...]:
    """The curves to draw. Steps count from 1, and scores from before training are at 0.

    Values that are not finite are left out. A curve of very many steps keeps the lowest and the highest step of each
    stretch, so that every point is one step's own value.
    """
    points = logged_points(run_folder)
    for step, name, value in migrations.values_before_step_log(run_folder, min(points[TRAIN_LOSS], default=math.inf)):
        points[name].setdefault(step, value)
    of_entries = [name for name in points if name.startswith("train/") and name != TRAIN_LOSS]
    repeated = of_entries if len(of_entries) == 1 else []
    names = sorted(points, key=lambda name: (name.startswith("val/"), name.count("/"), name))
    found = (_curve(name, points[name]) for name in names if name not in repeated and not _is_a_count(name))
    return tuple(curve for curve in found if curve.steps)


def _is_a_count(name: str) -> bool:
    return name.count("/") > 1 and name.split("/")[2] in _COUNTS


def _curve(name: str, points: Points) -> Curve:
    steps = sorted(step for step, value in points.items() if math.isfinite(value))
    length = math.ceil(len(steps) / _MOST_STRETCHES) or 1
    stretches = (steps[start : start + length] for start in range(0, len(steps), length))
    extremes = {choose(stretch, key=points.__getitem__) for stretch in stretches for choose in (min, max)}
    kept = sorted(extremes.union(steps[:1], steps[-1:]))
    return Curve(name, tuple(kept), tuple(points[step] for step in kept))
