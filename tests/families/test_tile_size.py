import pytest
import torch
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.families.idefics3 import with_tile_size
from tests.families.zoo.released import llava
from tests.support import SMOLVLM, batches, captions, from_hub, module


def test_smaller_tiles_keep_the_grid_and_are_fed_as_the_processor_feeds_them(smol_model, tmp_path):
    processor = with_tile_size(from_hub("AutoProcessor", SMOLVLM), smol_model.config, 64)
    entry = captions(tmp_path, 1)
    (batch,) = batches(module(train={"e": entry}, processor=processor, batch_size=1, exact_pixels=True), 1)
    theirs = processor(text="<image>", images=[Image.open(next(tmp_path.rglob("*.png")))], return_tensors="pt")
    inputs = batch.model_inputs()
    assert inputs["pixel_values"].shape == (1, 4 * 3 + 1, 3, 64, 64)
    assert torch.allclose(inputs["pixel_values"], theirs["pixel_values"], atol=1e-6)
    image_id = smol_model.config.image_token_id
    assert (batch.input_ids == image_id).sum() == (theirs["input_ids"] == image_id).sum() == 13
    with torch.no_grad():
        assert smol_model(**inputs).loss.isfinite()


@pytest.mark.parametrize("side", [0, 100, 576, "256"])
def test_a_side_that_makes_no_whole_tokens_is_refused(smol_processor, side):
    with pytest.raises(ConfigError, match="tile_size must be"):
        with_tile_size(smol_processor, from_hub("AutoConfig", SMOLVLM), side)


def test_other_families_are_refused():
    with pytest.raises(ConfigError, match="not for a llava model"):
        with_tile_size(*llava(), 128)
