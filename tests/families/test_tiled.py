"""What `verify` does not show of the families that cut an image into a grid with a thumbnail."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from lit_mm.batches.readable import conversation_cards
from lit_mm.conversation import Conversation, Picture, assistant, user
from lit_mm.errors import ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.samples import Object
from lit_mm.text.codecs import Group
from tests.families.zoo import built, saved
from tests.families.zoo.tiled import MODELS, SIDE
from tests.support import chat, coco, module, picture, planned, rendered, train, write_json

NAMES = ["internvl", "llava_next", "llava_onevision", "perception_lm"]
SIZES = [(2, 2), (48, 48), (96, 96), (144, 96), (400, 2), (2, 400), (49, 48), (500, 500)]
SIZES += [
    tuple(size) for size in np.geomspace(8, 400, 99).astype(int)[np.random.default_rng(0).choice(99, (24, 2))].tolist()
]


def _limited(name, cap):
    """The processor with the cap among its own settings."""
    processor, _ = MODELS[name]()
    images = processor.image_processor
    if cap and name.startswith("llava"):
        most = max(cap, 2 if name == "llava_next" else 1) * SIDE**2
        images.image_grid_pinpoints = [grid for grid in images.image_grid_pinpoints if grid[0] * grid[1] <= most]
    elif cap:
        setattr(images, "max_patches" if name == "internvl" else "max_num_tiles", cap)
    return processor


def _entry(path, name, entry=(), **options):
    processor, config = MODELS[name]()
    train = {"a": {"path": path, "augment": False, **dict(entry)}}
    data = module(train=train, processor=processor, model_config=config, codec=None, pad_to=1, **options)
    return data.pipeline.entries["train"]["a"], processor, built(config)


@pytest.mark.parametrize("cap", [None, 1, 4])
@pytest.mark.parametrize("name", NAMES)
def test_tokens_and_exact_tiles_are_those_of_a_processor_with_the_same_limit(name, cap):
    family, processor = family_of(*MODELS[name]()), _limited(name, cap)
    for size in SIZES:
        image = Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8))
        theirs = processor(text=family.image_token, images=image, do_rescale=False, do_normalize=False)
        tiling = family.tiling(size, cap)
        assert family.image_text(tiling).repeats == (theirs["input_ids"][0].count(processor.image_token_id),), size
        tiles = np.asarray(theirs["pixel_values"]).reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)
        tiles = tiles if name == "internvl" else np.roll(tiles, -1, axis=0)
        assert len(tiles) == tiling.count and np.array_equal(family.exact_tiles(image, tiling), tiles), size


@pytest.mark.parametrize("name", ["llava_next", "llava_onevision"])
def test_the_model_makes_one_feature_for_each_token_under_any_cap(name):
    processor, config = MODELS[name]()
    family = family_of(processor, config)
    tilings = [family.tiling(size, cap) for size in SIZES for cap in (None, 1, 2, 3)]
    pixels = torch.zeros(sum(tiling.count for tiling in tilings), 3, SIDE, SIDE)
    with torch.no_grad():
        features = built(config).get_image_features(pixels, [tiling.original[::-1] for tiling in tilings]).pooler_output
    assert [(len(own),) for own in features] == [family.image_text(tiling).repeats for tiling in tilings]


def test_perception_lm_chooses_the_processors_grid_at_the_published_limit():
    processor, config = MODELS["perception_lm"]()
    processor.image_processor.max_num_tiles = 36
    family = family_of(processor, config)
    for size in SIZES:
        _, grid = processor.image_processor.resize(torch.zeros(3, *size[::-1], dtype=torch.uint8), SIDE, 36)
        tiling = family.tiling(size, None)
        assert (tiling.columns, tiling.rows) == grid, size


@pytest.mark.parametrize("name", ["llava_next", "llava_onevision"])
def test_boxes_are_relative_to_the_image_as_the_model_drops_the_margin(tmp_path, name):
    path = coco(tmp_path, {1: [("cat", (20, 10, 60, 30))]}, size=(100, 40))["path"]
    entry, _, _ = _entry(path, name, {"task": "detection"})
    assert planned(entry, 0).plan.answer == "cat [0.200,0.250,0.600,0.750]"
    batch = entry.producer.collator([[rendered(entry, 0)]])
    (card,) = conversation_cards(batch, entry.producer.chat_format)
    assert batch.tilings[0].grid != card.figures[0].size == batch.tilings[0].canvas
    assert card.figures[0].seams == ([SIDE - 12, 2 * SIDE - 12], [])  # 120 pixels in the middle of 144.


@pytest.mark.parametrize("name", NAMES)
def test_the_crop_of_an_object_has_the_tiles_that_its_tokens_stand_for(tmp_path, name):
    path = coco(tmp_path, {1: [("cat", (20, 10, 60, 30))]}, size=(100, 40))["path"]
    entry, _, model = _entry(path, name, {"task": "detection"})
    whole = planned(entry, 0).plan.pictures[0].picture
    crop = Picture(whole.image, crop=Object("cat", (20, 10, 60, 30)))
    for pictures in ([crop], [crop, whole]):
        plan = entry.producer.encoder.plan(Conversation(user(*pictures, "What?"), assistant("A cat.")), 0)
        sample = entry.producer.render(replace(planned(entry, 0), plan=plan))
        assert len(sample.tiles) == plan.tiles
        assert model(**entry.producer.collator([[sample]]).model_inputs()).loss.isfinite()


def test_onevision_gets_the_processors_inputs_for_a_batch_of_clips_and_images(tmp_path):
    for number in range(6):
        picture(tmp_path / "clip" / f"{number}.png", (50, 30), number)
    images = [Image.open(picture(tmp_path / f"{n}.png", size, n)) for n, size in enumerate([(90, 40), (30, 70)])]
    records = [
        chat("<video>What?", "A box.", video="clip", fps=2),
        chat("<image><image>Which?", "The left.", image=["0.png", "1.png"]),
        chat("<video><image>Where?", "On top.", video="clip", fps=2, image="0.png"),
        chat("<image><image>Which?", "The right.", image=["1.png", "0.png"]),
    ]
    path = write_json(tmp_path / "chats.json", records)
    entry, processor, model = _entry(path, "llava_onevision", {"frames": 3}, video="native", exact_pixels=True)
    samples = [rendered(entry, number) for number in range(4)]
    ours = entry.producer.collator([[sample] for sample in samples]).model_inputs()
    prompts = ["<video>\nWhat?", "<image>\n<image>\nWhich?", "<video>\n<image>\nWhere?", "<image>\n<image>\nWhich?"]
    texts = [
        f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{record['conversations'][1]['value']}<|im_end|>\n"
        for prompt, record in zip(prompts, records, strict=True)
    ]
    clip = np.stack([Image.open(tmp_path / "clip" / f"{number}.png") for number in range(6)])
    media = {"images": [images, images[:1], images[::-1]], "videos": [clip, clip]}
    theirs = processor(text=texts, **media, do_sample_frames=True, num_frames=3, padding=True, return_tensors="pt")
    assert torch.equal(ours["input_ids"], theirs["input_ids"])
    torch.testing.assert_close(ours["pixel_values_videos"], theirs["pixel_values_videos"])
    torch.testing.assert_close(model(**ours).logits, model(**theirs).logits)


@pytest.mark.parametrize(
    ("name", "text"),
    [("internvl", "<ref>cat</ref><box>[[40, 300, 560, 1000]]</box>"), ("perception_lm", "cat [040,300,560,999]")],
)
def test_the_familys_own_codec_writes_its_authors_form(name, text):
    codec = ChatFormat(family_of(*MODELS[name]()), codec=None).codec
    assert "".join(piece.text for piece in codec.write([Group("cat", [(4, 30, 56, 100)])], (100, 100))) == text


@pytest.mark.parametrize("name", NAMES)
def test_the_language_part_holds_the_language_model_and_nothing_else(name):
    processor, config = MODELS[name]()
    parts = family_of(processor, config).weight_parts
    for weight, _ in built(config).named_parameters():
        assert (parts.of(weight) == "language") == weight.startswith(("model.language_model.", "lm_head."))
        assert (parts.of(weight) == "vision") == weight.startswith("model.vision_tower.")


def test_a_processor_with_other_grids_than_its_model_is_refused():
    processor, config = MODELS["llava_next"]()
    config.image_grid_pinpoints = config.image_grid_pinpoints[:2]
    with pytest.raises(ConfigError, match="image_grid_pinpoints differ"):
        family_of(processor, config)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_trains_through_its_preset(tmp_path, name):
    picture(tmp_path / "a.png", (192, 96))
    path = write_json(tmp_path / "chat.json", [chat("<image>What is it?", "A box.", image="a.png")])
    model = f"model={name}", f"model.name={saved(name, tmp_path / 'model')}", "model.lr=1e-2"
    data = "data=custom", f"+data.train.c.path={path}", f"+data.val.c.path={path}", "+data.val.c.overlap=keep"
    data += ("data.batch_size=2",)
    results = train(tmp_path / "run", *model, *data, "data.steps_per_epoch=4", "validate_first=true")
    assert results["val/c/loss"] < results["before/c/loss"] - 0.3
