import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError
from lit_mm.models.tuning import Tuning
from lit_mm.training.config.precision import precision_of, with_types


@pytest.fixture
def types_on(monkeypatch):
    """`model.dtype` and the precision, on a device that is only described."""

    def types(device, *overrides, stored=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: device != "cpu")
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: device == "new GPU")
        origin = stored and SimpleNamespace(model=stored)
        settings = with_types(replace(compose(["data=custom", *overrides]).settings, origin=origin))
        return settings.model["dtype"], precision_of(settings)

    return types


@pytest.mark.parametrize(
    ("device", "overrides", "expected"),
    [
        ("cpu", "", ("float32", "32-true")),
        ("cpu", "model.dtype=bfloat16", ("bfloat16", "bf16-mixed")),
        ("cpu", "trainer.precision=bf16-mixed", ("float32", "bf16-mixed")),
        ("new GPU", "", ("bfloat16", "bf16-mixed")),
        ("new GPU", "trainer.accelerator=cpu", ("float32", "32-true")),
        ("new GPU", "trainer.precision=32", ("float32", "32-true")),
        ("new GPU", "model.dtype=float32", ("float32", "bf16-mixed")),
        ("old GPU", "", ("float32", "16-mixed")),
        ("old GPU", "model.dtype=float16", ("float16", "16-mixed")),
        ("old GPU", "trainer=fsdp", ("float32", "32-true")),
    ],
)
def test_the_type_and_the_precision_follow_the_device_and_each_other(types_on, device, overrides, expected):
    assert types_on(device, *overrides.split()) == expected


def test_a_checkpoint_keeps_its_type_unless_one_is_given(types_on):
    assert types_on("new GPU", stored={"dtype": "float32"})[0] == "float32"
    assert types_on("cpu", stored={"dtype": "bfloat16"})[0] == "bfloat16"
    assert types_on("cpu", "model.dtype=float32", stored={"dtype": "bfloat16"})[0] == "float32"


@pytest.mark.parametrize(
    ("device", "overrides", "fix"),
    [
        ("cpu", "model.dtype=bf16", "bfloat16"),
        ("cpu", "model.dtype=float16", "Set model.dtype=bfloat16"),
        ("cpu", "model.dtype=bfloat16 trainer.precision=32-true", "Set trainer.precision=null"),
        ("old GPU", "model.dtype=bfloat16", "Set model.dtype=float16"),
        ("old GPU", "trainer=fsdp trainer.precision=16-mixed", "Set trainer.precision=null"),
        ("new GPU", "trainer=fsdp model.quantize=nf4 model.lora_rank=2", "Use trainer=ddp"),
    ],
)
def test_types_that_cannot_work_are_refused_with_the_fix(types_on, device, overrides, fix):
    with pytest.raises(ConfigError, match=fix):
        types_on(device, *overrides.split())


def test_four_bits_need_adapters_and_bitsandbytes(types_on, monkeypatch):
    with pytest.raises(ConfigError, match=r"Set model\.lora_rank"):
        Tuning(quantize="nf4")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ConfigError, match=r"\[qlora\]"):
        types_on("cpu", "model.quantize=nf4", "model.lora_rank=2")
