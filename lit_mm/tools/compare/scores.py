"""An entry's scores on each draw of its images, computed from its lines as the metrics compute them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lit_mm.metrics.boxes import Matches, MeanAveragePrecision
from lit_mm.metrics.captions import Bleu4, CiderD
from lit_mm.metrics.collected import Collected
from lit_mm.metrics.reading import FieldF1
from lit_mm.results import Prediction
from lit_mm.tools.compare.intervals import Drawn, Draws, Floats
from lit_mm.tools.compare.lines import Line

_RECALLS = np.linspace(0, 1, 101)
"""COCO's AP is the mean of the precisions at these."""
_NUMBERS_AT_ONCE = 2_000_000


def drawn_scores(
    lines: Sequence[Line], names: Collection[str], draws: Draws, map_options: Mapping[str, Any] | None
) -> dict[str, Drawn]:
    """The named scores, and those of their categories and fields."""
    special = {"bleu4": _bleu4, "cider": _cider, "field_f1": _field_f1}
    scores: dict[str, Drawn] = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        for name in names:
            if name in special:
                scores |= special[name](lines, draws)
            elif name == "map" and map_options:
                scores |= _mean_average_precision(lines, draws, MeanAveragePrecision(**map_options))
            elif name not in scores:
                scores[name] = _mean(lines, name, draws)
    return scores


def _ratio(terms: Sequence[tuple[int, float, float]], draws: Draws) -> Drawn:
    """One sum over another. A term is a line's number, and what that adds to each sum."""
    numbers, totals, weights = (list(column) for column in zip(*terms, strict=True))
    is_share = set(weights) == {1} and min(totals) >= 0 and max(totals) <= 1
    is_pass_rate = is_share and 2 * (totals.count(0) + totals.count(1)) > len(totals)
    return Drawn(draws.sums(numbers, totals) / draws.sums(numbers, weights), draws.units_among(numbers), is_pass_rate)


def _mean(lines: Sequence[Line], name: str, draws: Draws) -> Drawn:
    """A line's own score is its total over its weight, or over 1 where that is less, as for an empty truth."""
    weights = (line.scoring.get(name, {}).get("weight", 1) for line in lines)
    weighted = ((at, line, weight) for at, (line, weight) in enumerate(zip(lines, weights, strict=True)))
    return _ratio(
        [(at, line.scores[name] * max(own, 1), own) for at, line, own in weighted if name in line.scores], draws
    )


def _records(metric: Collected, lines: Sequence[Line]) -> list[Any]:
    return [metric.record(line.prediction or Prediction(""), line.target) for line in lines]


def _cider(lines: Sequence[Line], draws: Draws) -> dict[str, Drawn]:
    """Its word weights are those of the compared samples, in every draw: an image drawn twice would distort them."""
    metric = CiderD()
    own = metric.of_each(_records(metric, lines))
    return {"cider": _ratio([(at, scores["cider"], 1) for at, scores in enumerate(own)], draws)}


def _bleu4(lines: Sequence[Line], draws: Draws) -> dict[str, Drawn]:
    metric, every = Bleu4(), list(range(len(lines)))
    counts = np.array(list(map(metric.counts, _records(metric, lines))))
    values = metric.of_counts(np.stack([draws.sums(every, column) for column in counts.T]))
    return {"bleu4": Drawn(values, draws.units_among(every))}


def _field_f1(lines: Sequence[Line], draws: Draws) -> dict[str, Drawn]:
    records = _records(FieldF1(), lines)
    true_fields = {field for _, _, truth, _ in records for field in truth}
    terms = defaultdict(list)
    for at, (right, said, truth, _) in enumerate(records):
        terms["field_f1"].append((at, 2 * len(right), len(said) + len(truth)))
        for field in true_fields.intersection([*said, *truth]):
            terms[f"field_f1/{field}"].append((at, 2 * right.count(field), said.count(field) + truth.count(field)))
    return {name: _ratio(terms[name], draws) for name in sorted(terms)}


def _mean_average_precision(lines: Sequence[Line], draws: Draws, metric: MeanAveragePrecision) -> dict[str, Drawn]:
    """Boxes are matched once. A draw only changes how often each image's boxes count."""
    matches = dict(metric.matches(_records(metric, lines)))
    precisions = {name: np.hstack(list(_average_precisions(own, draws))) for name, own in matches.items()}
    scores = {}
    for suffix, names in metric.parts(matches).items():
        chosen = np.array([precisions[name] for name in names])
        by_threshold = np.nansum(chosen, axis=0) / np.isfinite(chosen).sum(axis=0)
        units = draws.units_among([image for name in names for image in matches[name].true_images])
        scores[f"map{suffix}"] = Drawn(by_threshold.mean(axis=0), units)
        scores[f"map_50{suffix}"] = Drawn(by_threshold[0], units)
    return scores


def _average_precisions(matches: Matches, draws: Draws) -> Iterator[Floats]:
    """One category's, as (IoU thresholds, draws), for some draws at a time. NaN where a draw has no true box of it."""
    true = draws.sums(matches.true_images, [1] * len(matches.true_images))
    at_once = 1 + _NUMBERS_AT_ONCE // (1 + len(matches.images))
    for start in range(0, len(true), at_once):
        counts, own_true = (
            draws.counts[start : start + at_once, draws.units[matches.images]],
            true[start : start + at_once],
        )
        said, by_threshold = counts.cumsum(axis=1), []
        for is_hit, is_ignored in zip(matches.hits, matches.ignored, strict=True):
            hits = counts[:, is_hit].cumsum(axis=1)
            ignored = np.pad(counts[:, is_ignored].cumsum(axis=1), ((0, 0), (1, 0)))[:, is_ignored.cumsum()[is_hit]]
            precisions = hits / np.maximum(said[:, is_hit] - ignored, 1)
            best_from_here = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
            reached = np.diff(np.searchsorted(_RECALLS, hits / own_true[:, None], side="right"), prepend=0)
            by_threshold.append((best_from_here * reached).sum(axis=1) / len(_RECALLS))
        yield np.where(own_true > 0, by_threshold, np.nan)
