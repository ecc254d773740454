"""The configs are of full size, as their classes give them."""

import pytest
import torch
import transformers

from lit_mm.errors import ConfigError
from lit_mm.families.small_copy import random_model, shrunken

FULL_SIZE = {
    "gemma3": ({}, {"sliding_attention", "full_attention"}),
    "gemma4": (
        {"text_config": {"num_kv_shared_layers": 12}, "vision_config": {}},
        {"sliding_attention", "full_attention"},
    ),
    "qwen3_5_moe": ({}, {"linear_attention", "full_attention"}),
    "lfm2_vl": ({"text_config": {"model_type": "lfm2", "full_attn_idxs": [2, 5]}}, {"conv", "full_attention"}),
    "qwen2_5_vl": ({}, {"full_attention"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_copy_has_each_kind_of_layer_and_its_first_token_moves_the_last(name):
    options, kinds = FULL_SIZE[name]
    config = transformers.AutoConfig.for_model(name, **options)
    before, small = config.to_dict(), shrunken(config)
    assert config.to_dict() == before
    text = small.get_text_config()
    assert set(text.layer_types) == kinds and text.num_hidden_layers <= 5
    assert (text.vocab_size, small.image_token_id) == (config.get_text_config().vocab_size, config.image_token_id)
    assert small.vision_config.patch_size == config.vision_config.patch_size
    ids = torch.arange(100, 140).repeat(2, 1)
    ids[1, 0] = 99
    with torch.no_grad():
        first, second = random_model(small)(input_ids=ids, logits_to_keep=1).logits[:, 0]
    assert (first - second).norm() > 0.01 * first.norm()


def test_layers_that_are_named_by_number_keep_their_roles():
    assert shrunken(transformers.Qwen2_5_VLConfig()).vision_config.fullatt_block_indexes == [1, 2]
    assert shrunken(transformers.Qwen3VLConfig()).vision_config.deepstack_visual_indexes == [1]
    assert shrunken(transformers.LlavaConfig(vision_feature_layer=[-24, 5, -1])).vision_feature_layer == [-2, -2, -1]


def test_a_projector_that_starts_at_zero_is_drawn_and_the_callers_random_state_is_kept():
    config, state = shrunken(transformers.Gemma3Config(text_config={"vocab_size": 300})), torch.get_rng_state()
    first, second = (random_model(config).model.multi_modal_projector.mm_input_projection_weight for _ in range(2))
    assert first.std() > 0.1 and torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_that_stays_large_is_not_built():
    with pytest.raises(ConfigError, match=r"^no small copy of this llava model .*weights.*--weights\.$"):
        random_model(shrunken(transformers.LlavaConfig(text_config={"model_type": "llama", "vocab_size": 10**7})))
