import re

import pytest
import torch

from tests.support import answers, batches, chat, coco, module, picture, write_json

LEFT, RIGHT = [0, 0, 16, 48], [48, 0, 64, 48]
FLIP = [{"name": "flip", "p": 1.0}]
HALF = [{"name": "crop", "size": (24, 48)}]


def rows(entry, count=40, **options):
    data = module(train={"e": entry}, batch_size=count, group_by_length=False, **options)
    return [row[1:] for row in answers(data, batches(data, 1))]


def test_detection_lists_in_reading_order_without_crowds_and_knows_what_is_absent(tmp_path):
    objects = [
        ("dog", [32, 24, 64, 48]),
        ("cat", [32, 0, 64, 24]),
        ("cat", [0, 0, 32, 24]),
        ("bird", LEFT, {"iscrowd": 1}),
    ]
    found = rows(coco(tmp_path, {1: objects}, categories=["bird", "cat", "dog", "fish"]), 100)
    cats, dog = "cat [0.000,0.125,0.500,0.500;0.500,0.125,1.000,0.500]", "dog [0.500,0.500,1.000,0.875]"
    expected = {
        (): f"{cats}\n{dog}",
        ("cat", "dog"): f"{cats}\n{dog}",
        ("bird", "cat", "dog", "fish"): f"{cats}\n{dog}",
        ("cat",): cats,
        ("dog",): dog,
        ("fish",): "There is none.",
    }
    by_question = {
        (tuple(sorted(re.findall(r"\b(?:bird|cat|dog|fish)\b", prompt))), answer) for prompt, answer in found
    }
    assert by_question == {
        (asked, answer + "<|im_end|>" * (0 < len(asked) < 4))  # The crowd leaves a list of all categories open.
        for asked, answer in expected.items()
    }


def test_a_box_cropped_out_of_view_leaves_the_answer(tmp_path):
    entry = {**coco(tmp_path, {1: [("cat", LEFT), ("dog", RIGHT)]}), "augment": HALF, "named": 0}
    assert {answer.split()[0] for _, answer in rows(entry)} == {"cat", "dog", "There"}
    assert not any("cat" in answer and "dog" in answer for _, answer in rows(entry))


@pytest.mark.parametrize("task", ["rec", "reg"])
def test_a_view_that_loses_the_box_of_the_question_is_drawn_again(tmp_path, task):
    found = rows(
        {**coco(tmp_path, {1: [("cat", LEFT)], 2: [("cat", LEFT), ("cat", RIGHT)]}), "augment": HALF, "task": task}
    )
    widths = [
        float(x1) - float(x0) for row in found for x0, x1 in re.findall(r"\[([\d.]+),[\d.]+,([\d.]+),", "".join(row))
    ]
    assert len(widths) == 40 and min(widths) >= 0.3 * 16 / 48 - 0.001 and len(set(widths)) > 3


@pytest.mark.parametrize(
    ("phrase", "start"), [("the bright cat", "[0.750"), ("the Left cat", "[0.000"), ("rightmost", "[0.000")]
)
def test_no_flip_when_the_text_speaks_of_sides(tmp_path, phrase, start):
    picture(tmp_path / "a.png", (64, 48))
    path = write_json(tmp_path / "rec.jsonl", [{"img_path": "a.png", "expression": phrase, "bbox": LEFT}])
    assert all(
        phrase in prompt and answer.startswith(start) for prompt, answer in rows({"path": path, "augment": FLIP}, 4)
    )


@pytest.mark.parametrize(
    ("task", "text", "moved"),
    [("caption", "a cat", True), ("ocr", "a cat", False), ("caption", "at [0.1, 0.2, 0.3, 0.4]", False)],
)
def test_pages_and_written_coordinates_are_never_flipped(tmp_path, task, text, moved):
    picture(tmp_path / "a.png", (48, 48))
    entry = {"path": write_json(tmp_path / "c.jsonl", [{"image": "a.png", "caption": text}]), "task": task}
    plain, augmented = (
        batches(module(train={"e": {**entry, "augment": chain}}), 1)[0].images for chain in (None, FLIP)
    )
    assert torch.equal(augmented, plain.flip(-1) if moved else plain)


def test_chat_markers_take_their_boxes_and_points_through_the_geometry(tmp_path):
    picture(tmp_path / "a.png", (64, 64))
    record = chat(
        "<image>What is at <points>?",
        "Two<boxes> and one<boxes>",
        image="a.png",
        boxes=[LEFT, RIGHT],
        points=[[16, 32]],
    )
    record["conversations"][0]["points_seq"], record["conversations"][1]["boxes_seq"] = [[0]], [[1, 0], [0]]
    ((prompt, answer),) = rows({"path": write_json(tmp_path / "s.json", [record]), "augment": FLIP}, 1)
    assert "What is at [0.750,0.500]?" in prompt
    assert answer == "Two[0.000,0.000,0.250,0.750;0.750,0.000,1.000,0.750] and one[0.750,0.000,1.000,0.750]<|im_end|>"


@pytest.mark.filterwarnings("ignore:the codec added")
def test_a_location_token_in_a_category_name_stays_text(tmp_path):
    data = module(train={"e": {**coco(tmp_path, {1: [("<loc0001>", LEFT)]}), "named": 0}}, codec="bins", batch_size=1)
    tokens = data.tokenizer.convert_ids_to_tokens(batches(data, 1)[0].input_ids[0])
    assert sum(token.startswith("<loc") for token in tokens) == 4


def named_in(prompt):
    return re.findall(r"\bkind\d+", prompt)


@pytest.mark.parametrize(("count", "named"), [(5, 5), (201, 0)])
def test_evaluation_names_all_categories_unless_there_are_very_many(tmp_path, count, named):
    kinds = sorted(f"kind{number}" for number in range(count))
    entry = coco(tmp_path, {number: [("kind1", LEFT)] for number in range(12)}, categories=kinds)
    targets = [target for batch in module(test={"e": entry}).test_dataloader()[0] for target in batch.targets]
    assert [named_in(target.prompt) for target in targets] == [kinds[:named]] * 12


@pytest.mark.parametrize(
    ("options", "counts"), [({}, {0, 1, 5}), ({"prompt": "detect {categories}"}, {1, 5}), ({"name_all": False}, {0, 1})]
)
def test_training_also_asks_what_evaluation_asks(tmp_path, options, counts):
    entry = coco(tmp_path, {1: [("kind1", LEFT)]}, categories=[f"kind{number}" for number in range(5)])
    assert {len(named_in(prompt)) for prompt, _ in rows(entry | options)} == counts
