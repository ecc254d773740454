import numpy as np
import pytest

from lit_mm import Pipeline
from lit_mm.fewshot import references
from lit_mm.sources.index.table import Index
from lit_mm.vision import rendering
from lit_mm.vision.geometry import object_view
from tests.support import coco

TASK = {"name": "layout", "size": 16, "instance_size": 8}


def crowded(folder, **options):
    rng = np.random.default_rng(0)
    images = {
        key: [(f"kind {at % 2}", [x, y, x + w, y + h]) for at, (x, y, w, h) in enumerate(boxes.tolist())]
        for key, boxes in enumerate(rng.integers((0, 0, 8, 8), (200, 200, 24, 24), (3, 60, 4)))
    }
    entry = {**coco(folder, images, size=(224, 224)), "task": TASK, "augment": "identity"}
    return Pipeline(train={"a": entry}, batch_size=1, num_workers=0, **options)


def table_of(pipeline):
    return pipeline.entries["train"]["a"].producer.task.references


def test_a_scene_reads_each_crowded_sample_once_and_not_once_per_box(tmp_path, monkeypatch):
    loader, rows, read = crowded(tmp_path, group_by_length=False).train_loader(), [], Index.__getitem__
    monkeypatch.setattr(Index, "__getitem__", lambda index, row: rows.append(row) or read(index, row))
    assert loader.next_batch().valid.sum() == 60 and 3 <= len(rows) <= 4


@pytest.mark.parametrize("room", [1, 1 << 20])
def test_a_draw_is_a_choice_among_the_listed_references_of_other_images(tmp_path, monkeypatch, room):
    table = table_of(crowded(tmp_path))
    with monkeypatch.context() as patched:
        patched.setattr(references, "_CROWDED", 10**9)
        listed = list(table["kind 0"])
    monkeypatch.setattr(references, "_KEPT_BYTES", room)
    for seed, count in enumerate((1, 1, 1, 3, 200)):
        others = [item for item in listed if not item.is_of(listed[seed].image)]
        numbers = np.random.default_rng(seed).choice(len(others), min(count, len(others)), replace=False)
        drawn = table.draw("kind 0", count, np.random.default_rng(seed), listed[seed].image)
        assert drawn == [others[number] for number in numbers]


def test_a_crop_is_as_if_every_hidden_box_were_painted(tmp_path):
    pipeline = crowded(tmp_path, fewshot={"novel": ["kind 1"], "novel_in_base": "black_out"})
    producer = pipeline.entries["train"]["a"].producer
    for reference in table_of(pipeline)["kind 0"][:25]:
        view = object_view(reference.image.size, reference.object, (8, 8))
        whole = rendering.render(rendering.load(reference.image, view, reference.hidden), view, (0, 0, 0))
        assert len(reference.hidden) == 30 and np.array_equal(producer._crop(reference), whole)
