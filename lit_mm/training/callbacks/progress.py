"""Show how a run is getting on: its progress bar, and how fast and how evenly across ranks the model is fed."""

import time
from typing import Any

import numpy as np
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar

from lit_mm.batches.batch import Batch
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.runtime import stalls
from lit_mm.runtime.ranks import from_each_rank, world_size


class PlainProgressBar(RichProgressBar):
    """Lightning's progress bar, with epochs counted from 1 and without the logger's version number."""

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {name: value for name, value in super().get_metrics(trainer, pl_module).items() if name != "v_num"}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self._correct(trainer, done=0)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._correct(trainer, done=batch_idx + 1)

    def _correct(self, trainer: Trainer, done: int) -> None:
        """Rewrite the bar's title and total, after `done` batches of the epoch.

        For a run whose length is given in steps, Lightning's title reads `Epoch 0/-2`, and its total is the steps that
        are left, which is too few after a resume or with accumulation.
        """
        if self.progress is None or self.train_progress_bar_id is None:
            return
        epochs, total = trainer.max_epochs or -1, None
        title = f"Epoch {trainer.current_epoch + 1}" + (f"/{epochs}" if epochs > 0 else "")
        if trainer.max_steps > 0 and done:
            per_step = trainer.accumulate_grad_batches
            last = done - done % per_step + (trainer.max_steps - trainer.global_step) * per_step
            total = min(max(last, done), trainer.num_training_batches)
        title = title.ljust(len(self.validation_description))
        self.progress.update(self.train_progress_bar_id, description=title, total=total)
        self.refresh()


class NameStalledRanks(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if world_size() > 1:
            stalls.watch(dist.group.WORLD)


def logging_interval(trainer: Any) -> int:
    return max(1, trainer.log_every_n_steps)


class Throughput(Callback):
    """Logs the speed every `log_every_n_steps`, over all ranks and since the last time. Validation is not counted."""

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
        now, parts = time.perf_counter(), (batch.chosen, batch.rejected) if isinstance(batch, PairBatch) else (batch,)
        sides = [side for side in parts if isinstance(side, Batch)]  # A detector's batch has no tokens.
        sizes = [
            sum(map(len, batch.keys)),
            sum(length for side in sides for row in side.lengths for length in row),
            sum(tiling.count for side in sides[:1] for tiling in side.tilings),
            sum(side.input_ids.numel() for side in sides),
        ]
        self._rows.append([*sizes, self._started - self._since, now - self._since])
        self._since = now
        if len(self._rows) < logging_interval(trainer) * trainer.accumulate_grad_batches:
            return
        # Each is (ranks, batches).
        samples, tokens, tiled, positions, waiting, seconds = np.array(from_each_rank(self._rows)).transpose(2, 0, 1)
        self._rows = []
        elapsed = seconds.sum(axis=1).max()
        values = {
            "speed/samples_per_s": samples.sum() / elapsed,
            "speed/data_wait_share": waiting.sum() / seconds.sum(),
        }
        if tokens.any():
            values["speed/tokens_per_s"] = tokens.sum() / elapsed
            values["speed/padding_share"] = 1 - tokens.sum() / positions.sum()
        for name, load in (("tokens", tokens), ("tiles", tiled)):
            if load.any():
                values[f"balance/heaviest_over_mean_{name}"] = load.max(axis=0).sum() / load.mean(axis=0).sum()
        for logger in trainer.loggers:
            logger.log_metrics({name: float(value) for name, value in values.items()}, trainer.global_step - 1)
