"""Runs with frozen weights in 16 or 4 bits, and the estimate of their memory."""

import json
from dataclasses import astuple

import pytest
import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor

from lit_mm.errors import LitMMWarning
from lit_mm.models.recipes import Tiny
from lit_mm.training.speed import placement
from tests.support import captions, refusal, train

pytestmark = pytest.mark.slow

MEASURED = "+callbacks.sizes._target_=tests.training.test_placement.Sizes"
LORA = "model.lora_rank=2", "model.freeze=[vision]", "model.dtype=bfloat16"


class Sizes(Callback):
    """Writes the estimate, and the bytes of the first rank's real tensors in the last step."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        weights = list(module.parameters())
        states = [weight.quant_state for weight in weights if hasattr(weight, "quant_state")]
        scales = [scale for state in states for scale in (state.absmax, state.state2.absmax)]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        moments = [value for state in optimizer.state.values() for value in state.values()]
        real = [
            sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes for tensor in tensors)
            for tensors in (weights + scales, gradients, moments)
        ]
        if trainer.is_global_zero:
            with open(f"{trainer.default_root_dir}/sizes.json", "w") as file:
                json.dump([astuple(module.memory)[:3], real], file)


def assert_estimate_is_right(folder):
    estimate, real = json.loads((folder / "sizes.json").read_text())
    assert estimate == pytest.approx(real, rel=1e-3) and real[0] > real[1] > 0


class Released(Tiny):
    def build(self):
        return super().build()


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    path = captions(tmp_path_factory.mktemp("data"), 8)["path"]
    return "data=custom", "data.batch_size=2", "model.final_lr_ratio=1", "model.warmup=0", f"+data.train.c.path={path}"


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("optimizer=adafactor", "model.freeze=[language]", "model.dtype=bfloat16"),
        ("optimizer=sgd", *LORA, "model.kind=tests.training.test_placement.Released"),
        (*LORA, "model.quantize=nf4"),
    ],
    ids=["float32", "adafactor", "sgd and a user's recipe", "4 bits"],
)
def test_the_estimate_is_the_size_of_the_real_tensors(entries, tmp_path, overrides):
    train(tmp_path, *entries, MEASURED, "trainer.max_steps=2", *overrides)
    assert_estimate_is_right(tmp_path)


class Types(Callback):
    """The types of the weights in the latest validation, adapters aside."""

    held = None

    def on_validation_start(self, trainer, module):
        Types.held = {weight.dtype for name, weight in module.named_parameters() if "lora_" not in name}


@pytest.mark.filterwarnings("ignore:.*They are kept")
def test_a_model_that_is_only_scored_is_held_in_the_runs_type(entries, tmp_path, capsys):
    validated = entries[-1].replace("train.c", "val.c"), "+data.val.c.limit=2", "+data.val.c.metrics=[]"
    options = *entries, *validated, "+data.val.c.overlap=keep", f"+callbacks.types._target_={__name__}.Types"
    sixteen, frozen = "model.dtype=bfloat16", "model.freeze=[vision,projector,language]"
    own = train(tmp_path / "16", *options, *LORA, "trainer.max_steps=1")
    train(tmp_path / "32", *options, "trainer.max_steps=1")
    in_16, in_32 = (f"{tmp_path}/{name}/checkpoints/last.ckpt" for name in ("16", "32"))
    cases = [(sixteen,), (f"ckpt={in_32}", sixteen), (f"ckpt={in_16}", frozen)]
    for number, case in enumerate(cases):
        train(tmp_path / str(number), *options, "mode=validate", *case)
        assert Types.held == {torch.bfloat16}, case
    assert train(tmp_path / "same", *options, "mode=validate", f"ckpt={in_16}")["val/loss"] == own["val/loss"]
    assert "nothing can train" in refusal(capsys, "train", *entries, frozen, f"run_dir={tmp_path / 'refused'}")


def test_a_run_that_cannot_fit_gets_a_warning(entries, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(placement, "capacity", lambda *_: 1_000_000)
    train(tmp_path / "lora", *entries, "trainer.max_steps=1", *LORA)
    assert not any("needs at least" in str(warning.message) for warning in recwarn)
    with pytest.warns(LitMMWarning, match=r"per device, and has 1\.0 MB\. Try model\.lora_rank"):
        train(tmp_path / "whole", *entries, "trainer.max_steps=1")


@pytest.mark.filterwarnings("ignore:test.c shares")
@pytest.mark.parametrize("quantize", ["null", "nf4"])
def test_a_run_in_few_bits_learns_generates_and_resumes_bit_for_bit(entries, tmp_path, quantize):
    options = *entries, *LORA, f"model.quantize={quantize}"
    tested = entries[-1].replace("train.c", "test.c"), "+data.test.c.max_new_tokens=2", "+data.test.c.overlap=keep"
    first = train(tmp_path / "first", *options, *tested, "trainer.max_steps=2")
    whole = train(tmp_path / "whole", *options, *tested, "trainer.max_steps=6")
    train(tmp_path / "resumed", *options, "trainer.max_steps=6", f"ckpt={tmp_path}/first/checkpoints/last.ckpt")
    assert whole["test/c/loss"] < first["test/c/loss"] and "test/c/rouge_l" in whole
    stored = (torch.load(tmp_path / name / "checkpoints/last.ckpt")["state_dict"] for name in ("resumed", "whole"))
    torch.testing.assert_close(*stored, atol=0, rtol=0)
