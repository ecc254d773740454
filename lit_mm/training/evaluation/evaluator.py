"""Evaluate a transformers model on a pipeline's batches, under Lightning or transformers' Trainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchmetrics import MetricCollection

from lit_mm.batches.batch import Batch
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.models.towers import one_tower_pass
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.results import Prediction, Target
from lit_mm.training.evaluation.confidences import confidences, generated_with_log_probs
from lit_mm.training.evaluation.prediction_files import write_coco_results, write_predictions
from lit_mm.training.evaluation.scoring import Outcome, once, score, with_own_scores
from lit_mm.training.losses.sample_losses import SampleLosses


@dataclass(frozen=True)
class Evaluation:
    pipeline: Pipeline
    stage: str

    def generates(self, name: str) -> bool:
        """Whether all of its samples need a prediction. Without metrics, a val entry or one of pairs needs none."""
        has_pairs = self.pipeline.entry(name, self.stage).producer.setup.traits.batch_kind == "preference"
        return (self.stage != "val" and not has_pairs) or len(self.pipeline.metrics(name, self.stage)) > 0

    def outcomes(
        self, model: Any, name: str, batch: Batch, *, generate: bool, sharded: bool = False
    ) -> Iterator[Outcome]:
        """Of the batch's samples, bad ones too. The loss and the answer share one pass through the tower."""
        losses, tokens, predictions = [], [], []
        has_loss, parts = self.stage != "predict", self.pipeline.chat_format.family.weight_parts
        with one_tower_pass(model, parts) if has_loss and generate else nullcontext():
            if has_loss:
                losses, tokens = (values.tolist() for values in SampleLosses(model)(model, batch))
            if generate:
                predictions = self.predictions(model, name, batch, sharded)
        for at, target in enumerate(batch.targets):
            loss, count = (losses[at], tokens[at]) if losses else (0.0, 0)
            prediction = predictions[at] if predictions else None
            yield Outcome(batch.numbers[at], target, loss, count, prediction, target.key in batch.truncated)
        for at, bad in enumerate(batch.skipped, len(batch.targets)):
            yield Outcome(batch.numbers[at], Target(bad.key), error=bad.cause)

    def predictions(
        self, model: Any, name: str, batch: Batch, sharded: bool = False, most_tokens: int | None = None
    ) -> list[Prediction]:
        if sharded:  # `generate` is not the forward pass that FSDP gathers the root's weights for.
            model.unshard()
        inputs, options = batch.generation_inputs(model.dtype), self.pipeline.generation_options(name, self.stage)
        if most_tokens:
            options["max_new_tokens"] = min(options["max_new_tokens"], most_tokens)
        ids, log_probs = generated_with_log_probs(model, **inputs, **options, synced_gpus=sharded)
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
        return with_own_scores(outcomes, self._metrics(name))

    def write(self, run_folder: Path, outcomes: Mapping[str, Sequence[Outcome]], step: int | None = None) -> None:
        """Each entry's predictions, by the weights of `step`. Outside val, COCO's files for those that `map` scores."""
        for name, found in outcomes.items():
            write_predictions(run_folder, self.stage, name, self.with_own_scores(name, found), step)
            entry = self.pipeline.entry(name, self.stage)
            has_map = any(isinstance(metric, MeanAveragePrecision) for metric in entry.new_metrics().values())
            if has_map and self.stage != "val":
                write_coco_results(run_folder / "predictions", entry.dataset, found)

    def scores(self, outcomes: Mapping[str, Sequence[Outcome]]) -> dict[str, dict[str, float]]:
        """By entry, then by metric, from the outcomes of all ranks. Every rank must call it."""
        return once(lambda: {name: score(found, partial(self._metrics, name)) for name, found in outcomes.items()})

    def _metrics(self, name: str) -> MetricCollection:
        return MetricCollection({}) if self.stage == "predict" else self.pipeline.metrics(name, self.stage)


def mean_loss(scores: Mapping[str, Mapping[str, float]]) -> float | None:
    """Over the entries that have one."""
    losses = [own["loss"] for own in scores.values() if "loss" in own]
    return sum(losses) / len(losses) if losses else None
