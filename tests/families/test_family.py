"""What differs between models is the family's to say, and the rest of the package asks it."""

from dataclasses import replace

import pytest
import transformers

from lit_mm import ModelSpec
from lit_mm.errors import ConfigError
from lit_mm.families import registry
from lit_mm.families.architecture import why_state_leaks
from lit_mm.families.family import WeightParts
from lit_mm.families.generic import Generic
from lit_mm.models.recipes import Tiny
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.pipeline import Process
from tests.families.test_generic import llava_next
from tests.support import answers, batches, captions, chat, coco, module, write_json


def spec_with(**attributes):
    return type("Mine", (ModelSpec,), attributes)(template="chatml", image_size=32, tokens_per_tile=2)


def test_a_registered_family_serves_its_processor(monkeypatch):
    mine = type("Mine", (Generic,), {"name": "mine", "processors": ("LlavaNextProcessor",)})
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    registry.register_family(mine)
    assert type(registry.family_of(llava_next())) is mine


def test_a_family_that_cannot_pack_is_refused_packing_with_its_reason(tmp_path):
    options = {"train": {"a": captions(tmp_path, 2)}, "processor": spec_with(cannot_pack="its layers keep a state.")}
    assert batches(module(**options), 1)
    with pytest.raises(ConfigError, match=r"cannot be packed: its layers keep a state\. Set packing=false"):
        module(**options, packing=True)


@pytest.mark.parametrize(("options", "start"), [({"codec": "plain"}, "cat [0.000,"), ({}, '[{"bbox_2d"')])
def test_the_familys_codec_is_the_default(tmp_path, options, start):
    entry = coco(tmp_path, {1: [("cat", [0, 0, 20, 20])]})
    data = module(test={"a": entry}, processor=spec_with(codec="pixels"), **options)
    ((_, _, answer),) = answers(data, data.test_dataloader()[0])
    assert answer.startswith(start)


def test_a_text_only_batch_on_several_ranks_gets_the_familys_stand_in(tmp_path):
    def stand_in(self):
        tiling, (tile,) = ModelSpec.stand_in(self)
        return replace(tiling, columns=2), [tile // 2] * 2

    data = module(
        train={"a": write_json(tmp_path / "c.json", [chat("Hi", "Hello")])}, processor=spec_with(stand_in=stand_in)
    )
    batch = next(iter(data.pipeline.train_loader(process=Process(0, 2))))
    assert batch.images.shape[0] == 2 and batch.images.unique().tolist() == [127]
    assert (batch.image_pos_index >= 0).sum() == 4 and (batch.labels[batch.image_pos_index >= 0] == -100).all()


def test_the_family_says_which_weights_are_frozen_as_vision():
    model = Tuning(freeze=["vision"]).apply(Tiny().build(), WeightParts(vision="lm_head"))
    assert not model.lm_head.weight.requires_grad
    assert model.model.vision_tower.get_input_embeddings().weight.requires_grad


@pytest.mark.parametrize("config", ["RwkvConfig", "xLSTMConfig", "MambaConfig", "RecurrentGemmaConfig"])
def test_a_recurrent_model_is_known_to_carry_state_between_samples(config):
    assert "do not start afresh" in why_state_leaks(getattr(transformers, config)())
