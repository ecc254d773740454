"""Packing is on only where it is proven."""

import warnings

import pytest
import torch
import transformers

from lit_mm import ModelSpec
from lit_mm.batches import isolation
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.models.recipes import Composed, processor_of
from tests.families.zoo.released import llava, text_config
from tests.support import captions, from_hub, module


def llava_with(language, **more):
    processor, config = llava()
    text = transformers.AutoConfig.for_model(language, **text_config(processor.tokenizer, **more))
    return {"processor": processor, "model_config": type(config)(**config.to_dict() | {"text_config": text})}


def warnings_of(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LitMMWarning)
        module(**options)
    return "\n".join(str(warning.message) for warning in caught if warning.category is LitMMWarning)


@pytest.fixture
def packed(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / "cache"))
    return {"train": {"a": captions(tmp_path, 4)}, "packing": True}


@pytest.mark.slow
def test_a_language_model_that_no_test_covers_is_checked_once_and_leaves_the_seed_alone(packed, monkeypatch):
    options, seed = llava_with("mistral"), torch.get_rng_state()
    assert "packed" not in warnings_of(**packed, **options)
    assert torch.equal(seed, torch.get_rng_state())
    checked = []
    monkeypatch.setattr(isolation, "_fault", lambda *arguments: checked.append(1) or "")
    module(**packed, **llava_with("mistral"))
    assert not checked
    module(**packed, **llava_with("mistral", sliding_window=5))
    monkeypatch.setattr(isolation, "version", lambda package: "99.0")
    module(**packed, **llava_with("mistral"))
    assert len(checked) == 2


def test_convolutions_that_reach_into_the_next_sample_are_refused_and_the_advice_works(packed):
    for _ in ("checked", "remembered"):
        with pytest.raises(ConfigError, match=r"changes a sample's output by .*group_by_length=true"):
            module(**packed, **llava_with("lfm2", layer_types=["conv", "full_attention"]))
    options = packed | {"packing": False, "group_by_length": True}
    data = module(**options, **llava_with("lfm2", layer_types=["conv", "full_attention"]))
    assert next(iter(data.train_dataloader())).keys


@pytest.mark.slow
def test_an_unknown_model_gets_a_warning_whose_advice_ends_it(packed):
    processor, config = llava()
    assert "Pass its config as `model_config`." in warnings_of(**packed, processor=processor)
    assert "packed" not in warnings_of(**packed, processor=processor, model_config=config)
    assert "packs=True" in warnings_of(**packed, processor=ModelSpec(template="chatml"))
    assert "packed" not in warnings_of(**packed, processor=ModelSpec(template="chatml", packs=True))
    assert "packed" not in warnings_of(**packed | {"packing": False}, processor=ModelSpec(template="chatml"))


@pytest.mark.slow
def test_a_config_of_which_no_copy_can_be_built_gets_a_warning(packed):
    said = warnings_of(**packed, processor=ModelSpec(template="chatml"), model_config=transformers.LlamaConfig())
    assert "nothing shows" in said and "--weights" in said


def test_recurrent_layers_are_refused_even_where_no_copy_can_be_built(packed):
    with pytest.raises(ConfigError, match="layers do not start afresh at each sample"):
        module(**packed, processor=ModelSpec(template="chatml"), model_config=transformers.Mamba2Config())


@pytest.mark.slow
def test_the_composed_preset_is_checked_and_packed_without_a_warning(packed):
    names = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
    for name in names:
        from_hub("AutoConfig", name)
    assert "packed" not in warnings_of(**packed, processor=processor_of(Composed(*names)))
