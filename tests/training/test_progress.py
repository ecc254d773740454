import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lit_mm.training.callbacks.progress import PlainProgressBar


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_bar_ends_full_also_after_a_resume(accumulation, tmp_path):
    last = tmp_path / "last.ckpt"
    for steps, title in ((2, "Epoch 1"), (5, "Epoch 2")):  # Lightning counts an epoch that max_steps ended.
        bar = PlainProgressBar()
        trainer = Trainer(
            accelerator="cpu",
            max_steps=steps,
            accumulate_grad_batches=accumulation,
            callbacks=[bar],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        trainer.fit(Line(), DataLoader(range(20)), ckpt_path=last if last.exists() else None)
        trainer.save_checkpoint(last)
        (task,) = bar.progress.tasks
        assert task.completed == task.total == steps * accumulation
        assert task.description.strip() == title
