"""The loss follows `batch.labels`, whenever and however they are edited."""

import pickle

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lit_mm.batches.batch import IGNORE
from lit_mm.models.recipes import Tiny
from lit_mm.training.losses.sample_losses import SampleLosses
from lit_mm.training.losses.token_weighting import TokenWeightedLoss
from tests.training.test_sample_losses import batch_for, plain_losses


def in_place(batch):
    batch.labels[:, 1:4] = batch.input_ids[:, 1:4]


def by_assignment(batch):
    batch.labels = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORE)


def through_numpy(batch):
    batch.labels.numpy()[:, 1:4] = batch.input_ids.numpy()[:, 1:4]


def masked(batch):
    batch.labels[0].fill_(IGNORE)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Tiny().build().eval()


@pytest.mark.parametrize("edit", [in_place, by_assignment, through_numpy, masked])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("then", [lambda b: b, lambda b: b.to("cpu"), lambda b: pickle.loads(pickle.dumps(b))])
def test_edited_labels_give_the_plain_losses(model, edit, mode, then):
    with mode():
        batch = batch_for("tiny")
        before = batch.loss_terms()
        edit(batch)
        losses, tokens = SampleLosses(model)(model, then(batch))
        torch.testing.assert_close(losses, plain_losses(model, batch))
    assert tokens.tolist() == (batch.labels[:, 1:] != IGNORE).sum(1).tolist() and tokens.sum() != before


@pytest.mark.parametrize("edit", [in_place, by_assignment, masked])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_device_is_read_only_after_an_edit_there(edit, mode):
    """Reading from the meta device fails."""
    with mode():
        batch = batch_for("tiny")
        edit(batch)
        moved = batch.to("meta").to("meta")
        moved.follow_labels()
        assert len(moved.prepared["loss_places"]) == batch.loss_terms()
        edit(moved)
        with pytest.raises(NotImplementedError, match="meta"):
            moved.follow_labels()


def test_tokens_are_weighed_by_the_labels_as_the_step_left_them():
    class Editing(LightningModule):
        """The mean loss of the first batch has the gradient 1, and that of the second 0."""

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                by_assignment(batch)
            counts.append(batch.loss_terms())
            return self.weight * (batch_idx == 0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    counts, module = [], Editing()
    quiet = {"accelerator": "cpu", "barebones": True}
    trainer = Trainer(max_steps=1, accumulate_grad_batches=2, callbacks=[TokenWeightedLoss()], **quiet)
    trainer.fit(module, iter([batch_for("tiny"), batch_for("tiny")]))
    assert counts[0] > counts[1] and -module.weight.item() == pytest.approx(counts[0] / sum(counts))
