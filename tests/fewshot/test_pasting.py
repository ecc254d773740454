import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from lit_mm.errors import ConfigError
from tests.support import batches, coco, module

SIZE = 160, 120


def painted(folder, scenes, colour_of, orientation=1):
    """Each object is a block of a colour of its own, on black."""
    for key, objects in scenes.items():
        image, exif = Image.new("RGB", SIZE, (0, 0, key)), Image.Exif()
        for name, (x0, y0, x1, y1) in objects:
            ImageDraw.Draw(image).rectangle([x0, y0, x1 - 1, y1 - 1], colour_of(key, name))
        exif[0x0112] = orientation
        (image.rotate(180) if orientation == 3 else image).save(folder / f"instances{key}.png", exif=exif)
    return coco(folder, scenes, "instances")


def boxes_entry(entry, **augment):
    return entry | {"task": {"name": "boxes", "size": 120}, "augment": {"paste": 4, **augment}}


def images_in(data, count):
    for batch in batches(data, count):
        yield from ((batch, row) for row in range(len(batch.sizes)))


def middle_colour(batch, row, box):
    x0, y0, x1, y1 = box.tolist()
    return tuple(batch.pixels[row, :, int((y0 + y1) / 2), int((x0 + x1) / 2)].tolist())


@pytest.mark.parametrize("orientation", [1, 3])
def test_each_pasted_object_lies_under_its_box_and_nothing_else_is_painted(tmp_path, orientation):
    scenes = {key: [("red", [10, 10, 40, 30]), ("green", [100, 70, 120, 100])] for key in range(4)}
    entry = painted(tmp_path, scenes, lambda key, name: {"red": (255, 0, 0), "green": (0, 255, 0)}[name], orientation)
    counts = set()
    for batch, row in images_in(module(train={"e": boxes_entry(entry, geometry=["flip"])}), 6):
        boxed = torch.zeros(SIZE[::-1], dtype=torch.bool)
        for box, label in zip(batch.boxes[row], batch.labels[row].tolist(), strict=True):
            x0, y0, x1, y1 = box.round().int().tolist()
            boxed[y0:y1, x0:x1] = True
            assert middle_colour(batch, row, box) == {"red": (255, 0, 0), "green": (0, 255, 0)}[batch.classes[label]]
        assert torch.equal(batch.pixels[row, :2].amax(0) > 127, boxed)
        counts.add(len(batch.boxes[row]))
    assert min(counts) == 2 and max(counts) == 6


def test_a_novel_phase_pastes_only_its_shots(tmp_path):
    scenes = {key: [("cat", [10, 10, 40, 30])] for key in range(8)}
    entry = boxes_entry(painted(tmp_path, scenes, lambda key, name: (100 + 10 * key, 0, 0)))
    data = module(train={"e": entry}, fewshot={"phase": "novel", "novel": ["cat"], "k_shot": 2})
    seen = {middle_colour(batch, row, box)[0] for batch, row in images_in(data, 8) for box in batch.boxes[row]}
    assert seen == {100 + 10 * int(key) for key in data.fewshot.manifest["cat"]}


def test_a_novel_object_that_a_base_patch_brings_along_is_no_background(tmp_path):
    scenes = {key: [("base", [10, 10, 50, 50]), ("novel", [20, 20, 30, 30])] for key in range(4)}
    entry = boxes_entry(painted(tmp_path, scenes, lambda key, name: (255, 0, 0) if name == "base" else (0, 255, 0)))
    data, most = module(train={"e": entry}, fewshot={"phase": "base", "novel": ["novel"]}), 0
    for batch, row in images_in(data, 4):
        unexcused = batch.pixels[row, 1] > 200
        for x0, y0, x1, y1 in batch.ignored[row].tolist():
            unexcused[int(y0) : int(y1) + 1, int(x0) : int(x1) + 1] = False
        assert batch.classes == ["base"] and not unexcused.any()
        most = max(most, len(batch.boxes[row]))
    assert most > 2


def test_a_language_model_is_shown_the_objects_that_its_answer_lists(tmp_path):
    scenes = {key: [("red", [10, 10, 40, 30])] for key in range(4)}
    entry = painted(tmp_path, scenes, lambda key, name: (255, 0, 0)) | {"task": "detection", "augment": {"paste": 3}}
    data = module(train={"e": entry})
    opened, most = data.pipeline.entries["train"]["e"], 0
    for visit in range(8):
        planned = opened.producer.plan(opened.dataset.visit(0, visit))
        (tile,), (seen,) = opened.producer.encoder.render(planned.plan), planned.plan.pictures
        boxed = np.zeros(tile.shape[:2], bool)
        for item in planned.conversation.objects:
            x0, y0, x1, y1 = map(round, seen.view.box(item))
            boxed[y0:y1, x0:x1] = True
        assert ((tile[..., 0] > 200) & (tile[..., 1] < 50) != boxed).sum() < 0.25 * boxed.sum()
        most = max(most, len(planned.conversation.objects))
    assert most > 2


def test_evaluation_gets_no_patches(tmp_path):
    entry = boxes_entry(painted(tmp_path, {1: [("red", [10, 10, 40, 30])]}, lambda key, name: (255, 0, 0)))
    (batch,) = module(val={"e": entry}).val_dataloader()[0]
    assert batch.boxes[0].tolist() == [[10, 10, 40, 30]]


def test_a_task_whose_answer_a_patch_would_make_untrue_refuses_it(tmp_path):
    Image.new("RGB", SIZE).save(tmp_path / "a.png")
    (tmp_path / "captions.jsonl").write_text(json.dumps({"image": "a.png", "caption": "Nothing."}))
    with pytest.raises(ConfigError, match=r"train\.e: augment\.paste is for tasks that find objects"):
        module(train={"e": {"path": tmp_path / "captions.jsonl", "augment": {"paste": 2}}})
