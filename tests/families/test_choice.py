"""Which family a model gets, and what is said when it gets another than its own."""

import pytest
import transformers

from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.families.family import WeightParts
from lit_mm.families.registry import family_of
from lit_mm.models.recipes import Pretrained
from lit_mm.tools.verify.verify import verify
from tests.families.zoo import all_models, built, saved
from tests.support import captions, chat, module, picture, refusal, train, write_json

MODELS = all_models()


def test_pixtral_has_llavas_config_and_trains_through_the_generic_family(tmp_path):
    processor, config = MODELS["mistral3"]()
    processor.spatial_merge_size = 1
    parts = {name: getattr(config, name) for name in ("text_config", "vision_config", "image_token_index")}
    config = transformers.LlavaConfig(**parts, vision_feature_layer=-1, vision_feature_select_strategy="full")
    assert family_of(processor, config).name == "generic"
    processor.save_pretrained(tmp_path / "m")
    built(config).save_pretrained(tmp_path / "m")
    entry = f"+data.train.c.path={captions(tmp_path, 4)['path']}"
    assert train(tmp_path / "run", "model=hf", f"model.name={tmp_path / 'm'}", "data=custom", entry)["train/loss"] > 0


def test_pan_and_scan_is_left_to_the_processor():
    processor, config = MODELS["gemma3"]()
    processor.image_processor.do_pan_and_scan = True
    assert family_of(processor, config).name == "generic"


@pytest.mark.parametrize(("model", "family"), [("gemma3", "llava"), ("gemma3", "qwen3_5"), ("qwen3_vl", "qwen2_vl")])
def test_another_models_family_is_refused_and_the_right_one_named(model, family):
    with pytest.raises(ConfigError, match=f"set it to {model}"):
        family_of(*MODELS[model](), family)


def test_a_state_of_the_release_keeps_its_parts_of_the_model_through_later_states(tmp_path):
    processor, config = MODELS["gemma4"]()
    options = {"train": {"a": captions(tmp_path, 2)}, "processor": processor, "model_config": config}
    state = {key: value for key, value in module(**options).state_dict().items() if key != "family"}
    for _ in range(2):
        data = module(**options)
        with pytest.warns(LitMMWarning, match="family=gemma4 is faster"):
            data.load_state_dict(state)
        assert data.pipeline.chat_format.family.weight_parts == WeightParts()
        state = data.state_dict()
    assert state["family"] == "generic_narrow"


@pytest.mark.parametrize(("model", "family"), [("qwen2_vl", "qwen2_vl"), ("gemma3", "generic")])
def test_of_a_list_of_families_the_processors_own_is_taken_and_else_the_last(model, family):
    assert family_of(*MODELS[model](), ["llava", "qwen2_vl", "generic"]).name == family


def test_a_language_model_alone_is_pointed_to_composed(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="model=composed"):
        assert Pretrained(str(tmp_path)).processor


@pytest.mark.slow
def test_boxes_do_not_pass_verify_under_a_processor_that_pads_unseen():
    assert [fault.check for fault in verify(*MODELS["llava_next"](), family="generic").faults] == ["box"]


def test_flash_attention_that_cannot_be_packed_is_refused_before_the_model_loads(tmp_path, capsys):
    folder = saved("gemma3", tmp_path / "m")
    (folder / "model.safetensors").unlink()
    options = "model.attention=flash_attention_2", "data.packing=true"
    assert "sdpa or eager" in refusal(capsys, "verify", folder, *options)
    data = "data=custom", f"+data.train.c.path={captions(tmp_path, 2)['path']}", f"run_dir={tmp_path / 'run'}"
    assert "sdpa or eager" in refusal(capsys, "train", "model=hf", f"model.name={folder}", *options, *data)


def clips(folder):
    for number in range(4):
        picture(folder / "clip" / f"{number}.png", (50, 30), number)
    return write_json(folder / "clips.json", [chat("<video>What?", "A box.", video="clip", fps=2)])


def test_entries_whose_clips_cannot_share_a_batch_are_refused_at_set_up(tmp_path):
    processor, config = MODELS["llava_onevision"]()
    options = {"processor": processor, "model_config": config, "video": "native"}
    entries = {"a": captions(tmp_path, 2), "b": {"path": clips(tmp_path), "frames": 2}}
    with pytest.raises(ConfigError, match="take 2 and 8"):
        module(train={**entries, "c": clips(tmp_path)}, **options)
    assert next(iter(module(train={**entries, "c": entries["b"]}, **options).train_dataloader())).keys


@pytest.mark.slow
def test_a_new_run_from_earlier_weights_takes_the_native_form_and_the_models_own_codec(tmp_path):
    model = "model=llava", f"model.name={saved('qwen2_vl', tmp_path / 'm')}", "data=custom"
    options = *model, f"+data.train.c.path={clips(tmp_path)}"
    train(tmp_path / "first", *options, "data.video=frames", "data.codec=plain")
    later = f"init_from={tmp_path / 'first/checkpoints/last.ckpt'}", "data.video=native", "data.codec=null"
    train(tmp_path / "second", *options, *later)
    recorded = (tmp_path / "second/config.yaml").read_text()
    assert "video: native" in recorded and "codec: null" in recorded
