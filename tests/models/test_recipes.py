import logging

import pytest
import torch

from lit_mm.errors import ConfigError
from lit_mm.families.family import WeightParts
from lit_mm.families.spec import tiny_tokenizer
from lit_mm.models.recipes import Composed, Tiny, fit_vocabulary, recipe_of
from lit_mm.models.tuning import Tuning
from lit_mm.runtime.seeding import stable_hash
from lit_mm.training.module import VisionLanguageModule
from tests.support import batches, captions, from_hub, module


def test_the_tiny_vocabulary_never_changes():
    assert stable_hash(*sorted(tiny_tokenizer().get_vocab().items())) == 13070872903210225746


@pytest.mark.slow
def test_composed_keeps_both_pretrained_halves_and_trains_the_projector(tmp_path):
    language = from_hub("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    from_hub("AutoConfig", "facebook/dinov2-small")
    recipe = Composed("facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct")
    data = module(train={"a": {**captions(tmp_path, 1), "task": "pretrain"}}, processor=recipe.processor, batch_size=1)
    model = Tuning(freeze=["vision", "language"]).apply(recipe.build())
    ids = torch.tensor([data.tokenizer.encode("The capital of France is")])
    torch.testing.assert_close(model(input_ids=ids).logits[..., : language.config.vocab_size], language(ids).logits)
    (batch,) = batches(data, 1)
    model(**batch.model_inputs()).loss.backward()
    assert int((batch.image_pos_index >= 0).sum()) == 256
    assert {WeightParts().of(name) for name, weight in model.named_parameters() if weight.grad is not None} == {
        "projector"
    }


def test_each_part_gets_its_own_rate_and_norms_no_decay():
    model = Tiny().build()
    groups = Tuning(lr=1.0, vision_lr=2.0, projector_lr=3.0, weight_decay=0.1).optimizer(model).param_groups
    by_weight = {weight: (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    assert by_weight[model.lm_head.weight] == (1.0, 0.1)
    assert by_weight[model.model.multi_modal_projector.linear_1.bias] == (3.0, 0)
    assert {by_weight[w] for w in model.model.vision_tower.parameters() if w.requires_grad} == {(2.0, 0.1), (2.0, 0)}


def test_the_rate_warms_up_and_falls_as_a_cosine():
    factors = [Tuning(warmup=0.1, final_lr_ratio=0.2).schedule(100)(step) for step in (0, 9, 55, 100)]
    assert factors == pytest.approx([0.1, 1.0, 0.6, 0.2])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_our_loss_and_gradients_are_the_models_own(tmp_path, checkpointing):
    (batch,) = batches(module(train={"a": captions(tmp_path, 4)}), 1)
    model = Tiny().build()
    own = model(**batch.model_inputs()).loss
    weight = model.model.vision_tower.get_input_embeddings().weight
    losses, tokens = VisionLanguageModule(model, Tuning(gradient_checkpointing=checkpointing)).sample_losses(batch)
    assert tokens.tolist() == (batch.labels != -100).sum(dim=1).tolist()
    torch.testing.assert_close(
        torch.autograd.grad(losses.sum() / tokens.sum(), weight), torch.autograd.grad(own, weight)
    )


def test_room_for_new_tokens_is_made_without_transformers_notice(caplog, monkeypatch):
    logger = logging.getLogger("transformers.modeling_utils")
    monkeypatch.setattr(logger, "filters", [])
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    logger.warning_once.cache_clear()
    model = Tiny().build()
    model.config.name_or_path, size = "pretrained", model.get_input_embeddings().num_embeddings + 1
    assert fit_vocabulary(model, range(size)).get_input_embeddings().num_embeddings == size
    assert not caplog.records


@pytest.mark.parametrize(
    ("kind", "key", "fix"),
    [
        ("tiny", "name", "model=hf or model=detector"),
        ("pretrained", "vision", "model=composed"),
        ("composed", "width", "model=tiny"),
    ],
)
def test_an_option_of_another_kind_of_model_names_that_kind(kind, key, fix):
    with pytest.raises(ConfigError, match=f"no option '{key}'. Use {fix},"):
        recipe_of({"kind": kind, key: "X"})
