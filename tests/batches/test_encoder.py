from dataclasses import replace

import pytest
import torch

from lit_mm import ModelSpec
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.spec import nearest_grid, tiny_spec
from tests.support import batches, chat, module, picture, rendered, supervised, write_json


@pytest.fixture
def entry(tmp_path):
    picture(tmp_path / "a.png", (256, 64))
    record = chat(
        "<image>What?", "a red box and a blue box", "And <image> this?", "no", image=["a.png", "a.png"], id="k"
    )
    return {"c": {"path": write_json(tmp_path / "chat.json", [record])}}


def first(entry, **options):
    return batches(module(train=entry, batch_size=1, pad_to=1, **options), 1)[0]


def test_a_sample_that_cannot_fit_even_when_cut_is_refused_by_its_key(entry):
    with pytest.raises(ConfigError, match=r"c/k.*max_length=64"):
        first(entry, processor=tiny_spec(32, 16, max_tiles=4), max_length=5, truncate=True)


def test_under_truncate_the_surviving_answer_keeps_its_labels_and_no_image_changes(entry):
    spec, seen = tiny_spec(32, 16, max_tiles=4), []
    opened = module(train=entry, processor=spec, pad_to=1, truncate=True).pipeline.entry("c", "train")
    producer = opened.producer
    for limit in range(1, len(rendered(opened, 0).tokens.ids) + 1):
        producer.encoder = replace(producer.encoder, max_length=limit)
        try:
            batch = producer.collate([[rendered(opened, 0)]], (), 1)
        except BadSample as error:
            assert not seen and "max_length" in str(error)
            continue
        answers = supervised(spec.tokenizer, batch.labels[0])
        assert batch.input_ids.shape[1] <= limit
        assert int((batch.image_pos_index >= 0).sum()) == 4 * len(batch.images)
        assert "a red box and a blue box<|im_end|>no<|im_end|>".startswith("".join(answers)) and answers
        assert bool(batch.truncated) == (not answers[-1].endswith("no<|im_end|>"))
        seen.append((len(answers), batch.num_tiles.tolist(), answers[-1].endswith("<|im_end|>")))
    stages = [stage for n, stage in enumerate(seen) if stage not in seen[:n]]
    assert stages == [(1, [5], False), (1, [5], True), (2, [5, 5], True)]


@pytest.mark.parametrize("truncate", [False, True])
def test_evaluation_cuts_nothing(entry, truncate):
    data = module(test=entry, max_length=5, truncate=truncate)
    batch = next(iter(data.test_dataloader()[0]))
    assert supervised(data.tokenizer, batch.labels[0]) == ["a red box and a blue box<|im_end|>", "no<|im_end|>"]
    assert not batch.truncated and [answer.text for answer in batch.targets[0].answers] == ["no"]


@pytest.mark.parametrize(
    ("size", "cap", "grid"),
    [
        ((100, 100), 9, (1, 1)),
        ((150, 150), 9, (2, 2)),
        ((300, 300), 9, (3, 3)),
        ((1, 500), 6, (1, 6)),
        ((300, 200), 6, (3, 2)),
        ((900, 100), 1, (1, 1)),
    ],
)
def test_the_grid_is_the_nearest_in_shape_and_larger_only_if_half_filled(size, cap, grid):
    assert nearest_grid(size, 100, cap) == grid


@pytest.mark.parametrize("size", [(31, 31), (32, 32), (33, 33), (1, 500), (64, 33), (2000, 3)])
@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
def test_planned_tokens_match_rendered_tiles(tmp_path, size, fit):
    picture(tmp_path / "a.jpg", size)
    path = write_json(tmp_path / "c.jsonl", [{"image": "a.jpg", "caption": "x"}])
    batch = first({"c": {"path": path}}, processor=tiny_spec(32, 16, max_tiles=6, fit=fit))
    assert batch.images.shape == (int(batch.num_tiles[0]), 3, 32, 32)
    assert batch.image_pos_index.max() + 1 == 4 * len(batch.images)


def test_tiles_are_in_reading_order_with_the_thumbnail_last(tmp_path):
    from PIL import Image

    shades = torch.tensor([[10, 60, 110], [160, 210, 250]], dtype=torch.uint8)
    Image.fromarray(shades.numpy()).resize((96, 64), Image.Resampling.NEAREST).save(tmp_path / "a.png")
    path = write_json(tmp_path / "c.jsonl", [{"image": "a.png", "caption": "x"}])
    batch = first(
        {"c": {"path": path}}, processor=ModelSpec(template="plain", image_size=32, max_tiles=6, fit="stretch")
    )
    assert batch.images[:6, 0, 16, 16].tolist() == shades.flatten().tolist()
    assert batch.images[6, 0, 8::16, 5::11].tolist() == shades.tolist()
    assert int((batch.image_pos_index >= 0).sum()) == 1
