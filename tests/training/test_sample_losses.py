"""The loss in chunks, against cross-entropy of the logits that the model itself gives for all positions."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from lit_mm.batches.batch import IGNORE, Collator
from lit_mm.batches.probes import mixed_probes
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.recipes import Tiny
from lit_mm.training.losses import sample_losses
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import all_models, built

MODELS = all_models()
PER_CHUNK = 5


def batch_for(processor, config=None):
    chat_format = ChatFormat(family_of(processor, config), None, "plain")
    return Collator.of(chat_format, multiple=8)([[sample] for sample in mixed_probes(chat_format)])


def plain_losses(model, batch):
    inputs = batch.model_inputs(model.dtype)
    labels = inputs.pop("labels")[:, 1:]
    logits = model(**inputs, use_cache=False).logits[:, :-1].float()
    return cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(dim=1)


class Logits(TorchDispatchMode):
    """The most tokens whose logits, or their gradient, any operation gave at once."""

    def __init__(self, head):
        super().__init__()
        self.head, self.most = head, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if torch.is_tensor(result) and result.shape[-1:] == (self.head.out_features,) and not operation.is_view:
            self.most = max(self.most, result.numel() // self.head.out_features)
        return result


@pytest.fixture
def compare(monkeypatch):
    """Each sample's loss counts differently, and all are scaled as under fp16."""

    def check(model, batch, tolerance=1e-5, autocast=None, in_chunks=True):
        head = model.get_output_embeddings()
        if in_chunks:
            monkeypatch.setattr(sample_losses, "CHUNK", PER_CHUNK * head.out_features)
        weights = [weight for weight in model.parameters() if weight.requires_grad]

        def results(losses_of):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                losses = losses_of()
            total = (losses * torch.arange(1, len(losses) + 1)).sum() * 8
            return losses.detach(), torch.autograd.grad(total, weights, allow_unused=True, materialize_grads=True)

        with Logits(head) as seen:
            losses, gradients = results(lambda: SampleLosses(model)(model, batch)[0])
            with torch.no_grad(), torch.autocast("cpu", autocast, enabled=autocast is not None):
                evaluated, tokens = SampleLosses(model)(model, batch)
        expected, expected_gradients = results(lambda: plain_losses(model, batch))
        assert tokens.tolist() == (batch.labels != IGNORE).sum(dim=1).tolist() and tokens.sum() > 2 * PER_CHUNK
        assert seen.most == (PER_CHUNK if in_chunks else tokens.sum())
        torch.testing.assert_close((losses, evaluated), (expected, expected), rtol=tolerance, atol=0)
        largest = max(gradient.norm() for gradient in expected_gradients)
        for ours, theirs in zip(gradients, expected_gradients, strict=True):
            assert ours.dtype == theirs.dtype
            assert (ours - theirs).norm() <= 10 * tolerance * max(theirs.norm(), 1e-3 * largest)

    return check


@pytest.fixture(scope="module")
def batch():
    return batch_for("tiny")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Tiny().build()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_gets_the_plain_losses_and_gradients(compare, name):
    """Those that can cap or scale their logits are set to, so strongly that it shows."""
    processor, config = MODELS[name]()
    config.get_text_config().update({"final_logit_softcapping": 0.1, "logits_scaling": 0.2})
    compare(built(config), batch_for(processor, config))


def test_a_few_tokens_take_one_pass(compare, model, batch):
    compare(model, batch, in_chunks=False)


def test_a_head_that_is_tied_and_has_a_bias(compare, model, batch):
    model.lm_head.weight = model.get_input_embeddings().weight
    model.lm_head.bias = torch.nn.Parameter(torch.randn(model.lm_head.out_features))
    compare(model, batch)


def test_a_head_with_lora_inside_pefts_wrapper(compare, model, batch):
    compare(get_peft_model(model, LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)), batch)


def test_logits_that_the_model_changes_in_place(compare, model, batch):
    forward = model.forward

    def sharpened(**inputs):
        output = forward(**inputs)
        output.logits.mul_(3)[..., :2] = -1e4
        return output

    model.forward = sharpened
    compare(model, batch)
    assert model.forward is sharpened


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [False, True])
def test_under_autocast_with_a_head_that_trains_or_is_frozen_in_half_precision(compare, model, batch, dtype, frozen):
    if frozen:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().to(dtype), requires_grad=False)
    compare(model, batch, tolerance=torch.finfo(dtype).eps / 2, autocast=dtype)


def test_only_the_head_trains(compare, model, batch):
    model.requires_grad_(False).lm_head.requires_grad_(True)
    compare(model, batch)
