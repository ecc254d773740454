"""Evaluate a transformers model on a pipeline's batches, under Lightning or transformers' Trainer."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from torch.distributed.fsdp import FSDPModule
from torchmetrics import MetricCollection

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.metrics import scores_of_each, scoring_of
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.metrics.slices import merged, whole_target
from lit_mm.models.towers import one_tower_pass
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.results import Prediction, Target
from lit_mm.runtime.ranks import from_each_rank, own_rank
from lit_mm.training.evaluation.confidences import confidences, generated_with_log_probs
from lit_mm.training.evaluation.prediction_files import Outcome, write_coco_results, write_predictions
from lit_mm.training.losses.dpo import PairLosses, pair_entries
from lit_mm.training.losses.sample_losses import SampleLosses

Scored = tuple[float, int, dict[str, float]]
"""A sample's summed loss, its number of terms and its own scores. A pair is one term."""


@dataclass(frozen=True)
class Evaluation:
    """Turns a stage's batches into outcomes, and the outcomes into scores and files."""

    pipeline: Pipeline
    stage: str
    pair_losses: Callable[[PairBatch], PairLosses] | None = None
    """Needed for entries of preference pairs, whose loss depends on a reference."""

    def generates(self, name: str) -> bool:
        """Whether all of its samples need a prediction. Without metrics, a val entry or one of pairs needs none."""
        has_pairs = name in pair_entries(self.pipeline, self.stage)
        return (self.stage != "val" and not has_pairs) or len(self.pipeline.metrics(name, self.stage)) > 0

    def outcomes(self, model: Any, name: str, batch: Batch | PairBatch, *, generate: bool) -> Iterator[Outcome]:
        """Of the batch's samples, bad ones too."""
        losses, predictions = self.scored(model, name, batch, generate)
        for at, target in enumerate(batch.targets):
            loss, terms, scores = losses[at] if losses else (0.0, 0, {})
            said = predictions[at] if predictions else None
            yield Outcome(batch.numbers[at], target, loss, terms, said, scores=scores)
        for at, bad in enumerate(batch.skipped, len(batch.targets)):
            yield Outcome(batch.numbers[at], Target(bad.key), error=bad.cause)

    def scored(self, model: Any, name: str, batch: Any, generate: bool) -> tuple[list[Scored], list[Prediction]]:
        """The losses and the answers, which share one pass through the tower."""
        has_loss, parts = self.stage != "predict", self.pipeline.chat_format.family.weight_parts
        with one_tower_pass(model, parts) if has_loss and generate else nullcontext():
            losses = self._losses(model, batch) if has_loss else []
            return losses, self.predictions(model, name, batch) if generate else []

    def _losses(self, model: Any, batch: Batch | PairBatch) -> list[Scored]:
        if not isinstance(batch, PairBatch):
            losses, tokens = SampleLosses(model)(model, batch)
            return [(loss, count, {}) for loss, count in zip(losses.tolist(), tokens.tolist(), strict=True)]
        assert self.pair_losses is not None
        found = self.pair_losses(batch)
        scores = {name: values.tolist() for name, values in found.scores.items()}
        return [(loss, 1, {name: scores[name][at] for name in scores}) for at, loss in enumerate(found.losses.tolist())]

    def predictions(self, model: Any, name: str, batch: Any, most_tokens: int | None = None) -> list[Prediction]:
        """Generate an answer to each prompt. The ranks of a sharded model must call this together."""
        batch = batch.chosen if isinstance(batch, PairBatch) else batch
        if sharded := isinstance(model, FSDPModule):
            model.unshard()  # `generate` is not the forward pass that FSDP gathers the root's weights for.
        inputs, options = batch.generation_inputs(model.dtype), self.pipeline.generation_options(name, self.stage)
        if most_tokens:
            options["max_new_tokens"] = min(options["max_new_tokens"], most_tokens)
        end_loops = self.pipeline.entry(name, self.stage).producer.setup.traits.answers_with_boxes
        ids, log_probs = generated_with_log_probs(model, end_loops=end_loops, **inputs, **options, synced_gpus=sharded)
        predictions = self.pipeline.decode(batch, ids)
        if log_probs is None:
            return predictions
        rows = zip(predictions, ids.tolist(), log_probs.tolist(), batch.targets, strict=False)
        chat_format = self.pipeline.chat_format
        return [
            replace(said, confidences=confidences(chat_format, tokens, own, target)) if said.objects else said
            for said, tokens, own, target in rows
        ]

    def with_own_scores(self, name: str, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Those with a prediction gain their own values of the entry's metrics. CIDEr weighs words over them all."""
        targets = [outcome.target for outcome in outcomes if outcome.prediction]
        predictions = [outcome.prediction for outcome in outcomes if outcome.prediction]
        metrics = self._metrics(name)
        found = iter(scores_of_each(metrics, predictions, targets))
        return [
            replace(item, scores={**item.scores, **next(found)}, scoring=scoring_of(metrics, item.target))
            if item.prediction
            else item
            for item in outcomes
        ]

    def write(self, run_folder: Path, outcomes: Mapping[str, Sequence[Outcome]], step: int | None = None) -> None:
        """Each entry's predictions, by the weights of `step`. Outside val, COCO's files for those that `map` scores."""
        for name, found in outcomes.items():
            write_predictions(run_folder, self.stage, name, self.with_own_scores(name, found), step)
            entry = self.pipeline.entry(name, self.stage)
            has_map = any(isinstance(metric, MeanAveragePrecision) for metric in entry.new_metrics().values())
            if has_map and self.stage != "val":
                write_coco_results(run_folder / "predictions", entry.dataset, found)

    def scores(self, outcomes: Mapping[str, Sequence[Outcome]], prefix: str, separator: str) -> dict[str, float]:
        """Each entry's as `PREFIX/NAME/METRIC`, and the mean of their losses as `PREFIX/loss`.

        `outcomes` are those of all ranks. Every rank must call this, and gets what the first one computes.
        """
        scores: dict[str, float] = {}
        losses = []
        for name, found in outcomes.items() if own_rank() == 0 else ():
            fields = self.pipeline.entry(name, self.stage).dataset.config.reported_fields
            own = _entry_scores(found, partial(self._metrics, name), fields)
            scores |= {separator.join((prefix, name, metric)): value for metric, value in own.items()}
            losses += [own["loss"]] if "loss" in own else []
        if losses:
            scores[f"{prefix}{separator}loss"] = sum(losses) / len(losses)
        return from_each_rank(scores, by_host=False)[0]

    def _metrics(self, name: str) -> MetricCollection:
        entry = self.pipeline.entry(name, self.stage)
        return MetricCollection({}) if self.stage == "predict" else entry.new_metrics()

    def gathered(self, name: str, own: list[Outcome]) -> list[Outcome]:
        """The outcomes of all ranks in the order of their entry, with one for all the windows of an image."""
        outcomes = sorted(chain(*from_each_rank(own, by_host=False)), key=lambda outcome: outcome.order)
        if not (dataset := self.pipeline.entry(name, self.stage).dataset).config.slices:
            return outcomes
        images = groupby(outcomes, lambda outcome: int(dataset.rows[outcome.order]))
        return [_of_image(f"{name}/{dataset.index.key(row)}", list(windows)) for row, windows in images]


def _of_image(key: str, windows: Sequence[Outcome]) -> Outcome:
    if errors := [item.error for item in windows if item.error is not None]:
        return Outcome(windows[0].order, Target(key), error=errors[0])
    answered = [(item.prediction, item.target) for item in windows if item.prediction]
    loss, tokens = math.fsum(item.loss for item in windows), sum(item.tokens for item in windows)
    said = merged(answered) if answered else None
    return Outcome(windows[0].order, whole_target(windows[0].target), loss, tokens, said)


def _entry_scores(
    outcomes: Sequence[Outcome], new_metrics: Callable[[], MetricCollection], report_by: Sequence[str]
) -> dict[str, float]:
    """The entry's scores, and again for each `report_by` group as `METRIC/GROUP`.

    Where a group has the name of a category or field that a metric scores apart, all are named `FIELD=VALUE`.
    """
    good = [outcome for outcome in outcomes if outcome.error is None]
    scores = _scores(good, new_metrics())
    groups = sorted({group for outcome in good for group in outcome.target.groups})
    clashes = report_by and any(name.partition("/")[2] in groups for name in scores if "/" in name)
    for group in groups:
        own = _scores([outcome for outcome in good if group in outcome.target.groups], new_metrics())
        label = f"{report_by[0]}={group}" if clashes else group
        scores |= {f"{name}/{label}": value for name, value in own.items() if "/" not in name}
    scores |= {"bad_samples": len(outcomes) - len(good), "truncated": 0}  # metrics.json never loses a key.
    if predictions := [outcome.prediction for outcome in good if outcome.prediction]:
        scores["reached_max_new_tokens"] = sum(not item.finished for item in predictions) / len(predictions)
        if any(outcome.target.objects for outcome in good):
            scores["unparsed"] = sum(not item.parsed for item in predictions) / len(predictions)
            scores["looped"] = sum(item.looped for item in predictions) / len(predictions)
    return scores


def _scores(outcomes: Sequence[Outcome], metrics: MetricCollection) -> dict[str, float]:
    scores: dict[str, float] = {}
    if tokens := sum(outcome.tokens for outcome in outcomes):
        scores["loss"] = math.fsum(outcome.loss for outcome in outcomes) / tokens
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome.scores):
        scores[name] = statistics.fmean(outcome.scores[name] for outcome in outcomes if name in outcome.scores)
    if len(metrics) and (generated := [outcome for outcome in outcomes if outcome.prediction]):
        for metric in metrics.values():
            metric.distributed_available_fn = lambda: False  # The outcomes are those of all ranks already.
        metrics.update([outcome.prediction for outcome in generated], [outcome.target for outcome in generated])
        scores |= {name: float(value) for name, value in metrics.compute().items()}
    return {**scores, "samples": len(outcomes)}
