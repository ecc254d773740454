"""The LightningModule. It uses only what the DataModule offers to anyone."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.datamodule import MultimodalDataModule
from lit_mm.families.family import Family, WeightParts
from lit_mm.models.fast_path import FastPath
from lit_mm.models.memory_estimate import MemoryEstimate
from lit_mm.models.options import ADAMW, COSINE, Choice
from lit_mm.models.towers import one_tower_pass
from lit_mm.models.tuning import Tuning, freeze_idle_weights
from lit_mm.pipeline.worker_batches import Batching
from lit_mm.runtime.console import working
from lit_mm.training.callbacks.predictions import KeepPredictions
from lit_mm.training.callbacks.progress import logging_interval
from lit_mm.training.evaluation.batch_size import halving, sized_to_the_device
from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.training.evaluation.journal import Journal, name_for
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.losses.dpo import SCORES, PairLosses, dpo_losses, has_pairs, log_probs, pair_entries
from lit_mm.training.losses.dpo_reference import Reference
from lit_mm.training.losses.sample_losses import SampleLosses, trainable
from lit_mm.training.losses.token_weighting import WeightedAndClipped
from lit_mm.training.speed.cached_features import CachedFeatures
from lit_mm.training.speed.path_check import probe_batch
from lit_mm.training.speed.placement import Start, estimate_memory, place_weights, report_memory


class VisionLanguageModule(LightningModule):
    batch_kinds = ("conversation", "preference")
    """The kinds of batch that it can train on."""
    path: FastPath
    """How its batches go through the model. It is the plain path from the first set-up on, until one is chosen."""

    def __init__(
        self,
        model: Any,
        tuning: Tuning | None = None,
        parts: WeightParts = Family.weight_parts,
        optimizer: Choice = ADAMW,
        schedule: Choice = COSINE,
        start: Start | None = None,
    ) -> None:
        super().__init__()
        self.tuning, self.parts = tuning or Tuning(), parts
        self._optimizer_choice, self._schedule_choice = optimizer, schedule
        self.model = self.tuning.apply(model, parts)
        self.features = CachedFeatures(self.model, parts, self.tuning.feature_cache_gb)
        self.reference = Reference(self.model, parts, self.tuning, self.features)
        self._start = start
        self.memory: MemoryEstimate | None = None
        """Known from the first set-up on, which also places the weights."""
        self.results: dict[str, float] = {}
        """The latest scores, as `STAGE/NAME/METRIC`."""
        self.batch_losses: tuple[Tensor, Tensor] | None = None
        """Of the latest training batch, in the order of its keys: each sample's summed loss and its terms."""
        self.gradient_norm: Tensor | None = None
        """Of the latest optimizer step, before clipping."""
        self.outcomes: dict[str, Iterable[Outcome]] = {}
        """Of the latest evaluation, over all ranks, by entry."""
        self._outcomes: defaultdict[str, list[Outcome]] = defaultdict(list)
        self.scoring_settings: str | None = None
        """With these, a test or a prediction keeps a journal, and goes on from one of the same settings and weights."""
        self.journals: dict[tuple[str, str], Journal] = {}
        self._batchings: dict[tuple[str, str], Batching] = {}
        """By stage and entry, for one call of the trainer."""

    @property
    def data(self) -> MultimodalDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        trainer, placed = self.trainer, self.memory is not None
        self.features.start(stage, trainer)
        self.reference.forget_stages()
        self._batchings.clear()
        self.memory = self.memory or estimate_memory(self.model, self.tuning, self._optimizer_choice, trainer)
        if stage == "fit" or not placed:
            report_memory(self.memory, trainer, training=stage == "fit")
        if not placed:
            place_weights(self.model, self.tuning, trainer, self._start)
            self._start, self.path = None, self.new_path()
        if stage == "fit" and isinstance(trainer.strategy, DDPStrategy):
            self._freeze_idle_weights(trainer.strategy.root_device)

    def new_path(self, **options: Any) -> FastPath:
        """The feature cache has its own way through the tower."""
        return FastPath(
            self.model, self.data.pipeline.chat_format.family, in_tower=self.features.cache is None, **options
        )

    def teardown(self, stage: str) -> None:
        self.features.report(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if has_pairs(self.data.pipeline):
            self.reference.save(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning calls this before it loads the weights: the last moment at which they may be those of the start."""
        has_trainer = self.memory is not None  # `load_from_checkpoint` brings none, and sets nothing up.
        self.reference.load(checkpoint, self.trainer if has_trainer else None)
        if has_trainer:
            self._prepare_reference()

    def _prepare_reference(self) -> None:
        if has_pairs(self.data.pipeline):
            self.reference.prepare(self.trainer)

    on_fit_start = on_validation_start = on_test_start = _prepare_reference

    def _freeze_idle_weights(self, device: torch.device) -> None:
        """DDP would wait for the gradients of weights that never run. The search runs on the model's device."""
        batch = probe_batch(self.data.pipeline, [(320, 240)])
        sixteen_bits = None if self.tuning.frozen_type == torch.float32 else self.tuning.frozen_type
        with torch.autocast(device.type, sixteen_bits, enabled=device.type == "cuda" or sixteen_bits is not None):
            freeze_idle_weights(self.model.to(device), batch.to(device).model_inputs(self.model.dtype))

    def configure_model(self) -> None:
        """Lightning's sharded strategy insists on this hook. `setup` has sharded the model by now."""

    def configure_callbacks(self) -> list[Callback]:
        return [WeightedAndClipped(), KeepPredictions()]

    def configure_optimizers(self) -> Any:
        optimizer = self.tuning.optimizer(self.model, self.parts, self._optimizer_choice)
        steps = self.trainer.estimated_stepping_batches
        factor = self.tuning.schedule(steps if steps > 0 else torch.inf, self._schedule_choice)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """`WeightedAndClipped` has clipped the norm."""
        if gradient_clip_val and gradient_clip_algorithm == "value":
            self.trainer.precision_plugin.clip_grad_by_value(optimizer, gradient_clip_val)

    def sample_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss and the supervised tokens of each sample, in the order of the batch's keys."""
        with self.features.used_for(batch, self.training):
            return SampleLosses(self.model)(self.model, batch)

    def pair_losses(self, batch: PairBatch) -> PairLosses:
        """The DPO loss and the scores of each pair, in the order of the batch's keys."""
        with self.features.used_for(batch, self.training), one_tower_pass(self.model, self.parts):
            reference = self.reference.log_probs(batch)
            policy = log_probs(self.model, self.parts, batch)
        return dpo_losses(policy, reference, self.tuning.dpo_beta, self.tuning.dpo_sft_weight)

    def on_train_start(self) -> None:
        self._names = self.data.names("train")
        self._score_names = SCORES if pair_entries(self.data.pipeline, "train") else ()
        self._running = torch.zeros(len(self._names), 2 + len(self._score_names), device=self.device)
        """Of each entry, the sums of its loss, of the loss's terms and of each score."""
        # After a resume with a new max_steps, the stored rates belong to the old schedule.
        schedule: Any = self.lr_schedulers()
        for group, base, factor in zip(
            schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
        ):
            group["lr"] = base * factor(self.global_step)

    def on_train_batch_start(self, batch: Batch | PairBatch, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.trainer.optimizers[0].zero_grad()  # Lightning would hold the last step's through the forward pass.

    def training_step(self, batch: Batch | PairBatch, batch_idx: int) -> Tensor:
        if isinstance(batch, PairBatch):
            with self.path.forward_pass():
                found = self.pair_losses(batch)
            losses, terms = found.losses, torch.ones_like(found.losses, dtype=torch.int64)
            self._add_by_entry(batch.chosen, losses, terms, *found.scores.values())
        else:
            with self.path.forward_pass():
                losses, terms = self.sample_losses(batch)
            self._add_by_entry(batch, losses, terms)
        self.batch_losses = losses.detach(), terms
        trainer, step = self.trainer, self.global_step + 1
        due = step % logging_interval(trainer) == 0 or step in (1, trainer.max_steps)
        if due and (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self._log_training()
        return trainable(losses.sum() / terms.sum(), self)

    def _add_by_entry(self, batch: Batch, *columns: Tensor) -> None:
        """Add each sample's values to its entry's running sums, which stay on the device until they are logged."""
        of_samples = torch.stack([column.detach() for column in columns], dim=1).to(self._running.dtype)
        of_entries = self._running.new_zeros(len(batch.entries), len(columns))
        of_entries.index_add_(0, batch.prepared["sample_entries"], of_samples)
        for name, own in zip(batch.entries, of_entries, strict=True):
            self._running[self._names.index(name)].add_(own)

    def backward(self, loss: Tensor, *positional: Any, **named: Any) -> None:
        with self.path.backward_pass(accumulating=self.trainer.accumulate_grad_batches > 1):
            super().backward(loss, *positional, **named)

    def _log_training(self) -> None:
        """Means per token, or per pair, since the last time and over all ranks."""
        totals = self.trainer.strategy.reduce(self._running.clone(), reduce_op="sum")
        self._running.zero_()
        values = {
            f"train/{entry}/{name}": total / count
            for entry, (loss, count, *scores) in zip(self._names, totals.tolist(), strict=True)
            for name, total in zip(("loss", *self._score_names), (loss, *scores), strict=True)
            if count
        }
        values |= {f"lr/{group['part']}": group["lr"] for group in self.trainer.optimizers[0].param_groups}
        loss = float(totals[:, 0].sum() / totals[:, 1].sum())
        self.results["train/loss"] = loss
        # Lightning would put a number on the GPU, and wait to read it back after every later batch.
        self.log("train/loss", torch.tensor(loss), prog_bar=True)
        for logger in self.loggers:  # `self.log` would repeat an entry's old loss while it has no new one.
            logger.log_metrics(values, self.global_step)

    def eval_batching(self, stage: str, name: str) -> Batching | None:
        """The DataModule asks this, on all ranks together. None keeps an entry's batches plain and in order."""
        limit = getattr(self.trainer, f"limit_{stage}_batches")
        if not (isinstance(limit, float) and limit == 1):  # Other batches would score other samples.
            return None
        if (stage, name) not in self._batchings:
            self._batchings[stage, name] = self._batching(stage, name)
            if stage != "val" and self.scoring_settings:
                entry, folder = self.data.pipeline.entry(name, stage), Path(self.trainer.default_root_dir)
                settings = self.scoring_settings + (entry.grammar or "")  # A schema's file may have been edited.
                journal = Journal(folder, name_for(settings, entry.dataset, self.model), entry.dataset)
                self.journals[stage, name] = journal
                self._batchings[stage, name] = self._batchings[stage, name]._replace(done=journal.done)
        return self._batchings[stage, name]

    def _batching(self, stage: str, name: str) -> Batching:
        if self._has_stored_reference(stage, name):
            return Batching(self.data.options.eval_rows, may_sort=False)
        entry, generates = self.data.pipeline.entry(name, stage), self.evaluation(stage).generates(name)
        training_bytes = self.memory.total if self.memory else 0
        return sized_to_the_device(self.model, entry, generates, self.data.options, self.trainer, training_bytes)

    def _has_stored_reference(self, stage: str, name: str) -> bool:
        """Such pairs get the batches and the plain path that their reference had. Else rounding would decide ties."""
        return self.reference.kind == "stored" and name in pair_entries(self.data.pipeline, stage)

    def evaluation(self, stage: str) -> Evaluation:
        return Evaluation(self.data.pipeline, stage, self.pair_losses)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", dataloader_idx, batch)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", dataloader_idx, batch)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate("predict", dataloader_idx, batch)

    def _evaluate(self, stage: str, loader: int, batch: Batch | PairBatch) -> None:
        name, evaluation = self.data.names(stage)[loader], self.evaluation(stage)
        path = nullcontext if self._has_stored_reference(stage, name) else self.path.evaluating

        def outcomes_of(part: Batch | PairBatch) -> list[Outcome]:
            with self.features.used_for(part, training=False), path():
                return list(evaluation.outcomes(self.model, name, part, generate=evaluation.generates(name)))

        # FSDP's ranks must stay in step, so none of them can halve a batch or pass over a filler.
        is_sharded = isinstance(self.model, FSDPModule)
        if batch.numbers or is_sharded:
            entry, least_rows = self.data.pipeline.entry(name, stage), self.data.options.eval_rows
            found = halving(outcomes_of, batch, entry, math.inf if is_sharded else least_rows, self.device)
            self.journals.get((stage, name), self._outcomes[name]).extend(found)

    def on_validation_epoch_end(self) -> None:
        self._finish("val")

    def on_test_epoch_end(self) -> None:
        self._finish("test")

    def on_predict_epoch_end(self) -> None:
        self._finish("predict")

    def _finish(self, stage: str) -> None:
        if isinstance(self.model, FSDPModule):
            self.model.reshard()
        self.outcomes = {name: self._gathered(stage, name) for name in self.data.names(stage)}
        scores = self.evaluation(stage).scores(self.outcomes, stage, "/")
        scores.pop("test/loss", None)  # The mean over entries is only for choosing the best checkpoint.
        if not self.trainer.sanity_checking:
            self.results |= scores
        for key, value in scores.items() if stage != "predict" else ():
            self.log(key, float(value), prog_bar=key == "val/loss")

    def _gathered(self, stage: str, name: str) -> Iterable[Outcome]:
        """A prediction's stay on the disk. Only the first rank is sure to get those of a journal."""
        own = self._outcomes.pop(name, [])
        if (journal := self.journals.get((stage, name))) is None:
            return self.evaluation(stage).gathered(name, own)
        with working(f"Reading the answers of {stage}.{name}") if self.trainer.is_global_zero else nullcontext():
            journal.gather()
            return list(journal) if stage == "test" and self.trainer.is_global_zero else journal
