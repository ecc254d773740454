"""Pretrained weights are opened in the types of their files, and held in `model.dtype` or in 4 bits."""

import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from lit_mm.batches.batch import Collator
from lit_mm.batches.probes import probe
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.adapters import FourBitLinear, adapted_weights, quantize
from lit_mm.models.recipes import Composed, Pretrained, Tiny, opened
from lit_mm.models.tuning import Tuning
from lit_mm.models.weight_types import hold_weights, release_pages
from lit_mm.tools.verify.verify import verify
from tests.families.zoo import all_models, built
from tests.families.zoo.released import llava

CPU = torch.device("cpu")


def saved_in(dtype, folder, make=llava):
    processor, config = make()
    processor.save_pretrained(folder)
    built(config).to(dtype).save_pretrained(folder)
    return Pretrained(str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_frozen_weights_take_the_type_and_those_that_train_keep_their_stored_values(tmp_path, stored):
    recipe, tuning = saved_in(stored, tmp_path), Tuning(lora_rank=2, freeze=["vision"])
    models = []
    for model in (recipe.build(), opened(recipe)):
        torch.manual_seed(0)
        models.append(tuning.apply(model))
    exact, held = models[0], hold_weights(models[1], torch.bfloat16)
    for name, weight in held.named_parameters():
        trains = "lora_" in name or "projector" in name
        expected = exact.get_parameter(name).to(torch.float32 if trains else torch.bfloat16)
        assert weight.requires_grad == trains and weight.dtype == expected.dtype and torch.equal(weight, expected), name
    assert held.get_decoder().rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "gemma4"])
def test_opening_rounds_no_buffer_and_no_weight_that_is_stored_more_exactly_than_the_rest(tmp_path, name):
    recipe, file = saved_in(torch.bfloat16, tmp_path, all_models()[name]), tmp_path / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    tensors |= {key: torch.rand(value.shape) for key, value in tensors.items() if "input_layernorm" in key}
    save_file(tensors, file, {"format": "pt"})
    exact, mapped = recipe.build(), opened(recipe)
    assert mapped.get_input_embeddings().weight.dtype == torch.bfloat16
    torch.testing.assert_close(hold_weights(mapped, torch.float32).state_dict(), exact.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(mapped.named_buffers()), dict(exact.named_buffers()), atol=0, rtol=0)
    assert [w.requires_grad for w in mapped.parameters()] == [w.requires_grad for w in exact.parameters()]


def test_weights_that_the_files_lack_are_named(tmp_path):
    recipe, file = saved_in(torch.float32, tmp_path), tmp_path / "model.safetensors"
    kept = {key: value.clone() for key, value in load_file(file).items() if "linear_1.bias" not in key}
    save_file(kept, file, {"format": "pt"})
    assert opened(recipe).new_weights == {"model.multi_modal_projector.linear_1.bias"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages a file holds")
def test_releasing_pages_frees_a_mapped_tensor_and_changes_no_value(tmp_path):
    def resident():
        return 1024 * int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    values = torch.arange(2.0**22)
    save_file({"read": values, "written": values.clone()}, tmp_path / "file")
    read, written = (load_file(tmp_path / "file")[name] for name in ("read", "written"))
    written[2**20] = -1
    own = read.clone()
    before = resident()
    for tensor in (read, written, own):
        release_pages(tensor)
    assert before - resident() > read.nbytes / 2
    assert torch.equal(read, values) and torch.equal(own, values) and written[2**20] == -1


def test_a_four_bit_layer_computes_with_the_rounded_weight_and_stores_the_original():
    from bitsandbytes.functional import dequantize_4bit

    torch.manual_seed(0)
    linear, other, inputs = torch.nn.Linear(128, 64), torch.nn.Linear(128, 64), torch.randn(3, 128, requires_grad=True)
    layer = FourBitLinear(linear, torch.float32, CPU)
    rounded = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert layer.weight.nbytes == 128 * 64 / 2 and 0 < (rounded - linear.weight).norm() / linear.weight.norm() < 0.1
    torch.testing.assert_close(layer(inputs), inputs @ rounded.T + linear.bias)
    torch.testing.assert_close(torch.autograd.grad(layer(inputs).sum(), inputs)[0], rounded.sum(0).expand(3, -1))
    torch.testing.assert_close(layer.state_dict(), linear.state_dict(), atol=0, rtol=0)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(inputs), FourBitLinear(other, torch.float32, CPU)(inputs))


def test_just_the_language_models_linear_layers_are_quantized():
    model = Tuning(lora_rank=2).apply(Tiny().build())
    quantize(model, torch.bfloat16, CPU)
    small = [name for name, weight in model.named_parameters() if weight.dtype == torch.uint8]
    assert small == list(adapted_weights(model)) and len(small) == 14 and all("language_model" in n for n in small)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llava", {"freeze": ["language", "projector"]}),
        ("llava", {"lora_rank": 2, "quantize": "nf4"}),
        ("smolvlm", {"freeze": ["vision"]}),
        ("smolvlm", {"freeze": ["language"]}),
    ],
)
def test_verify_runs_the_model_in_the_runs_types(name, options):
    report = verify(*all_models()[name](), tuning=Tuning(dtype="bfloat16", **options))
    moved = float(re.search(r"in bfloat16.* the loss moves by (.*)%", report.results["gradients"].detail)[1])
    assert not report.faults and moved < 5


def test_under_gradient_checkpointing_a_frozen_tower_runs_once_and_without_gradients():
    processor, config = llava()
    chat_format = ChatFormat(family_of(processor, config))
    model = Tuning(freeze=["vision"], lora_rank=2, gradient_checkpointing=True).apply(built(config))
    calls = []
    for name, module in model.named_modules():
        if name.endswith("layers.0.self_attn.q_proj"):
            module.register_forward_hook(lambda _, __, out, name=name: calls.append((name, out.requires_grad)))
    model(**Collator.of(chat_format)([[probe(chat_format, [(64, 48)], 1)]]).model_inputs()).loss.backward()
    assert [tracked for name, tracked in calls if "vision" in name] == [False]
    assert [tracked for name, tracked in calls if "language" in name] == [True, True]
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)


@pytest.mark.slow
def test_a_composed_model_opens_with_the_values_and_the_frozen_weights_that_it_is_built_with(tmp_path):
    processor, config = llava()
    processor.image_processor.save_pretrained(tmp_path / "vision")
    processor.tokenizer.save_pretrained(tmp_path / "language")
    AutoModel.from_config(config.vision_config).half().save_pretrained(tmp_path / "vision")
    AutoModelForCausalLM.from_config(config.text_config).bfloat16().save_pretrained(tmp_path / "language")
    recipe, models = Composed(str(tmp_path / "vision"), str(tmp_path / "language")), []
    assert recipe.processor.tokens_per_tile == 9
    for make in (Composed.build, opened):
        torch.manual_seed(0)
        models.append(make(recipe))
    exact, mapped = models
    assert {weight.dtype for weight in mapped.parameters()} == {torch.float16, torch.bfloat16, torch.float32}
    torch.testing.assert_close(hold_weights(mapped, torch.float32).state_dict(), exact.state_dict(), atol=0, rtol=0)
    assert [w.requires_grad for w in mapped.parameters()] == [w.requires_grad for w in exact.parameters()]
