"""Make the model's own randomness, such as dropout, a function of seed, step and rank, so that a resume is exact."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_mm.runtime.seeding import stable_hash


class SeededSteps(Callback):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        within = batch_idx % trainer.accumulate_grad_batches
        seed = stable_hash(self.seed, trainer.global_step, within, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type != "cpu":
            torch.get_device_module(pl_module.device).manual_seed(seed)
