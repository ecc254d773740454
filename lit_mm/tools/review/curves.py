"""A run's losses and scores by step, whatever logger it had."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lit_mm.tools.review.records import Curve
from lit_mm.training import step_log
from lit_mm.training.step_log import LoggedScores, LoggedStep

TRAIN_LOSS = "train/loss"
_MOST_POINTS = 2000
_COUNTS = ("samples", "bad_samples", "truncated")

Points = dict[int, tuple[float, float]]
"""By step: a value, and its weight in a mean over steps."""


def _step_losses(step: LoggedStep) -> dict[str, tuple[float, int]]:
    """The mean loss per term and the terms: of the whole step as `train/loss`, and of each of its entries."""
    sums: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, int] = defaultdict(int)
    for key, loss, terms in zip(step.keys, step.losses, step.terms, strict=True):
        entry = key.partition("/")[0]
        sums[entry] += loss * terms
        counts[entry] += terms
    of_entries = {f"train/{entry}/loss": (sums[entry] / count, count) for entry, count in counts.items() if count}
    total = sum(counts.values())
    return {TRAIN_LOSS: (sum(sums.values()) / total, total), **of_entries} if total else {}


def logged_points(run_folder: Path) -> defaultdict[str, Points]:
    """The losses and validation scores in the run's step log, by their names."""
    points: defaultdict[str, Points] = defaultdict(dict)
    for record in step_log.read(run_folder):
        if isinstance(record, LoggedStep):
            for name, point in _step_losses(record).items():
                points[name][record.step] = point
        elif isinstance(record, LoggedScores):
            for name, value in record.scores.items():
                points[name][record.step] = value, 1
    return points


def curves(run_folder: Path) -> tuple[Curve, ...]:
    """The curves to draw. Steps count from 1, and scores from before training are at 0.

    Values that are not finite are left out. A curve of very many steps has the means of equal stretches, each at the
    last step of its stretch.
    """
    points = logged_points(run_folder)
    if (first := min(points[TRAIN_LOSS], default=math.inf)) > 1:
        for step, name, value in _from_csv_logs(run_folder):
            if step < first:
                points[name].setdefault(step, (value, 1))
    of_entries = [name for name in points if name.startswith("train/") and name != TRAIN_LOSS]
    repeated = of_entries if len(of_entries) == 1 else []
    names = sorted(points, key=lambda name: (name.startswith("val/"), name.count("/"), name))
    found = (_curve(name, points[name]) for name in names if name not in repeated and not _is_a_count(name))
    return tuple(curve for curve in found if curve.steps)


def _is_a_count(name: str) -> bool:
    return name.count("/") > 1 and name.split("/")[2] in _COUNTS


def _curve(name: str, points: Points) -> Curve:
    steps = np.array(sorted(step for step, (value, _) in points.items() if math.isfinite(value)), int)
    if not len(steps):
        return Curve(name, (), ())
    values, weights = np.array([points[step] for step in steps.tolist()]).T
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_POINTS))
    means = np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
    return Curve(name, tuple(np.maximum.reduceat(steps, starts).tolist()), tuple(means.tolist()))


def _from_csv_logs(run_folder: Path) -> list[tuple[int, str, float]]:
    """For the steps that a release without a step log took. Each start of the run has a version of its own."""
    files = sorted(run_folder.glob("logs/version_*/metrics.csv"), key=lambda path: (len(str(path)), path))
    kept: list[tuple[int, str, float]] = []
    for path in files:
        found = list(_csv_values(path))
        if trained := [step for step, name, _ in found if name == TRAIN_LOSS]:
            kept = [point for point in kept if point[0] < min(trained)] + found
    return kept


def _csv_values(path: Path) -> Iterator[tuple[int, str, float]]:
    """Lightning counts steps from 0, and also gives that number to a validation before the first."""
    has_trained = False
    with open(path, newline="", encoding="utf-8", errors="replace") as file:
        for row in csv.DictReader(file):
            try:
                step = int(row["step"])
                values = {name: float(text) for name, text in row.items() if text and _is_drawn(name)}
            except (KeyError, TypeError, ValueError):  # The run was killed as it wrote this row.
                continue
            has_trained = has_trained or step > 0 or any(name.startswith("train/") for name in values)
            yield from ((step + has_trained, name, value) for name, value in values.items())


def _is_drawn(column: str | None) -> bool:
    return column is not None and column.startswith(("train/", "val/"))
