"""`resize_on_device` beside the other settings. tests/gpu/test_device_tiles.py compares its pixels."""

import pytest

from lit_mm import ModelSpec
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.families.family import InputLayout
from lit_mm.vision import device_tiles
from tests.families.test_idefics3 import CHATS, ours_and_theirs
from tests.support import batches, captions, coco, module


class Mirrored(InputLayout):
    def stack(self, tiles):
        return super().stack([tile[:, ::-1] for tile in tiles])


def test_what_cannot_follow_the_option_is_refused_with_the_fix(tmp_path):
    entry, mirrored = captions(tmp_path, 4), ModelSpec(template="chatml")
    mirrored.layout = Mirrored(mirrored.mean, mirrored.std)
    boxes = {**coco(tmp_path, {1: [("cat", [0, 0, 20, 20])]}), "task": "layout"}
    for cause, options in {
        "exact_pixels": {"train": {"a": entry}, "exact_pixels": True},
        "no `stack_on_device`": {"train": {"a": entry}, "processor": mirrored},
        "train.a: layout batches": {"train": {"a": boxes}},
    }.items():
        with pytest.raises(ConfigError, match=f"{cause}.*Set resize_on_device=false"):
            module(resize_on_device=True, **options)


def test_an_entry_whose_colours_are_augmented_keeps_its_tiles_and_is_named(tmp_path):
    options = {"train": {"a": {**captions(tmp_path, 4), "augment": True}}, "processor": ModelSpec(template="chatml")}
    with pytest.warns(LitMMWarning, match=r"train\.a: resize_on_device has no effect"):
        (batch,) = batches(module(resize_on_device=True, **options), 1)
    assert batch.sources is None and batch.images.equal(batches(module(**options), 1)[0].images)


def test_an_image_that_is_larger_than_its_tiles_is_resized_in_the_worker(tmp_path):
    spec = ModelSpec(template="chatml", image_size=16)
    (batch,) = batches(module(train={"a": captions(tmp_path, 4)}, processor=spec, resize_on_device=True), 1)
    assert batch.sources is None and batch.images.shape == (4, 3, 16, 16)


@pytest.mark.slow
def test_tiles_resized_in_floats_are_near_smolvlms_processors(tmp_path, smol_processor, monkeypatch):
    """Within the bound that the worker's tiles have."""
    monkeypatch.setattr(device_tiles, "BYTE_KERNELS", ())
    batch, theirs, _ = ours_and_theirs(
        tmp_path, smol_processor, CHATS["single turn"], (640, 480), resize_on_device=True, exact_pixels=False
    )
    assert batch.sources.numel() == 640 * 480 * 3
    assert (batch.model_inputs()["pixel_values"] - theirs["pixel_values"]).abs().mean(dim=(2, 3, 4)).max() < 0.01
