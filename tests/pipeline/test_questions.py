"""Evaluation asks every question of a sample, where training draws one."""

import pytest

from tests.support import answers, batches, chat, coco, keys_of, module, perfect, picture, write_json

BOXES = [[0, 0, 16, 16], [24, 8, 40, 32], [44, 20, 64, 48]]


def targets_of(data, stage="test"):
    return [target for batch in getattr(data, f"{stage}_dataloader")()[0] for target in batch.targets]


@pytest.fixture
def expressions(tmp_path):
    """90 on 10 images: three for each of three objects."""
    images = {
        image: [
            ("thing", box, {"sentences": [f"thing {image}.{at}.{n}" for n in range(3)]}) for at, box in enumerate(BOXES)
        ]
        for image in range(10)
    }
    return coco(tmp_path, images) | {"task": "rec", "prompt": "{phrase}"}


@pytest.mark.parametrize("stage", ["val", "test", "predict"])
def test_each_of_90_expressions_on_10_images_is_asked_once(expressions, stage):
    targets = targets_of(module(**{stage: {"e": expressions}}), stage)
    assert [(target.key, target.prompt, list(target.objects[0].box)) for target in targets] == [
        (f"e/{image}#q{3 * at + n + 1}", f"thing {image}.{at}.{n}", box)
        for image in range(10)
        for at, box in enumerate(BOXES)
        for n in range(3)
    ]


def test_each_expression_weighs_alike_in_the_score(tmp_path):
    images = {1: [("cat", BOXES[0], {"sentences": ["a", "b", "c"]})], 2: [("cat", BOXES[1], {"sentences": ["d"]})]}
    data = module(test={"e": coco(tmp_path, images) | {"task": "rec"}})
    (batch,) = data.test_dataloader()[0]
    first = perfect(data, batch)[0]
    assert keys_of([batch]) == ["e/1#q1", "e/1#q2", "e/1#q3", "e/2"]
    assert float(data.metrics("e")([first] * 4, batch.targets)["iou_accuracy"]) == 0.75


def test_a_holdout_and_a_limit_count_images_and_training_draws_one_expression(expressions):
    data = module(train={"e": expressions | {"holdout": 2}}, batch_size=4)
    held = [target.key.partition("#") for target in targets_of(data, "val")]
    assert len(held) == 18 and len({key for key, *_ in held}) == 2
    assert len(targets_of(module(test={"e": expressions | {"limit": 1}}))) == 9
    assert not any("#" in key for key in keys_of(batches(data, 2)))


def test_reg_asks_about_each_object_and_takes_any_of_its_phrases(expressions):
    targets = targets_of(module(test={"e": expressions | {"task": "reg", "prompt": "{box}"}}))
    assert [[answer.text for answer in target.answers] for target in targets] == [
        [f"thing {image}.{at}.{n}" for n in range(3)] for image in range(10) for at in range(3)
    ]


@pytest.mark.parametrize(
    ("task", "asked"),
    [
        ({"name": "fewshot_classification"}, [("cat", 0), ("cat", 0), ("dog", 0)]),
        ({"name": "fewshot_detection"}, [("cat", 2), ("dog", 1), ("owl", 0)]),
        ({"name": "fewshot_detection", "absent": 0}, [("cat", 2), ("dog", 1)]),
    ],
)
def test_few_shot_tasks_ask_about_each_object_or_category(tmp_path, task, asked):
    kinds = ["cat", "dog", "owl"]
    train = coco(tmp_path, {n: [(name, [0, 0, 40, 40])] for n, name in enumerate(kinds)}, "train")
    objects = list(zip(["cat", "cat", "dog"], BOXES, strict=True))
    test = coco(tmp_path, dict.fromkeys(range(6), objects), "test", categories=kinds)
    targets = targets_of(module(train={"t": train}, test={"e": test | {"task": task}}, max_tiles=1))
    assert [(*target.categories, len(target.objects)) for target in targets] == asked * 6


def test_a_chat_with_metrics_is_scored_on_each_round_with_the_same_loss_terms(tmp_path):
    picture(tmp_path / "a.png")
    record = chat("<image>One?", "red", "Two?", "green", "<image>Three?", "blue", id="a", images=["a.png"] * 2)
    entry = {"path": write_json(tmp_path / "chats.json", [record])}
    whole, scored = (module(test={"e": entry | more}, max_tiles=1) for more in ({}, {"metrics": ["accuracy"]}))
    assert [target.key for target in targets_of(whole)] == ["e/a"]
    assert [(key, said) for key, _, said in answers(scored, scored.test_dataloader()[0])] == [
        (f"e/a#q{number}", f"{colour}<|im_end|>") for number, colour in enumerate(["red", "green", "blue"], 1)
    ]
    terms = [sum(batch.loss_terms() for batch in data.test_dataloader()[0]) for data in (whole, scored)]
    assert terms[0] == terms[1]


def test_the_key_of_a_question_excludes_its_sample(expressions):
    keys = [target.key for target in targets_of(module(test={"e": expressions | {"exclude": ["e/3#q2", "4#q9"]}}))]
    assert len(keys) == 72 and not any(key.startswith(("e/3#", "e/4#")) for key in keys)


def test_each_pair_of_an_images_captions_is_scored(tmp_path):
    image = picture(tmp_path / "a.png").name
    record = {"id": "a", "image": image, "captions": ["red", "round"], "negative_captions": ["blue", "square"]}
    data = module(test={"e": {"path": write_json(tmp_path / "pairs.json", [record]), "task": "preference"}})
    pairs = [(target.answers[0].text, target.rejected) for target in targets_of(data)]
    assert pairs == [("red", "blue"), ("round", "square")]
