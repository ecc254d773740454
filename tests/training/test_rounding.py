"""What a run has learnt is kept where it can be, and a warning tells where 16 bits lose it."""

import re
import warnings

import pytest
import torch
from safetensors.torch import load_file

from lit_mm import ChatSession
from lit_mm.errors import LitMMWarning
from lit_mm.training.checkpoint.restoring import restore
from lit_mm.training.export.exporting import export
from tests.training.pretrained import LORA, WATCH, Watch, held, on, run, saved_base

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapted(base, tmp_path_factory):
    """A checkpoint whose adapters are about as small as bfloat16's steps, and its model as it trained."""
    options = *on(base), *LORA, "model.lr=1e-4", "model.dtype=bfloat16", WATCH
    return run(tmp_path_factory.mktemp("adapted") / "run", *options), Watch.model.eval()


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    return run(tmp_path_factory.mktemp("tuned") / "run", *on(base), "model.lr=1e-5")


def test_chat_has_the_layers_that_trained_and_a_merge_does_not(adapted):
    path, trained = adapted
    with warnings.catch_warnings():
        warnings.simplefilter("error", LitMMWarning)
        session = ChatSession(path, device="cpu")
    with pytest.warns(LitMMWarning):
        merged = restore(path, dtype=torch.bfloat16).model
    layers = {name: layer for name, layer in trained.named_modules() if hasattr(layer, "base_layer")}
    assert layers and session.ask("What?", max_new_tokens=1)
    for name, layer in layers.items():
        inputs = torch.randn(64, layer.in_features, generator=torch.Generator().manual_seed(0)).bfloat16()
        assert torch.equal(session._model.get_submodule(name)(inputs), layer(inputs))
        assert not torch.equal(merged.get_submodule(name)(inputs), layer(inputs))


@pytest.mark.parametrize("kind", ["adapters", "weights"])
def test_an_export_keeps_what_was_learnt_or_tells_the_share_that_the_type_asked_for_loses(
    base, adapted, tuned, tmp_path, kind
):
    path = adapted[0] if kind == "adapters" else tuned
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rounding")
        export(path, tmp_path / "exact")
    with pytest.warns(LitMMWarning, match=f"its {kind} have learnt to rounding.*--dtype float32") as told:
        export(path, tmp_path / "rounded", dtype="bfloat16")
    before, exact, rounded = (
        torch.cat([value.float().flatten() for _, value in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (base, tmp_path / "exact", tmp_path / "rounded")
    )
    assert {value.dtype for value in load_file(tmp_path / "exact/model.safetensors").values()} == {torch.float32}
    share = int(re.search(r"(\d+)%", " ".join(str(warning.message) for warning in told))[1]) / 100
    assert share == pytest.approx(((rounded - exact).norm() / (exact - before).norm()).item(), abs=0.1)


def test_init_from_warns_of_adapters_that_it_rounds(base, adapted, tmp_path):
    with pytest.warns(LitMMWarning, match="its adapters have learnt to rounding.*model.dtype=float32"):
        run(tmp_path / "run", *on(base), *LORA, f"init_from={adapted[0]}", steps=1)


def test_qlora_in_float32_stores_the_very_weights_that_init_from_brought(base, tuned, tmp_path):
    options = *on(base), *LORA, f"init_from={tuned}", "model.quantize=nf4", "model.dtype=float32"
    stored, before = held(run(tmp_path / "run", *options, steps=1)), held(tuned)
    quantized = {name.replace(".base_layer", ""): value for name, value in stored.items() if ".base_layer" in name}
    assert quantized
    torch.testing.assert_close(quantized, {name: before[name] for name in quantized}, atol=0, rtol=0)
