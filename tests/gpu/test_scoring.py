"""Evaluation on the device itself: its batches fit, its answers keep their order, and nothing is fetched."""

import pytest
import torch
from lightning.pytorch import Callback

from lit_mm.errors import LitMMWarning
from lit_mm.models.recipes import Pretrained
from tests.families.zoo import saved
from tests.support import captions, jsonl, train

pytestmark = pytest.mark.slow


class Rows(Callback):
    """Notes the size of each batch. For more than `most` rows, the model asks for more memory than any GPU has."""

    seen = ()

    def __init__(self, most=1000):
        self.most, Rows.seen = most, []

    def on_test_start(self, trainer, pl_module):
        pl_module.model.get_input_embeddings().register_forward_pre_hook(self.allocate)

    def allocate(self, layer, inputs):
        if len(inputs[0]) > self.most:
            inputs[0].new_empty(2**40)

    def on_test_batch_start(self, trainer, pl_module, batch, *_):
        Rows.seen.append(len(batch.keys))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return saved("qwen3_vl", tmp_path_factory.mktemp("qwen"))


@pytest.mark.gpu
def test_a_gpu_scores_an_entry_in_large_batches_as_a_cpu_does_in_small_ones(qwen, tmp_path):
    common = captions(tmp_path, 40)["path"], "mode=test", "model=hf", f"model.name={qwen}", "data.max_new_tokens=6"

    def scored(name, *overrides, most=1000):
        rows = f"+callbacks.rows={{_target_:{__name__}.Rows,most:{most}}}"
        train(tmp_path / name, *common, rows, *overrides)
        lines = jsonl(tmp_path / name / "predictions/captions.jsonl")
        return [(line["key"], line["prediction"]) for line in lines], [line["loss"] for line in lines]

    answers, losses = scored("cpu")
    exact = "trainer.accelerator=gpu", "trainer.precision=32-true"
    assert scored("whole", *exact) == (answers, pytest.approx(losses, rel=1e-2)) and Rows.seen == [40]
    with pytest.warns(LitMMWarning, match="scored in halves"):
        assert scored("halves", *exact, most=12) == (answers, pytest.approx(losses, rel=1e-2))
    assert scored("default", "trainer.accelerator=gpu")[1] == pytest.approx(losses, rel=0.05)


def test_a_model_asks_for_the_hubs_kernels_only_if_the_user_does(qwen, device, monkeypatch):
    """transformers would fetch them as a model on a GPU changes its mode."""
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    model = Pretrained(str(qwen)).build(mapped=True).to(device).train().eval()
    assert not model.use_kernels and model.device.type == device
    if not torch.cuda.is_available():
        monkeypatch.setenv("USE_HUB_KERNELS", "1")
        assert Pretrained(str(qwen)).build().use_kernels
