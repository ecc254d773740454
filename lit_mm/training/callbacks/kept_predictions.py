"""Write the predictions of each evaluation, and show the first of each validation to the loggers."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from lit_mm.pipeline.worker_batches import evaluation_batch
from lit_mm.results import Prediction
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.training.callbacks.logged_pictures import log_pictures
from lit_mm.training.evaluation.prediction_files import only_warning
from lit_mm.training.evaluation.scoring import Outcome

_ANSWERED = 8
"""Of a val entry whose task has no metric, so many samples get a prediction all the same."""
_ANSWER_TOKENS = 128
"""Those predictions end here unless the entry sets a limit, as every validation waits for them."""


class KeepPredictions(Callback):
    """For a `VisionLanguageModule`, which makes a new one for each call of its trainer."""

    def __init__(self) -> None:
        self._loaded_step: int | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # Lightning then takes the weights, and not their step.
            self._loaded_step = checkpoint.get("global_step")

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        outcomes = {name: _with_first_answers(trainer, pl_module, name) for name in pl_module.outcomes}
        with only_warning() if trainer.state.fn == "fit" else nullcontext():
            self._write("val", trainer, pl_module, outcomes)
        for name, found in outcomes.items() if trainer.is_global_zero else ():
            dataset = pl_module.data.pipeline.entry(name, "val").dataset
            log_pictures(trainer.loggers, dataset, found, self._step(trainer))

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write("test", trainer, pl_module, pl_module.outcomes)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write("predict", trainer, pl_module, pl_module.outcomes)

    def _write(self, stage: str, trainer: Trainer, pl_module: Any, outcomes: dict[str, list[Outcome]]) -> None:
        if trainer.is_global_zero:
            pl_module.evaluation(stage).write(Path(trainer.default_root_dir), outcomes, self._step(trainer))

    def _step(self, trainer: Trainer) -> int:
        return trainer.global_step if self._loaded_step is None else self._loaded_step


def _with_first_answers(trainer: Trainer, pl_module: Any, name: str) -> list[Outcome]:
    """A val entry's outcomes, with predictions that are made only to be looked at. All ranks must call it."""
    pipeline, model, outcomes = pl_module.data.pipeline, pl_module.model, pl_module.outcomes[name]
    evaluation, entry = pl_module.evaluation("val"), pipeline.entry(name, "val")
    if entry.dataset.config.metrics is not None or evaluation.generates(name):
        return outcomes
    batching = pl_module.eval_batching("val", name)
    rows = batching.rows if batching else pipeline.options.eval_rows
    most_tokens = None if entry.dataset.config.max_new_tokens else _ANSWER_TOKENS
    first = [item.order for item in outcomes[:_ANSWERED] if item.error is None]
    own: dict[int, Prediction] = {}
    # A rank without samples takes its turn with a filler, as those of a sharded model must generate together.
    for turn in range(0, len(first), rows * trainer.world_size):
        start = turn + rows * trainer.global_rank
        batch = evaluation_batch(entry, first[start : start + rows], trainer.world_size).to(pl_module.device)
        with trainer.precision_plugin.val_step_context(), pl_module.features.used_for(batch, training=False):
            predictions = evaluation.predictions(model, name, batch, most_tokens)
        own.update(zip(batch.numbers, predictions, strict=False))
    if isinstance(model, FSDPModule):
        model.reshard()
    answers = {number: said for part in from_each_rank(own) for number, said in part.items()}
    return [replace(item, prediction=answers.get(item.order)) for item in outcomes]
