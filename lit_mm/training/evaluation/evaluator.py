"""Evaluate a transformers model on a pipeline's batches, under Lightning or transformers' Trainer."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch.distributed.fsdp import FSDPModule
from torchmetrics import MetricCollection

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.metrics import scores_of_each, scoring_of
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.models.towers import one_tower_pass
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.results import Prediction, Target
from lit_mm.runtime.console import working
from lit_mm.runtime.ranks import from_each_rank, own_rank
from lit_mm.text.loops import EndLoops
from lit_mm.text.schemas import HeldToSchema
from lit_mm.training.evaluation.confidences import Guard, confidences, extracted, generated_with_log_probs
from lit_mm.training.evaluation.outcomes import Outcome, by_image
from lit_mm.training.evaluation.prediction_files import write_coco_results, write_predictions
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
        guards = self._guards(name, options["eos_token_id"] or [])
        ids, log_probs = generated_with_log_probs(model, guards=guards, **inputs, **options, synced_gpus=sharded)
        predictions = self.pipeline.decode(batch, ids)
        if log_probs is None:
            return predictions
        rows = zip(predictions, ids.tolist(), log_probs.tolist(), batch.targets, strict=False)
        return [self._with_confidences(name, *row) for row in rows]

    def _guards(self, name: str, end_ids: list[int]) -> list[Guard]:
        setup = self.pipeline.entry(name, self.stage).producer.setup
        if grammar := self.pipeline.entry(name, self.stage).grammar:
            return [HeldToSchema(grammar, self.pipeline.tokenizer, tuple(end_ids))]
        return [EndLoops(end_ids[0])] if end_ids and setup.traits.answers_with_boxes else []

    def _with_confidences(
        self, name: str, said: Prediction, ids: list[int], log_probs: list[float], target: Target
    ) -> Prediction:
        chat_format = self.pipeline.chat_format
        if said.objects:
            said = replace(said, confidences=confidences(chat_format, ids, log_probs, target))
        if self.stage != "predict":
            return said
        stops = chat_format.stop_ids(target.template)
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        if "document" in self.pipeline.entry(name, self.stage).producer.setup.traits.needs:
            said = replace(said, extracted=tuple(extracted(chat_format.family.text_of, ids[:end], log_probs)))
        return replace(said, confidence=math.exp(min(log_probs[: end + 1])) if said.finished else 0.0)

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

    def write(self, run_folder: Path, outcomes: Mapping[str, Iterable[Outcome]], step: int | None = None) -> None:
        """Each entry's predictions, by the weights of `step`. Outside val, COCO's files for those that `map` scores."""
        for name, found in outcomes.items():
            with working(f"Writing the answers of {self.stage}.{name}"):
                scored = found if self.stage == "predict" else self.with_own_scores(name, list(found))
                write_predictions(run_folder, self.stage, name, scored, step)
                entry = self.pipeline.entry(name, self.stage)
                has_map = any(isinstance(metric, MeanAveragePrecision) for metric in entry.new_metrics().values())
                if has_map and self.stage != "val":
                    write_coco_results(run_folder / "predictions", entry.dataset, list(found))

    def scores(self, outcomes: Mapping[str, Iterable[Outcome]], prefix: str, separator: str) -> dict[str, float]:
        """Each entry's as `PREFIX/NAME/METRIC`, and the mean of their losses as `PREFIX/loss`.

        `outcomes` are those of all ranks. Every rank must call this, and gets what the first one computes.
        """
        scores: dict[str, float] = {}
        losses = []
        for name, found in outcomes.items() if own_rank() == 0 else ():
            fields = self.pipeline.entry(name, self.stage).dataset.config.reported_fields
            only_counts = self.stage == "predict" and not fields
            new_metrics = partial(self._metrics, name)
            with working(f"Scoring {self.stage}.{name}"):
                own = _counts(found) if only_counts else _entry_scores(list(found), new_metrics, fields)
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
        return list(by_image(self.pipeline.entry(name, self.stage).dataset, outcomes))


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
    return scores | _counts(outcomes)


def _counts(outcomes: Iterable[Outcome]) -> dict[str, float]:
    """The numbers of good and bad samples, and the shares of answers that had trouble. It keeps no outcome."""
    seen = Counter[str]()
    for outcome in outcomes:
        seen["samples" if outcome.error is None else "bad_samples"] += 1
        seen["objects"] += len(outcome.target.objects)
        if said := outcome.prediction:
            seen.update(
                answers=1, reached_max_new_tokens=not said.finished, unparsed=not said.parsed, looped=said.looped
            )
    troubles = ["reached_max_new_tokens", *(["unparsed", "looped"] if seen["objects"] else [])]
    shares = {name: seen[name] / seen["answers"] for name in troubles if seen["answers"]}
    # metrics.json never loses a key, though evaluation truncates nothing.
    return {"samples": seen["samples"], "bad_samples": seen["bad_samples"], "truncated": 0, **shares}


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
