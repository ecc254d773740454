"""Write the predictions of each evaluation, and show the first of each validation to the loggers."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from lit_mm.batches.batch import Batch
from lit_mm.results import Prediction
from lit_mm.training.agreement import from_each_rank
from lit_mm.training.evaluation import Evaluation
from lit_mm.training.logged_pictures import log_pictures
from lit_mm.training.prediction_files import only_warning
from lit_mm.training.scoring import Outcome

_ANSWERED = 8
"""Of a val entry whose task has no metric, so many samples get a prediction all the same."""
_ANSWER_TOKENS = 128
"""Those predictions end here unless the entry sets a limit, as every validation waits for them."""


class KeepPredictions(Callback):
    """For a `VisionLanguageModule`, which makes a new one for each call of its trainer."""

    def __init__(self) -> None:
        self._loaded_step: int | None = None
        self._unscored: dict[str, Prediction] = {}
        """By key: the predictions that are made only to be looked at."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # Lightning then takes the weights, and not their step.
            self._loaded_step = checkpoint.get("global_step")

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        pipeline = pl_module.data.pipeline
        evaluation, name = Evaluation(pipeline, "val"), pipeline.names("val")[dataloader_idx]
        dataset = pipeline.entry(name, "val").dataset
        says_its_metrics = dataset.config.metrics is not None
        size = pipeline.options.eval_batch_size or pipeline.options.batch_size
        # The same on all ranks, as those of a sharded model must generate together.
        if batch_idx * trainer.world_size * size >= _ANSWERED or says_its_metrics or trainer.sanity_checking:
            return
        if evaluation.generates(name):
            return
        asked = batch if isinstance(batch, Batch) else batch.chosen
        model, sharded = pl_module.model, isinstance(pl_module.model, FSDPModule)
        most_tokens = None if dataset.config.max_new_tokens else _ANSWER_TOKENS
        with trainer.precision_plugin.val_step_context(), pl_module.features.used_for(asked, training=False):
            predictions = evaluation.predictions(model, name, asked, sharded, most_tokens)
        first = {dataset.key(number) for number in range(min(_ANSWERED, len(dataset)))}
        answered = zip(asked.targets, predictions, strict=True)
        self._unscored |= {target.key: prediction for target, prediction in answered if target.key in first}

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        unscored = {key: said for own in from_each_rank(self._unscored) for key, said in own.items()}
        self._unscored = {}
        if not trainer.is_global_zero:
            return
        pipeline = pl_module.data.pipeline
        outcomes = {name: _answered(found, unscored) for name, found in pl_module.outcomes.items()}
        with only_warning() if trainer.state.fn == "fit" else nullcontext():
            Evaluation(pipeline, "val").write(Path(trainer.default_root_dir), outcomes, self._step(trainer))
        for name, found in outcomes.items():
            log_pictures(trainer.loggers, pipeline.entry(name, "val").dataset, found, self._step(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write("test", trainer, pl_module)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write("predict", trainer, pl_module)

    def _write(self, stage: str, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            evaluation = Evaluation(pl_module.data.pipeline, stage)
            evaluation.write(Path(trainer.default_root_dir), pl_module.outcomes, self._step(trainer))

    def _step(self, trainer: Trainer) -> int:
        return trainer.global_step if self._loaded_step is None else self._loaded_step


def _answered(outcomes: list[Outcome], unscored: dict[str, Prediction]) -> list[Outcome]:
    return [replace(item, prediction=unscored.get(item.target.key, item.prediction)) for item in outcomes]
