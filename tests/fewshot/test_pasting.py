import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from lit_mm.errors import ConfigError
from lit_mm.samples import Object, hull
from tests.support import batches, coco, module, picture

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


@pytest.mark.parametrize("novel", [[20, 20, 30, 30], [35, 10, 95, 60]], ids=["whole", "a fifth"])
def test_a_novel_object_that_a_base_patch_brings_along_is_no_background(tmp_path, novel):
    scenes = {key: [("base", [10, 10, 50, 50]), ("novel", novel)] for key in range(4)}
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


def pasted_samples(data, visits=12):
    opened = data.pipeline.entries["train"]["e"]
    return [opened.producer.plan(opened.dataset.visit(0, visit)).visit.sample for visit in range(visits)]


def test_a_patch_denies_no_category_that_its_own_entry_does_not_label(tmp_path):
    full = coco(tmp_path, {1: [("man", [0, 0, 10, 10]), ("tie", [20, 0, 30, 10])]}, "full", SIZE)
    men = coco(tmp_path, {1: [("man", [0, 0, 20, 20])]}, "men", SIZE)
    samples = pasted_samples(module(train={"e": boxes_entry(full), "men": boxes_entry(men)}))
    for sample in samples:
        foreign = [patch.place for patch in sample.pasted if patch.image.name == "men1.png"]
        assert list(sample.unlisted) == [Object("tie", place) for place in foreign]
    assert any(sample.unlisted for sample in samples)


def test_a_patch_from_within_a_crowd_leaves_the_list_open(tmp_path):
    entry = coco(tmp_path, {1: [], 2: [("man", [0, 0, 20, 20]), ("man", [0, 0, *SIZE], {"iscrowd": 1})]}, size=SIZE)
    samples = pasted_samples(module(train={"e": entry | {"task": "detection", "augment": {"paste": 1}}}))
    assert {(len(sample.pasted), *sample.checked_for(["man"])) for sample in samples} == {(0, "man"), (1,)}


def test_neither_a_label_of_a_whole_image_nor_an_unreadable_image_is_pasted(tmp_path):
    scenes = {1: [], 2: [("cat", [0, 0, *SIZE])], 3: [("cat", [0, 0, 20, 20])], 4: [("cat", [0, 0, 20, 20])]}
    data = module(train={"e": boxes_entry(coco(tmp_path, scenes, size=SIZE))})
    (tmp_path / "instances4.png").write_bytes(b"broken")
    assert {patch.image.name for sample in pasted_samples(data, 30) for patch in sample.pasted} == {"instances3.png"}


def test_an_oriented_box_stays_on_its_patch(tmp_path):
    picture(tmp_path / "images/a.png", SIZE)
    (tmp_path / "labelTxt").mkdir()
    (tmp_path / "labelTxt/a.txt").write_text("-15 40 10 15 35 40 10 65 ship 0\n60 20 70 10 80 20 70 30 ship 0\n")
    samples = pasted_samples(module(train={"e": {"path": tmp_path, "task": "detection", "augment": {"paste": 3}}}))
    for sample in samples:
        assert np.allclose([hull(item.quad) for item in sample.objects[2:]], [patch.place for patch in sample.pasted])
    assert any(sample.pasted for sample in samples)


def test_a_coarse_window_gets_no_object_that_it_leaves_to_the_finer_ones(tmp_path):
    entry = coco(tmp_path, {1: [("small", [0, 0, 9, 9]), ("large", [20, 0, 50, 30])]}, size=SIZE)
    samples = pasted_samples(module(train={"e": boxes_entry(entry) | {"slices": 64}}))
    assert {item.category for sample in samples for item in sample.objects} == {"large"}
    assert any(sample.pasted for sample in samples)


def test_evaluation_gets_no_patches(tmp_path):
    entry = boxes_entry(painted(tmp_path, {1: [("red", [10, 10, 40, 30])]}, lambda key, name: (255, 0, 0)))
    (batch,) = module(val={"e": entry}).val_dataloader()[0]
    assert batch.boxes[0].tolist() == [[10, 10, 40, 30]]


def test_a_task_whose_answer_a_patch_would_make_untrue_refuses_it(tmp_path):
    Image.new("RGB", SIZE).save(tmp_path / "a.png")
    (tmp_path / "captions.jsonl").write_text(json.dumps({"image": "a.png", "caption": "Nothing."}))
    with pytest.raises(ConfigError, match=r"train\.e: augment\.paste is for tasks that find objects"):
        module(train={"e": {"path": tmp_path / "captions.jsonl", "augment": {"paste": 2}}})
