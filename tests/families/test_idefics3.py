"""SmolVLM's own processor is the oracle."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.fidelity import digest, mean_loss, paired_inputs
from lit_mm.families.idefics3 import Idefics3
from tests.support import module, picture, supervised, write_json

IMAGE = {"type": "image"}
CHATS = {
    "single turn": [[IMAGE, "What is this?"], ["A cat."]],
    "multi turn": [[IMAGE, "Who?"], ["Two people"], ["How many?"], ["2"], ["Sure?"], ["Sûr, 确定 🙂"]],
    "multi image": [[IMAGE, IMAGE, "Compare."], ["Alike."], ["And this? ", IMAGE, " Well?"], ["No."]],
    "text only": [["yes"], ["yes"]],
}
SIZES = {"wide": (900, 200), "tall": (300, 1100), "tiny": (7, 5), "large": (3000, 2600), "strip": (1, 500)}


def ours_and_theirs(folder, processor, turns, size, processor_options=None, **options):
    messages = [
        {
            "role": ("user", "assistant")[n % 2],
            "content": [p if p is IMAGE else {"type": "text", "text": p} for p in parts],
        }
        for n, parts in enumerate(turns)
    ]
    files = [picture(folder / f"{n}.jpg", size, n) for n in range(sum(parts.count(IMAGE) for parts in turns))]
    path = write_json(folder / "chat.json", [{"messages": messages, "images": [file.name for file in files]}])
    data = module(test={"chat": {"path": path}}, processor=processor, max_length=8192, **options)
    images = [[Image.open(file) for file in files]] if files else None
    theirs = processor(
        text=processor.apply_chat_template(messages), images=images, return_tensors="pt", **(processor_options or {})
    )
    return next(iter(data.test_dataloader()[0])), theirs, messages


@pytest.mark.parametrize(
    ("chat", "size"), [*((chat, "wide") for chat in CHATS), *(("single turn", size) for size in list(SIZES)[1:])]
)
def test_ids_tiles_and_labels_are_the_processors(tmp_path, smol_processor, chat, size):
    batch, theirs, messages = ours_and_theirs(tmp_path, smol_processor, CHATS[chat], SIZES[size])
    assert batch.input_ids[0, : batch.lengths[0][0]].tolist() == theirs["input_ids"][0].tolist()
    assert int(batch.num_tiles.sum()) == (theirs["pixel_values"].shape[1] if "pixel_values" in theirs else 0)
    answers = [f" {parts[0]}<end_of_utterance>" for parts in CHATS[chat][1::2]]
    assert supervised(smol_processor.tokenizer, batch.labels[0]) == answers
    prompt = smol_processor.tokenizer.decode(batch.generation_inputs()["input_ids"][0])
    assert prompt.endswith(smol_processor.apply_chat_template(messages[:-1], add_generation_prompt=True)[-29:])


@settings(max_examples=400)
@given(st.integers(1, 5000), st.integers(1, 5000))
@example(511, 512)
@example(513, 512)
@example(2048, 513)
def test_the_grid_is_the_processors_for_any_size(smol_processor, width, height):
    from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

    tiling = Idefics3(smol_processor).tiling((width, height), None)
    resized = get_resize_output_image_size(torch.empty(3, height, width, device="meta"), 2048)
    assert (tiling.rows, tiling.columns) == tuple(-(-side // 512) for side in resized)


@pytest.mark.parametrize(
    ("cap", "options"),
    [(None, {}), (1, {"do_image_splitting": False, "do_resize": False}), (4, {"size": {"longest_edge": 1024}})],
)
def test_exact_pixels_are_the_processors(tmp_path, smol_processor, cap, options):
    batch, theirs, _ = ours_and_theirs(
        tmp_path, smol_processor, CHATS["single turn"], (640, 480), options, exact_pixels=True, max_tiles=cap
    )
    assert batch.input_ids[0, : batch.lengths[0][0]].tolist() == theirs["input_ids"][0].tolist()
    torch.testing.assert_close(batch.model_inputs()["pixel_values"], theirs["pixel_values"], atol=1e-5, rtol=0)


def test_fast_pixels_are_near_the_processors_tile_by_tile(tmp_path, smol_processor):
    batch, theirs, _ = ours_and_theirs(tmp_path, smol_processor, CHATS["single turn"], (2600, 1900), exact_pixels=False)
    assert (batch.model_inputs()["pixel_values"] - theirs["pixel_values"]).abs().mean(dim=(2, 3, 4)).max() < 0.01


MEASURED_INPUTS = "d56a6770e27fa947"
"""The digest of the inputs on which the two losses last agreed. `python -m benchmarks DATA fidelity` prints both."""


def test_inputs_of_50_real_captions_are_the_measured_ones_or_give_a_loss_within_2_percent(
    data, smol_processor, request
):
    """With one tile per image, where our resize differs most from the processor's two.

    The same inputs give the same losses, so the 100 forward passes run only when a token or a pixel has changed.
    A few images cannot stand in for the 50: one image's loss moves by over 10% either way.
    """
    ours, theirs = zip(*paired_inputs(data, smol_processor), strict=True)
    gaps = [
        (fast["pixel_values"] - exact["pixel_values"]).abs().mean() for fast, exact in zip(ours, theirs, strict=True)
    ]
    assert len(gaps) == 50 and 0 < max(gaps) < 0.03
    if digest(ours + theirs) != MEASURED_INPUTS:
        model = request.getfixturevalue("smol_model")
        our_loss, their_loss = mean_loss(model, ours), mean_loss(model, theirs)
        assert our_loss != their_loss
        assert our_loss == pytest.approx(their_loss, rel=0.02)
