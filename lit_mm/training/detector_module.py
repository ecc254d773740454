"""The LightningModule for a detector. It differs from the language models' only in how a batch meets the model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_mm.batches.boxes import BoxBatch
from lit_mm.errors import ConfigError, warn
from lit_mm.models.detector import Detector, classes_of, numbers_in
from lit_mm.models.detector_pass import DetectorPass, detections
from lit_mm.models.fast_path import FastPath
from lit_mm.pipeline.worker_batches import Batching
from lit_mm.results import Prediction
from lit_mm.training.evaluation.evaluator import Evaluation, Scored
from lit_mm.training.module import VisionLanguageModule


@dataclass(frozen=True, kw_only=True)
class DetectorEvaluation(Evaluation):
    recipe: Detector

    def scored(self, model: Any, name: str, batch: Any, generate: bool) -> tuple[list[Scored], list[Prediction]]:
        found = detections(self.recipe, model, batch, with_loss=self.stage != "predict")
        return [(loss, int(self.stage != "predict"), {}) for _, loss in found], [said for said, _ in found]

    def predictions(self, model: Any, name: str, batch: Any, most_tokens: int | None = None) -> list[Prediction]:
        return [said for said, _ in detections(self.recipe, model, batch, with_loss=False)]


class DetectorModule(VisionLanguageModule):
    def __init__(self, recipe: Detector, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named)
        self.recipe = recipe

    def setup(self, stage: str) -> None:
        super().setup(stage)
        known, queries = classes_of(self.model), getattr(self.model.config, "num_queries", math.inf)
        for entry in (entry for named in self.data.pipeline.entries.values() for entry in named.values()):
            label, task = entry.dataset.label, entry.producer.setup.task
            lacking = [name for name in task.categories if numbers_in(known, [name]) == [-1]]
            if lacking and not self.recipe.reads_names:
                warn(f"{label}: the detector has no class for {', '.join(lacking)}, and will find none of them.")
            if self.recipe.reads_names and not task.classes and "LABEL_0" in known:
                raise ConfigError(f"{label}: say what to find, as in data.categories=[cat,dog].")
            if (most := max((len(visit.sample.objects) for visit in entry.dataset.probes()), default=0)) > queries:
                warn(f"{label}: an image has {most} objects, and the detector finds at most {queries}. Set `slices`.")

    def new_path(self, **options: Any) -> FastPath:
        return FastPath(self.model, None)

    def sample_losses(self, batch: BoxBatch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The model's loss is one for the whole batch, so each image is given that."""
        loss = DetectorPass(self.recipe, self.model, batch).outputs().loss
        if self.trainer.world_size > 1:  # DDP waits for every weight, and a batch without boxes leaves some idle.
            loss = loss + 0 * sum(weight.sum() for weight in self.parameters() if weight.requires_grad)
        return loss.expand(len(batch.keys)), torch.ones_like(batch.checked[:, 0], dtype=torch.int64)

    def _add_by_entry(self, batch: Any, *columns: Tensor) -> None:
        for (key,), values in zip(batch.keys, torch.stack(columns, dim=1).detach(), strict=True):
            self._running[self._names.index(key.partition("/")[0])].add_(values)

    def _freeze_idle_weights(self, device: torch.device) -> None:
        """`sample_losses` gives them a gradient."""

    def _batching(self, stage: str, name: str) -> Batching:
        """Images are scored one by one, so a larger batch gains nothing."""
        return Batching(self.data.options.eval_rows, may_sort=False)

    def evaluation(self, stage: str) -> Evaluation:
        return DetectorEvaluation(self.data.pipeline, stage, recipe=self.recipe)
