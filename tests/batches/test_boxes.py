import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lit_mm import BoxBatch
from tests.support import batches, coco, module

SCENES = {
    1: [("cat", [4, 4, 24, 20]), ("dog", [30, 10, 60, 44])],
    2: [("dog", [2, 2, 20, 20]), ("dog", [30, 20, 62, 46], {"iscrowd": 1})],
    3: [],
}


def entry_of(folder, scenes=SCENES, name="instances", **options):
    return {**coco(folder, scenes, name), "task": {"name": "boxes", "size": 96, **options}}


def scores(data, said):
    metrics = data.metrics("e", "val")
    for batch in data.val_dataloader()[0]:
        metrics.update(said(batch), batch.targets)
    return {name: float(value) for name, value in metrics.compute().items()}


def test_a_batch_holds_the_boxes_in_pixels_of_its_images(tmp_path):
    (batch,) = module(val={"e": entry_of(tmp_path)}, processor=None).val_dataloader()[0]
    assert isinstance(batch, BoxBatch) and batch.images.shape == (3, 3, 96, 128) and batch.mask.all()
    assert batch.boxes[0].tolist() == [[8, 8, 48, 40], [60, 20, 120, 88]] and batch.boxes[2].shape == (0, 4)
    assert [labels.tolist() for labels in batch.labels] == [[0, 1], [1, 1], []] and batch.classes == ["cat", "dog"]
    assert batch.crowd[1].tolist() == [False, True] and batch.ignored[1].tolist() == [[60, 40, 124, 92]]
    assert batch.original_sizes == [(64, 48)] * 3 and batch.checked.all()


@pytest.mark.parametrize("seed", range(4))
def test_boxes_stay_on_their_objects_under_augmentation_and_padding(tmp_path, seed):
    rng, scenes = random.Random(seed), {}
    for key in range(4):
        size = rng.randint(60, 200), rng.randint(60, 200)
        box = [size[0] // 3, size[1] // 4, size[0] * 2 // 3, size[1] * 3 // 4]
        image, scenes[key] = Image.new("RGB", size, (0, 0, 200 - key)), [("block", box)]
        ImageDraw.Draw(image).rectangle([box[0], box[1], box[2] - 1, box[3] - 1], "red")
        image.save(tmp_path / f"instances{key}.png")
    entry = entry_of(tmp_path, scenes) | {"augment": [{"name": "crop", "scale": [0.6, 1]}, "flip"]}
    (batch,) = batches(module(train={"e": entry}, seed=seed), 1)
    for image, mask, (box,), size in zip(batch.images, batch.mask, batch.boxes, batch.sizes, strict=True):
        rows, columns = torch.where(image[0] > 0.5)
        assert torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).sub(box).abs().max() <= 1.5
        assert mask.sum() == size[0] * size[1] and not image[:, ~mask].any()


@pytest.mark.parametrize("square", [False, True])
def test_the_true_boxes_score_one(tmp_path, square):
    data = module(val={"e": entry_of(tmp_path, square=square)})
    assert min(scores(data, lambda batch: batch.predictions(batch.boxes, batch.labels)).values()) == pytest.approx(1)


def test_scores_equal_those_of_pycocotools(tmp_path):
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 25, (12, 3, 2)).tolist()
    scenes = {n: [("ab"[x % 2], [x, y, x + 20, y + 15]) for x, y in own] for n, own in enumerate(corners)}
    entry, results = entry_of(tmp_path, scenes), []

    def noisy(batch):
        boxes = [own + torch.tensor(rng.normal(0, 4, (3, 4))) for own in batch.boxes]
        confidences = [torch.tensor(rng.random(3)) for _ in boxes]
        for (key,), *own in zip(batch.keys, boxes, batch.labels, confidences, strict=True):
            for (x0, y0, x1, y1), label, score in zip(*(part.tolist() for part in own), strict=True):
                box = [x0 / 2, y0 / 2, (x1 - x0) / 2, (y1 - y0) / 2]
                results.append({"image_id": int(key[2:]), "category_id": label, "bbox": box, "score": score})
        return batch.predictions(boxes, batch.labels, confidences)

    ours, truth = scores(module(val={"e": entry}), noisy), COCO()
    truth.dataset = {"info": {}, **json.loads((tmp_path / "instances.json").read_text())}
    for number, item in enumerate(truth.dataset["annotations"], 1):
        item.update(id=number, iscrowd=0, area=300)
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert 0.1 < ours["map"] < 0.9 and [ours["map"], ours["map_50"]] == pytest.approx(theirs.stats[:2], abs=1e-6)


def test_class_numbers_are_those_of_training_in_every_entry(tmp_path):
    val = entry_of(tmp_path, {7: [("ant", [1, 1, 9, 9]), ("dog", [9, 9, 30, 30])]}, "val")
    (batch,) = module(train={"e": entry_of(tmp_path)}, val={"e": val}).val_dataloader()[0]
    assert batch.classes == ["cat", "dog", "ant"] and batch.labels[0].tolist() == [2, 1]
    assert batch.checked.tolist() == [[False, True, True]]


@pytest.mark.parametrize("phase", ["base", "novel"])
def test_what_a_phase_hides_is_ignored_and_is_no_label(tmp_path, phase):
    scenes = {key: SCENES[1] for key in range(2)}
    fewshot = {"phase": phase, "novel": ["cat"], "k_shot": 1}
    (batch,) = batches(module(train={"e": entry_of(tmp_path, scenes)}, fewshot=fewshot, batch_size=1), 1)
    cat, dog = [[8, 8, 48, 40]], [[60, 20, 120, 88]]
    assert (batch.boxes[0].tolist(), batch.ignored[0].tolist()) == ((dog, cat) if phase == "base" else (cat, dog))


def test_a_resumed_stream_gives_the_same_boxes(tmp_path):
    options = {"train": {"e": entry_of(tmp_path) | {"augment": True}}, "batch_size": 2}
    first = module(**options)
    batches(first, 2)
    resumed = module(**options)
    resumed.load_state_dict(first.state_dict())
    for ours, theirs in zip(batches(first, 3), batches(resumed, 3), strict=True):
        assert torch.equal(ours.pixels, theirs.pixels) and all(map(torch.equal, ours.boxes, theirs.boxes))
