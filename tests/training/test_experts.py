"""A mixture of experts: its router's loss, and what 4 bits leave of it."""

import math
from contextlib import nullcontext

import pytest
import torch

from lit_mm.batches.batch import Collator
from lit_mm.batches.pairs.batch import PairBatch, RejectedBatch
from lit_mm.batches.probes import probe
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.fast_path import Compiler, FastPath
from lit_mm.models.generation import generated
from lit_mm.models.memory_estimate import MemoryEstimate, in_units
from lit_mm.models.options import ADAMW
from lit_mm.models.tuning import Tuning
from lit_mm.training.losses import sample_losses
from lit_mm.training.losses.dpo import dpo_losses, log_probs
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import built
from tests.families.zoo.qwen3 import MODELS


def rows_of(chat_format):
    return [[probe(chat_format, [size], 1)] for size in ((64, 64), (96, 160))]


def set_up(name="qwen3_vl_moe", **tuning):
    processor, config = MODELS[name]()
    config.text_config.update({"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts": 4})
    chat_format = ChatFormat(family_of(processor, config))
    batch = Collator.of(chat_format)(rows_of(chat_format))
    return Tuning(**tuning).apply(built(config), chat_format.family.weight_parts), chat_format.family, batch


def router_gradients(model, loss):
    loss.backward()
    found = torch.cat([weight.grad for name, weight in model.named_parameters() if name.endswith("mlp.gate.weight")])
    model.zero_grad()
    return found


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("qwen3_vl_moe", way) for way in ("plain", "chunked", "flat", "checkpointed")),
        pytest.param("qwen3_vl_moe", "compiled", marks=pytest.mark.slow),
        ("qwen3_5_moe", "plain"),
    ],
)
def test_training_has_the_loss_and_the_routers_gradient_of_transformers(name, way, monkeypatch):
    model, family, batch = set_up(name, gradient_checkpointing=way in ("checkpointed", "compiled"))
    theirs = model(**batch.model_inputs(), use_cache=False)
    assert theirs.aux_loss > 1
    expected = router_gradients(model, theirs.loss)
    if way == "chunked":
        monkeypatch.setattr(sample_losses, "CHUNK", model.lm_head.out_features)
    monkeypatch.setattr(Compiler, "backend", "eager")
    fast = FastPath(model, family, varlen=True, compiler=Compiler() if way == "compiled" else None)
    is_fast = way in ("flat", "compiled")
    with fast.forward_pass() if is_fast else nullcontext():
        losses, tokens = SampleLosses(model)(model, batch)
    torch.testing.assert_close(losses.sum() / tokens.sum(), theirs.loss)
    with fast.backward_pass() if is_fast else nullcontext():
        torch.testing.assert_close(router_gradients(model, losses.sum() / tokens.sum()), expected)


def test_dpo_adds_the_routers_loss_and_keeps_it_out_of_the_log_probabilities():
    model, family, batch = set_up()
    theirs = model(**batch.model_inputs(), use_cache=False)
    chat_format = ChatFormat(family)
    alike = Collator.of(chat_format).text_fields(rows_of(chat_format), (), packed=False, stand_in=None)
    policy = log_probs(model, family.weight_parts, PairBatch(RejectedBatch(chosen=batch, **alike)))
    torch.testing.assert_close(-policy.chosen.sum() / policy.chosen_tokens.sum(), theirs.loss - 0.5 * theirs.aux_loss)
    losses = dpo_losses(policy, torch.zeros(2, 2), beta=0.1, sft_weight=0).losses
    torch.testing.assert_close(losses.mean(), math.log(2) + 0.5 * theirs.aux_loss)


@torch.no_grad()
def test_evaluation_has_the_cross_entropy_alone_and_generates():
    model, _, batch = set_up()
    theirs = model.eval()(**batch.model_inputs())
    losses, tokens = SampleLosses(model)(model, batch)
    torch.testing.assert_close(losses.sum() / tokens.sum(), theirs.loss - 0.5 * theirs.aux_loss)
    ids = generated(model, **batch.generation_inputs(), max_new_tokens=3, eos_token_id=[0], pad_token_id=0)
    assert ids.shape[1] == max(row[0] for row in batch.prompt_len) + 3


@pytest.mark.slow
def test_the_memory_line_says_that_nf4_leaves_the_experts_in_16_bits():
    tuning = {"lora_rank": 2, "quantize": "nf4", "dtype": "bfloat16"}
    model, _, _ = set_up(**tuning)
    experts = 2 * sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    estimate = MemoryEstimate.of(model, Tuning(**tuning), ADAMW)
    assert f"(nf4 leaves the experts in 16 bits: {in_units(experts)})" in str(estimate)
    wide = MemoryEstimate.of(model, Tuning(**tuning | {"quantize": None}), ADAMW)
    assert "experts" not in str(wide)
    for block in model.get_decoder().layers:
        del block.mlp.experts
    assert estimate.weights - MemoryEstimate.of(model, Tuning(**tuning), ADAMW).weights == experts
