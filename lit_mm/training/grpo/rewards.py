"""An entry's metrics as reward functions in TRL's form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torchmetrics import Metric

from lit_mm.errors import ConfigError, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.metrics import score_alone
from lit_mm.metrics.boxes import BoxF1, MeanAveragePrecision
from lit_mm.metrics.captions import CiderD
from lit_mm.metrics.choices import chosen_letters
from lit_mm.metrics.collected import Collected
from lit_mm.metrics.mean import MeanScore
from lit_mm.metrics.reading import CharacterErrorRate, whole_json
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.results import Prediction, Target


class Readable(MeanScore):
    """Whether the answer has the form of the true one: an option's letter, or JSON. `Reward` has tested the rest."""

    higher_is_better = True

    def score(self, prediction: Prediction, target: Target) -> float:
        if target.options:
            return float(bool(chosen_letters(prediction.text, target.options)))
        wants_json = not target.objects and any(whole_json(answer.text) for answer in target.answers)
        return float(not wants_json or whole_json(prediction.text) is not None)


class Reward:
    """One metric's score of each answer, or 1 less it where lower is better. None for an entry without the metric."""

    def __init__(self, name: str, metrics: Mapping[str, Metric], chat_format: ChatFormat) -> None:
        """`metrics` are by entry."""
        self.__name__, self._metrics, self._format = name, metrics, chat_format

    def __call__(
        self, completion_ids: Sequence[Sequence[int]], target: Sequence[Target], **_: Any
    ) -> list[float | None]:
        """It reads tokens, as TRL's texts lack the special ones, in which some models write boxes."""
        values = [self._value(list(ids), truth) for ids, truth in zip(completion_ids, target, strict=True)]
        lowest = min([0.0, *(value for value in values if value is not None and math.isfinite(value))])
        return [value if value is None or math.isfinite(value) else lowest for value in values]

    def _value(self, ids: list[int], target: Target) -> float | None:
        """NaN for an answer that cannot be read."""
        if (metric := self._metrics.get(target.key.partition("/")[0])) is None:
            return None
        try:
            said = self._format.read(ids, target)
            if not (said.text and said.finished and said.parsed) or said.looped:
                return math.nan
            score = score_alone(self.__name__, metric, said, target)
        except Exception as error:  # A user's metric may raise anything at what a model writes.
            warn(f"the reward {self.__name__} raises {type(error).__name__} at some answers. They get the lowest.")
            return math.nan
        if isinstance(metric, CharacterErrorRate):
            score = min(score, 1.0)  # Else a long wrong answer would be worse than an unreadable one.
        return score if metric.higher_is_better else 1 - score


def rewards_of(entries: Sequence[OpenEntry], chat_format: ChatFormat) -> list[Reward]:
    """One for each metric of these entries, and last `readable`."""
    by_name: dict[str, dict[str, Metric]] = {}
    for entry in entries:
        for name, metric in _metrics_of(entry).items():
            by_name.setdefault(name, {})[entry.dataset.name] = metric
    by_name["readable"] = {entry.dataset.name: Readable() for entry in entries}
    return [Reward(name, metrics, chat_format) for name, metrics in by_name.items()]


def _metrics_of(entry: OpenEntry) -> dict[str, Metric]:
    """Those that can score one answer. `box_f1` stands in for `map`, which no added guess can lower."""
    label, found = f"train.{entry.dataset.name}", dict[str, Metric]()
    for name, metric in entry.new_metrics().items():
        if isinstance(metric, MeanAveragePrecision):
            found.setdefault("box_f1", BoxF1())
        elif metric.higher_is_better is None:
            raise ConfigError(f"{label}: to be a reward, the metric {name} must set higher_is_better.")
        elif not _needs_all_samples(metric):
            found[name] = metric
    if not found:
        raise ConfigError(f"{label}: it has no metric that scores one answer. Set `metrics`, as in [exact_match].")
    return found


def _needs_all_samples(metric: Metric) -> bool:
    """CIDEr weighs a word by how rare it is among them."""
    return isinstance(metric, CiderD) or (isinstance(metric, Collected) and type(metric).of_each is Collected.of_each)
