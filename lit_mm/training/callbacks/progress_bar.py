"""Lightning's progress bar, with epochs counted from 1 and without the logger's version number."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar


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
