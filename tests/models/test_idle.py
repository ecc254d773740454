import torch

from lit_mm.batches.batch import Collator
from lit_mm.batches.probes import probe
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.tuning import Tuning, freeze_idle_weights
from tests.families.zoo import built
from tests.families.zoo.released import llava


def test_just_the_weights_that_get_no_gradient_are_frozen_and_the_optimizer_keeps_its_groups():
    processor, config = llava()
    chat_format, tuning = ChatFormat(family_of(processor, config)), Tuning(gradient_checkpointing=True)
    inputs = Collator.of(chat_format)([[probe(chat_format, [(64, 48)], 1)]]).model_inputs()
    model = tuning.apply(built(config))
    model(**inputs).loss.backward()
    without = [name for name, weight in model.named_parameters() if weight.grad is None]
    groups = tuning.optimizer(model).state_dict()["param_groups"]

    assert freeze_idle_weights(model, inputs) == without != []
    assert [name for name, weight in model.named_parameters() if not weight.requires_grad] == without
    assert model.training and tuning.optimizer(model).state_dict()["param_groups"] == groups
    assert torch.isfinite(model(**inputs).loss)
