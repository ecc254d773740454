"""Every label of a train sample is scored, under an untrained model."""

import math

import pytest
import torch
from PIL import Image

from lit_mm import Pipeline
from lit_mm.conversation import Picture
from lit_mm.demo.model import tiny_model
from lit_mm.tools.review.entries import caveats, review_entry
from lit_mm.tools.review.records import ReviewedEntry, ReviewedSample, ShownBox
from tests.support import coco, picture, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
OBJECTS = [("dog", [34, 26, 60, 46]), ("cat", [2, 2, 30, 24]), ("cat", [30, 4, 62, 25])]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return tiny_model().eval()


def reviewed(model, entry, **options):
    pipeline = Pipeline(train={"a": entry}, processor="tiny", max_tiles=1, **options)
    return review_entry(model, pipeline, "train", "a", most_generated=0)


def texts(sample):
    return ["".join(token.text for token in answer.tokens[:-1]) for answer in sample.answers]


@pytest.mark.parametrize("codec", ["plain", "pixels", "thousandths"])
@pytest.mark.parametrize("task", ["detection", {"name": "fewshot_detection", "absent": 0.8}])
def test_every_box_gets_a_suspicion_whatever_the_codec(model, tmp_path, task, codec):
    entry = coco(tmp_path, {0: OBJECTS, 1: OBJECTS, 2: [("cow", [2, 2, 40, 40])]})
    samples = {sample.key: sample for sample in reviewed(model, {**entry, "task": task}, codec=codec)[0].samples}
    boxes = samples["a/0"].true_boxes
    assert [(box.category, list(box.box)) for box in boxes] == OBJECTS and [box.number for box in boxes] == [0, 1, 2]
    assert all(0 < box.suspicion <= samples["a/0"].badness for box in boxes)


def test_augmentation_and_the_runs_seed_change_nothing(model, tmp_path):
    entry = coco(tmp_path, {0: OBJECTS, 1: OBJECTS[:1]})
    assert reviewed(model, {**entry, "augment": True}, seed=3) == reviewed(model, entry)


def test_boxes_are_in_the_upright_image(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # A quarter turn clockwise makes it upright.
    Image.new("RGB", (64, 48)).save(tmp_path / "turned.jpg", exif=exif)
    content = {
        "images": [{"id": 0, "file_name": "turned.jpg", "width": 64, "height": 48}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 20, 10]}],
        "categories": [{"id": 0, "name": "cat"}],
    }
    (sample,) = reviewed(model, {"path": write_json(tmp_path / "instances.json", content)})[0].samples
    assert sample.images[0].size == (48, 64)
    assert [(box.box, box.number) for box in sample.true_boxes] == [(pytest.approx((38, 0, 48, 20)), 0)]


def test_each_distinct_answer_to_a_question_is_scored_once(model, tmp_path):
    record = {"image": picture(tmp_path / "a.png").name, "question": "What?", "answers": ["red", "blue", "red"]}
    (sample,) = reviewed(model, {"path": write_json(tmp_path / "questions.json", [record])})[0].samples
    assert sorted(texts(sample)) == ["blue", "red"]


def test_boxes_that_training_cuts_off_are_judged_too(model, tmp_path):
    many = [("cat", [2, y, 30, y + 8]) for y in range(0, 40, 2)]
    entry, _ = reviewed(model, coco(tmp_path, {0: many}), max_length=128, truncate=True)
    assert [box.suspicion is not None for box in entry.samples[0].true_boxes] == [True] * 20


def test_a_diverged_model_ranks_all_as_worst(tmp_path):
    broken = tiny_model().eval()
    torch.nn.init.constant_(broken.get_output_embeddings().weight, math.nan)
    (sample,) = reviewed(broken, coco(tmp_path, {0: OBJECTS}))[0].samples
    assert sample.badness == math.inf and math.isnan(sample.loss)


