"""Calls that share one pass through the tower, against calls that each make their own."""

import pytest
import torch

from lit_mm.families.registry import family_of
from lit_mm.models.generation import generated
from lit_mm.models.towers import one_tower_pass
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import all_models, built
from tests.training.test_sample_losses import batch_for

MODELS = all_models()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_runs_its_tower_once_for_the_same_losses_gradients_and_answers(name):
    processor, config = MODELS[name]()
    model, batch, parts = built(config), batch_for(processor, config), family_of(processor, config).weight_parts
    weights, calls = list(model.parameters()), []
    for place, layer in model.named_modules():
        if parts.of(place) == "vision" and isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda *_: calls.append(1))

    def gradients(loss):
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, materialize_grads=True)])

    alone = SampleLosses(model)(model, batch)[0]
    calls_of_one_pass, asked = len(calls), {**batch.generation_inputs(), "max_new_tokens": 2}
    asked |= {"return_dict_in_generate": True, "output_logits": True}
    answer_alone = generated(model, **asked)
    del calls[calls_of_one_pass:]
    with one_tower_pass(model, parts):
        first, second = (SampleLosses(model)(model, batch)[0] for _ in range(2))
        answer = generated(model, **asked)
    assert torch.equal(torch.stack(answer.logits), torch.stack(answer_alone.logits))
    assert len(calls) == 2 * calls_of_one_pass > 0
    assert torch.equal(first, alone) and torch.equal(second, alone)
    expected = gradients(3 * alone.sum())
    assert (gradients(first.sum() + 2 * second.sum()) - expected).norm() < 1e-5 * expected.norm()
