from contextlib import nullcontext

import pytest
import torch
import transformers
from PIL import Image

from lit_mm.conversation import Picture
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.generic import Generic
from lit_mm.families.spec import tiny_tokenizer
from lit_mm.samples import ImageRef
from tests.families.zoo import built, stand_in_tokenizer
from tests.families.zoo.generic import MODELS
from tests.support import chat, coco, module, picture, supervised, write_json


def llava_next():
    size = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    images = transformers.LlavaNextImageProcessor(**size, image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]])
    return transformers.LlavaNextProcessor(images, tiny_tokenizer(), 16, "default", num_additional_image_tokens=1)


def gemma3():
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer().backend_tokenizer,
        extra_special_tokens=names,
        pad_token="<pad>",
        eos_token="<|im_end|>",
    )
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}), tokenizer, image_seq_length=4
    )


@pytest.mark.parametrize("make", [llava_next, gemma3])
def test_any_other_processor_gives_its_own_inputs(tmp_path, make):
    processor, files = make(), [picture(tmp_path / f"{n}.png", size) for n, size in enumerate([(90, 40), (50, 50)])]
    path = write_json(tmp_path / "c.json", [chat("<image><image>Which?", "this", image=["0.png", "1.png"])])
    data = module(test={"c": {"path": path}}, processor=processor, family="generic", template="chatml", pad_to=1)
    (batch,) = data.test_dataloader()[0]
    marker = processor.image_token
    text = f"<|im_start|>user\n{marker}\n{marker}\nWhich?<|im_end|>\n<|im_start|>assistant\nthis<|im_end|>\n"
    theirs, ours = (
        processor(text=[text], images=[list(map(Image.open, files))], return_tensors="pt"),
        batch.model_inputs(),
    )
    assert set(ours) == {*theirs, "labels"} and supervised(data.tokenizer, batch.labels[0]) == ["this<|im_end|>"]
    torch.testing.assert_close({name: ours[name] for name in theirs}, dict(theirs), check_dtype=False)


@pytest.mark.parametrize("name", ["glm4v", "mistral3", "lfm2_vl"])
def test_a_batch_of_unlike_samples_equals_the_processors_own(tmp_path, name):
    processor, config = MODELS[name]()
    sizes = [[(200, 100), (100, 110)], [], [(100, 300)]]
    files = [[picture(tmp_path / f"{size[1]}.png", size) for size in own] for own in sizes]
    records = [chat("<image>" * len(own) + "Which?", "this", image=list(map(str, own))) for own in files]
    entry = {"path": write_json(tmp_path / "c.json", records)}
    data = module(test={"c": entry}, processor=processor, model_config=config, batch_size=3, max_length=999)
    (batch,) = data.test_dataloader()[0]
    by_count = {len(own): own for own in files}
    shown = [by_count[count] for count in batch.num_image_chunks.tolist() if count]
    theirs = processor(
        text=[processor.image_token * len(own) for own in shown],
        images=[list(map(Image.open, own)) for own in shown],
        padding=True,
        return_tensors="pt",
    )
    of_images = {key: value for key, value in theirs.items() if not key.endswith(("_ids", "attention_mask"))}
    assert len(shown) == 2 and len(of_images) >= 2
    torch.testing.assert_close({key: batch.model_inputs()[key] for key in of_images}, of_images)


def test_an_image_smaller_than_one_token_does_not_crash_mistral(tmp_path):
    processor, config = MODELS["mistral3"]()
    picture(tmp_path / "0.png", (9, 9))
    path = write_json(tmp_path / "c.json", [chat("<image>Which?", "this", image="0.png")])
    (batch,) = module(test={"c": {"path": path}}, processor=processor, model_config=config).test_dataloader()[0]
    assert built(config)(**batch.model_inputs()).loss.isfinite()


@pytest.mark.parametrize(
    ("config", "reason"),
    [("MllamaConfig", "cross-attention"), ("IdeficsConfig", "cross-attention"), ("Florence2Config", "encoder-decoder")],
)
def test_a_model_that_is_no_single_causal_sequence_is_refused(config, reason):
    with pytest.raises(ConfigError, match=f"cannot be served: .*{reason}"):
        Generic(llava_next(), getattr(transformers, config)())


def test_a_cross_attention_mask_is_refused_where_there_is_no_config():
    tokenizer = stand_in_tokenizer("<|image|>", "<|python_tag|>", bos="<s>")
    images = transformers.MllamaImageProcessor(size={"height": 32, "width": 32})
    with pytest.raises(ConfigError, match="returns cross_attention_mask"):
        Generic(transformers.MllamaProcessor(images, tokenizer))


def returning(change):
    """LLaVA-NeXT's processor, whose outputs are updated with what `change` makes of them."""

    class Changed(transformers.LlavaNextProcessor):
        def __call__(self, **arguments):
            made = dict(super().__call__(**arguments))
            return made | change(made)

    processor = llava_next()
    processor.__class__ = Changed
    return processor


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda made: {"labels": made["input_ids"]}, "prefix language model"),
        (lambda made: {"token_type_ids": made["attention_mask"]}, "token_type_ids, which does not follow"),
        (lambda made: {"position_ids": made["attention_mask"].cumsum(1)}, "position_ids, which does not follow"),
        (lambda made: {"offsets": made["image_sizes"].cumsum(0)}, "batches offsets in another way"),
        (lambda made: {"grids": [[1, 2]]}, "grids, which is no tensor"),
        (lambda made: {"input_ids": made["input_ids"].roll(1)}, "tokens of its own"),
    ],
)
def test_an_output_that_cannot_be_batched_is_refused_by_name(change, reason):
    with pytest.raises(ConfigError, match=reason):
        Generic(returning(change))


def test_a_processor_of_another_model_is_refused():
    with pytest.raises(ConfigError, match="does not write the model's image token"):
        Generic(llava_next(), transformers.LlavaNextConfig())


@pytest.mark.parametrize(("name", "reason"), [("glm4v", "M-RoPE"), ("lfm2_vl", "conv layers")])
def test_packing_is_refused_where_positions_cannot_keep_samples_apart(name, reason):
    assert reason in Generic(*MODELS[name]()).cannot_pack


def test_packing_is_refused_without_a_config_where_the_processor_shows_why():
    assert "M-RoPE" in Generic(MODELS["glm4v"]()[0]).cannot_pack
    assert "both ways" in Generic(gemma3()).cannot_pack


def test_images_in_a_row_are_bad_where_the_processor_merges_their_tokens():
    tokenizer = stand_in_tokenizer("<fake_token_around_image>")
    images = transformers.Idefics2ImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    family, image = Generic(transformers.Idefics2Processor(images, tokenizer, 4)), Picture(ImageRef("0.png"))
    family.check([image, "and", image])
    with pytest.raises(BadSample, match="two images in a row"):
        family.check([image, image])


@pytest.mark.parametrize(
    ("make", "change"),
    [
        *((lambda name=name: MODELS[name]()[0], None) for name in ("glm4v", "mistral3", "lfm2_vl")),
        (lambda: MODELS["vipllava"]()[0], "crops"),
        (llava_next, "pads"),
    ],
)
def test_boxes_are_refused_where_the_processor_crops(tmp_path, make, change):
    entry = coco(tmp_path, {number: [("square", [4, 4, 20, 20])] for number in (1, 2)})
    data = module(test={"c": entry}, processor=make(), family="generic", template="chatml", on_error="raise")
    assert data.pipeline.chat_format.family.change_of_frame == change
    with pytest.raises(BadSample, match="crops images") if change == "crops" else nullcontext():
        assert len(next(iter(data.test_dataloader()[0])).targets) == 2