def test_the_number_of_crops_does_not_give_away_the_category_of_a_query_that_is_a_shot(tmp_path):
    entry = coco(tmp_path, {n: [(("cat", "dog")[n % 2], [2, 2, 40, 40])] for n in range(8)})
    entry["task"] = {"name": "fewshot_classification", "n_references": "k"}
    fewshot = {"phase": "novel", "novel": ["cat", "dog"], "k_shot": 3}
    pipeline = Pipeline(train={"a": entry}, processor="tiny", max_tiles=1, fewshot=fewshot)
    shots = pipeline.validating_on("a").entry("a", "val")
    assert len(shots.dataset) == 6
    for number in range(6):
        parts = shots.producer.plan(shots.dataset.visit(number)).conversation.turns[0].parts
        *references, query = (part for part in parts if isinstance(part, Picture))
        assert sorted(picture.crop.category for picture in references) == ["cat", "cat", "dog", "dog"]
        assert query.image not in [picture.image for picture in references]


@pytest.mark.parametrize(("task", "is_blind"), [("reg", True), ("fewshot_classification", True), ("rec", False)])
def test_a_task_whose_question_has_the_box_says_that_it_misses_misplaced_boxes(model, tmp_path, task, is_blind):
    _, notes = reviewed(model, {**coco(tmp_path, {0: OBJECTS[:2], 1: OBJECTS[:2]}), "task": task, "metrics": []})
    assert any("misses most misplaced boxes" in note for note in notes) == is_blind


@pytest.mark.parametrize("task", ["detection", "rec", "reg"])
def test_a_model_that_has_not_learnt_the_boxes_says_that_it_cannot_judge(model, tmp_path, task):
    entry, (note, *_) = reviewed(model, {**coco(tmp_path, {0: OBJECTS[:2]}), "task": task})
    assert not entry.can_judge and "cannot judge" in note and "only 0.00" in note


def test_a_tick_on_a_val_split_that_counts_its_ids_anew_excludes_no_train_sample(model, tmp_path):
    for first, split in ((0, "train"), (10, "val")):
        records = [
            {"id": n, "image": picture(tmp_path / f"{first + n}.png", seed=first + n).name, "caption": "A."}
            for n in range(3)
        ]
        write_json(tmp_path / f"{split}.jsonl", records)
    entry, _ = review_entry(model, Pipeline(train={"a": {"path": tmp_path}}, processor="tiny"), "val", "a", 0)
    mended = Pipeline(train={"a": {"path": tmp_path, "exclude": [f"{entry.key_prefix}1"]}}, processor="tiny")
    assert (len(mended.datasets["train"]["a"]), len(mended.datasets["val"]["a"])) == (3, 2)
    assert review_entry(model, mended, "val", "a", 0)[0].excluded == ("val.a/1",)


def test_a_note_says_when_rare_categories_fill_the_top_of_the_ranking():
    def notes(rare):
        """Of 1,000 boxes, the most suspect first."""
        boxes = tuple(ShownBox("rare" if n in rare else "common", (0, 0, 1, 1), suspicion=-n) for n in range(1000))
        samples = (ReviewedSample("a/0", 0, true_boxes=boxes[::-1]),)
        return list(caveats(ReviewedEntry("train", "a", "detection", samples, "suspicion"), task=None))

    (note,) = notes(range(10, 130))
    assert "90 of the 100 most suspect boxes" in note and "only 12% of all boxes (rare)" in note
    assert notes(range(0, 1000, 8)) == notes(range(20)) == notes(range(500)) == []


def test_each_question_of_a_test_sample_has_a_card_with_its_own_box(model, tmp_path):
    objects = [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20])]
    pipeline = Pipeline(test={"e": coco(tmp_path, {7: objects}) | {"task": "rec"}}, processor="tiny", num_workers=0)
    entry, _ = review_entry(model, pipeline, "test", "e", 0)
    assert {sample.key: [(box.category, box.number) for box in sample.true_boxes] for sample in entry.samples} == {
        "e/7#q1": [("cat", 0)],
        "e/7#q2": [("dog", 1)],
    }
