"""Show how a run is getting on: its progress bar, and how fast and how evenly across ranks the model is fed."""

import time
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar

from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.training.evaluation.scoring import gathered


class PlainProgressBar(RichProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {name: value for name, value in super().get_metrics(trainer, pl_module).items() if name != "v_num"}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Lightning's own total is the steps that are left, which is too few after a resume or with accumulation."""
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if trainer.max_steps > 0 and self.progress is not None and self.train_progress_bar_id is not None:
            done, per_step = batch_idx + 1, trainer.accumulate_grad_batches
            last = done - done % per_step + (trainer.max_steps - trainer.global_step) * per_step
            self.progress.update(self.train_progress_bar_id, total=min(max(last, done), trainer.num_training_batches))
            self.refresh()

    def _get_train_description(self, current_epoch: int) -> str:
        """Lightning's own reads `Epoch 0/-2` when the run's length is given in steps."""
        epochs = self.trainer.max_epochs or -1
        description = f"Epoch {current_epoch + 1}" + (f"/{epochs}" if epochs > 0 else "")
        return description.ljust(len(self.validation_description))


def logging_interval(trainer: Any) -> int:
    return max(1, trainer.log_every_n_steps)


class Throughput(Callback):
    """Every `log_every_n_steps`, over all ranks and since the last time. Validation is left out of the clock."""

    def __init__(self) -> None:
        self._rows: list[list[float]] = []
        self._since = self._started = 0.0

    def _restart_clock(self, *_: Any) -> None:
        self._since = time.perf_counter()

    on_train_start = on_train_epoch_start = on_validation_end = _restart_clock  # type: ignore[assignment]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        now, sides = time.perf_counter(), (batch.chosen, batch.rejected) if isinstance(batch, PairBatch) else (batch,)
        sizes = [
            sum(map(len, batch.keys)),
            sum(length for side in sides for row in side.lengths for length in row),
            sum(tiling.count for tiling in sides[0].tilings),
            sum(side.input_ids.numel() for side in sides),
        ]
        self._rows.append([*sizes, self._started - self._since, now - self._since])
        self._since = now
        if len(self._rows) < logging_interval(trainer) * trainer.accumulate_grad_batches:
            return
        # Each is (ranks, batches).
        samples, tokens, tiled, positions, waiting, seconds = np.array(gathered([self._rows])).transpose(2, 0, 1)
        self._rows = []
        elapsed = seconds.sum(axis=1).max()
        values = {
            "speed/samples_per_s": samples.sum() / elapsed,
            "speed/tokens_per_s": tokens.sum() / elapsed,
            "speed/padding_share": 1 - tokens.sum() / positions.sum(),
            "speed/data_wait_share": waiting.sum() / seconds.sum(),
        }
        for name, load in (("tokens", tokens), ("tiles", tiled)):
            if load.any():
                values[f"balance/heaviest_over_mean_{name}"] = load.max(axis=0).sum() / load.mean(axis=0).sum()
        for logger in trainer.loggers:
            logger.log_metrics({name: float(value) for name, value in values.items()}, trainer.global_step - 1)
