"""transformers' own processor and a small model built from a config are the oracles."""

import pytest
import torch
import transformers
from PIL import Image

from lit_mm.families.spec import tiny_tokenizer
from tests.support import (
    assert_packing_changes_nothing,
    batches,
    chat,
    coco,
    module,
    painted,
    perfect,
    picture,
    write_json,
)

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
)


@pytest.fixture
def processor():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"], special_tokens=True)
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 60})
    return transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(), TEMPLATE)


@pytest.fixture(params=["Qwen2VL", "Qwen2_5_VL"])
def model(request, processor):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    text = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    text |= {
        "vocab_size": len(processor.tokenizer),
        "rope_parameters": rope,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32}
    vision |= (
        {"embed_dim": 32}
        if request.param == "Qwen2VL"
        else {"out_hidden_size": 32, "intermediate_size": 32, "fullatt_block_indexes": [0]}
    )
    config = getattr(transformers, f"{request.param}Config")(
        text_config=text,
        vision_config=vision,
        image_token_id=processor.image_token_id,
        vision_start_token_id=processor.tokenizer.convert_tokens_to_ids("<|vision_start|>"),
    )
    return getattr(transformers, f"{request.param}ForConditionalGeneration")(config)


@pytest.fixture
def entry(tmp_path):
    for name, size in (("a", (300, 90)), ("b", (1080, 1920)), ("c", (5, 7))):
        picture(tmp_path / f"{name}.png", size)
    records = [
        chat("<image>x<image>", "two", image=["a.png", "b.png"]),
        chat("Hi", "you"),
        chat("<image>y", "one", image="c.png"),
        chat("<image>", "a", image="a.png"),
    ]
    return {"c": {"path": write_json(tmp_path / "c.json", records)}}


@pytest.mark.parametrize(
    ("exact", "tolerance", "pillow"), [(True, 1e-5, False), (True, 1e-5, True), (False, 0.05, False)]
)
def test_ids_grids_and_pixels_are_the_processors(tmp_path, processor, entry, exact, tolerance, pillow):
    if pillow:  # Older releases have no such class, as their plain one uses Pillow.
        kind = getattr(transformers, "Qwen2VLImageProcessorPil", transformers.Qwen2VLImageProcessor)
        processor.image_processor = kind(size=dict(processor.image_processor.size))
    batch = next(
        iter(module(test=entry, processor=processor, batch_size=1, pad_to=1, exact_pixels=exact).test_dataloader()[0])
    )
    parts = [{"type": "image"}, {"type": "text", "text": "x"}, {"type": "image"}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": "two"}]}]
    )
    theirs, ours = (
        processor(text=text, images=[Image.open(tmp_path / f"{name}.png") for name in "ab"], return_tensors="pt"),
        batch.model_inputs(),
    )
    assert set(ours) == {*theirs, "labels"}  # `generate` refuses an input that this release's model does not take.
    for name in set(theirs) - {"pixel_values"}:
        assert ours[name].tolist() == theirs[name].tolist(), name
    torch.testing.assert_close(ours["pixel_values"], theirs["pixel_values"], atol=tolerance, rtol=0)


def test_packed_samples_keep_their_own_positions_and_losses(processor, model, entry):
    assert_packing_changes_nothing(module(train=entry, processor=processor), model)
    (batch,) = batches(module(train=entry, processor=processor, packing=True, max_length=256, batch_size=1), 1)
    inputs, start, image = batch.model_inputs(), 0, 0
    for length in batch.lengths[0]:
        per_token = {"input_ids", "mm_token_type_ids"} & set(inputs)
        sample = {name: inputs[name][:, start : start + length] for name in per_token}
        own = model.model.get_rope_index(**sample, image_grid_thw=inputs["image_grid_thw"][image:])[0]
        types = (sample["input_ids"] == processor.image_token_id).long()
        assert torch.equal(inputs["position_ids"][1:, :, start : start + length], own)
        start, image = start + length, image + int((types.diff() == 1).sum())
    assert image > 2


def test_pixel_boxes_are_in_the_frame_that_the_model_gets(tmp_path, processor, model):
    canvas = Image.new("RGB", (1080, 1920))
    canvas.paste((255, 0, 0), (300, 1000, 800, 1500))
    canvas.save(tmp_path / "instances1.png")
    data = module(
        test={"e": coco(tmp_path, {1: [("square", [300, 1000, 800, 1500])]})}, processor=processor, codec="pixels"
    )
    (batch,) = data.test_dataloader()[0]
    (tile,), (said,) = batch.layout.unstack(batch.images, batch.tilings), perfect(data, batch)
    assert data.pipeline.chat_format.codec.parse(said.text, (0, 0))[0] == [
        ("square", pytest.approx(painted(torch.from_numpy(tile).permute(2, 0, 1)), abs=1))
    ]
    assert model.generate(**batch.generation_inputs(), max_new_tokens=2).shape[1] == batch.prompt_len[0][0] + 2
