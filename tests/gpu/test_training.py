"""Whole runs of the tiny model in each precision and on several ranks, against one in float32 on one CPU."""

import json
from functools import cache

import pytest
import torch
from lightning.pytorch import Callback

from tests.support import captions, on_ranks, train

pytestmark = pytest.mark.slow

LORA = "model.lora_rank=8", "model.freeze=[vision]", "model.lr=1e-2", "trainer.max_steps=30"
SGD = "optimizer=sgd", "model.lr=0.1", "model.vision_lr=0.1", "trainer.max_steps=4", "trainer.precision=32-true"
"""Its steps follow the size of the gradient, which AdamW's would hide."""


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    path = captions(tmp_path_factory.mktemp("data"), 8)["path"]
    entries = [f"+data.{stage}.c.path={path}" for stage in ("train", "test")]
    return "data=custom", *entries, "+data.test.c.overlap=keep", "+data.test.c.max_new_tokens=4", "data.batch_size=4"


@pytest.fixture(scope="module")
def reference(common, tmp_path_factory):
    @cache
    def run(*overrides):
        folder = tmp_path_factory.mktemp("reference")
        return folder, train(folder, *common, *overrides)["test/c/loss"]

    return run


def on(device, folder):
    probe = f"+callbacks.probe={{_target_:tests.gpu.probing.Probe,path:'{folder}/facts.json'}}"
    return f"trainer.accelerator={device}", probe


def facts(folder):
    return json.loads((folder / "facts.json").read_text())


@pytest.mark.parametrize(
    ("device", "dtype", "quantize"),
    [
        ("cpu", "bfloat16", "null"),
        ("cpu", "bfloat16", "nf4"),
        *(
            pytest.param("cuda", dtype, quantize, marks=pytest.mark.gpu)
            for dtype in ("bfloat16", "float16")
            for quantize in ("null", "nf4")
        ),
    ],
)
def test_lora_on_16_and_4_bit_weights_learns_as_on_float32_ones(common, reference, tmp_path, device, dtype, quantize):
    if (device, dtype) == ("cuda", "bfloat16") and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    types = f"model.dtype={dtype}", f"model.quantize={quantize}"
    loss = train(tmp_path / "run", *common, *LORA, *types, *on(device, tmp_path))["test/c/loss"]
    untrained, trained = reference(*LORA, "trainer.max_steps=1", "model.lr=1e-9")[1], reference(*LORA)[1]
    assert abs(loss - trained) < 0.05 * (untrained - trained)
    seen = facts(tmp_path)
    assert (seen["device"], seen["computed"], seen["trained"]) == (device, [f"torch.{dtype}"], ["torch.float32"])
    assert f"torch.{dtype}" in seen["frozen"] and ("torch.uint8" in seen["frozen"]) == (quantize == "nf4")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_end_with_the_weights_of_one_process_and_the_first_scores(common, reference, tmp_path, device, strategy):
    """On two ranks, or on one where there is only one GPU."""
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    shared = f"trainer={strategy}", f"trainer.devices={ranks}", f"data.batch_size={4 // ranks}", "data.num_workers=0"
    metric = f"+data.test.c.metrics=[{{_target_:tests.gpu.probing.NotesItsRank,folder:'{tmp_path}'}}]"
    on_ranks(*common, *SGD, *shared, metric, *on(device, tmp_path), f"run_dir={tmp_path / 'run'}")
    folders = tmp_path / "run", reference(*SGD)[0]
    ours, expected = (torch.load(folder / "checkpoints/last.ckpt", "cpu")["state_dict"] for folder in folders)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5 if device == "cpu" else 5e-4)
    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    assert scores["test/c/loss"] == pytest.approx(reference(*SGD)[1], rel=1e-3)
    assert [path.name for path in tmp_path.glob("scored_by_*")] == ["scored_by_0"]
    seen = facts(tmp_path)
    assert (seen["device"], seen["sharded"]) == (device, strategy == "fsdp")
    assert seen["backend"] == {"cpu": "gloo", "cuda": "nccl"}[device]


@pytest.mark.gpu
def test_fsdp_in_bfloat16_trains_as_one_process_does_in_float32(common, reference, tmp_path):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    ranks, mixed = min(2, torch.cuda.device_count()), ("model.dtype=bfloat16", "trainer.precision=bf16-mixed")
    shared = "trainer=fsdp", f"trainer.devices={ranks}", f"data.batch_size={4 // ranks}", "data.num_workers=0"
    on_ranks(*common, *SGD, *mixed, *shared, *on("cuda", tmp_path), f"run_dir={tmp_path / 'run'}")
    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    assert scores["test/c/loss"] == pytest.approx(reference(*SGD)[1], rel=0.02)
    assert (facts(tmp_path)["computed"], facts(tmp_path)["trained"]) == (["torch.bfloat16"], ["torch.float32"])


class NotesTheStep(Callback):
    """The norm of each step's gradients as the optimizer took them, and as they were before."""

    def __init__(self):
        NotesTheStep.norms = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        gradients = [weight.grad.flatten() for weight in pl_module.parameters() if weight.grad is not None]
        NotesTheStep.norms.append((float(torch.cat(gradients).norm()), float(pl_module.gradient_norm)))
        NotesTheStep.fused = trainer.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("fused", ["null", "true"])
def test_adamw_is_fused_on_a_gpu_and_takes_clipped_gradients(common, tmp_path, device, fused):
    notes = f"trainer.accelerator={device}", f"+callbacks.n._target_={__name__}.NotesTheStep", "trainer.max_steps=1"
    own = *common, *notes, f"optimizer.fused={fused}", "trainer.precision=bf16-mixed"
    train(tmp_path / "free", *own, "trainer.gradient_clip_val=0")
    ((norm, measured),) = NotesTheStep.norms
    assert measured == pytest.approx(norm, rel=1e-4) and norm > 0.25
    train(tmp_path / "clipped", *own, "trainer.gradient_clip_val=0.25")
    assert NotesTheStep.norms == [pytest.approx((0.25, norm), rel=1e-2)]
    assert bool(NotesTheStep.fused) == (device == "cuda" or fused == "true")
