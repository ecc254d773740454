"""A page reaches the model as its processor would bring it there, unless the weights have learnt padded ones."""

import pytest
import torch
from PIL import Image

from lit_mm import migrations
from lit_mm.families.idefics3 import Idefics3, Idefics3AnyGrid
from tests.families.zoo import all_models
from tests.support import batches, module, write_json


@pytest.fixture
def options(tmp_path):
    Image.new("RGB", (30, 200), "white").save(tmp_path / "a.png")
    entry = {"path": write_json(tmp_path / "a.jsonl", [{"image": "a.png", "caption": "Total"}]), "task": "ocr"}
    processor, config = all_models()["idefics3"]()
    entries = {"train": {"a": entry}, "test": {"a": entry | {"overlap": "keep"}}}
    return {**entries, "processor": processor, "model_config": config, "max_tiles": 1, "batch_size": 1}


def white_share(batch):
    return float((batch.images > 140).float().mean())


def scored(data):
    return next(iter(data.test_dataloader()[0]))


@pytest.mark.parametrize("pad_pages", [False, True])
def test_training_and_evaluation_pad_a_page_only_when_asked(options, pad_pages):
    data = module(**options, **({"pad_pages": True} if pad_pages else {}))
    shares = white_share(batches(data, 1)[0]), white_share(scored(data))
    assert shares == pytest.approx([0.15 if pad_pages else 1] * 2, abs=0.03)


def test_a_preset_leaves_a_page_as_large_as_evaluation_has_it(options):
    options["train"]["a"] = options["train"]["a"] | {"augment": "document"}
    entry = module(**options).pipeline.entries["train"]["a"]
    (seen,) = entry.producer.plan(entry.dataset.visit(0)).plan.pictures
    assert seen.staged.size == (30, 200) and min(seen.view.size) > 0.8 * max(seen.view.size)
    assert seen.view.matrix[0, 0] * 30 > 0.6 * seen.view.size[0]


def test_only_evaluation_takes_the_processors_pixels_by_default(options):
    entries = module(**options).pipeline.entries
    assert [entries[stage]["a"].producer.encoder.exact_pixels for stage in ("train", "test")] == [False, True]


def test_an_earlier_state_keeps_its_padding_and_grids_and_so_do_those_that_follow_it(options):
    state = module(**options).state_dict()
    for stored, kind in ((state, Idefics3), (state | {"option_defaults": {}}, Idefics3AnyGrid)):
        for _ in range(2):
            data = module(**options)
            data.load_state_dict(stored)
            stored = data.state_dict()
            assert type(data.pipeline.chat_format.family) is kind
            assert torch.equal(scored(data).images, scored(module(**options, pad_pages=kind is not Idefics3)).images)


def test_earlier_settings_keep_their_padding_and_grids():
    stored = {"datamodule_hyper_parameters": {"family": "idefics3"}}
    (settings,) = migrations.checkpoint(stored).values()
    assert settings == {"family": "idefics3_any_grid", "pad_pages": True}


def test_a_cap_is_one_longest_edge_for_images_of_any_shape(smol_processor):
    def grid(kind, cap):
        tiling = kind(smol_processor).tiling((200, 1000), cap)
        return tiling.columns, tiling.rows

    assert [grid(Idefics3, cap) for cap in (3, 4, 8, 9, 16)] == [(1, 1), (1, 2), (1, 2), (1, 3), (1, 4)]
    assert [grid(Idefics3AnyGrid, cap) for cap in (1, 3, 4)] == [(1, 1), (1, 3), (1, 4)]
