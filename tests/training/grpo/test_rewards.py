import random

import numpy as np
import pytest
import torch
from pycocotools import mask
from torchmetrics import Metric

from lit_mm import Pipeline, grpo_inputs
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.metrics import build_metrics
from lit_mm.metrics.boxes import BoxF1, IouAccuracy
from lit_mm.metrics.mean import MeanScore
from lit_mm.results import Prediction, Target
from lit_mm.samples import Object
from tests.support import captions, picture, write_json

COLOURS = "red green blue yellow cyan orange purple grey black white"


class Distance(MeanScore):
    higher_is_better = False

    def score(self, prediction, target):
        return abs(int(prediction.text) - int(target.answers[0].text))


class PlainMetric(Metric):
    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("right", torch.tensor(0.0))

    def update(self, predictions, targets):
        self.right += sum(said.text == true.answers[0].text for said, true in zip(predictions, targets, strict=True))

    def compute(self):
        return self.right


def questions(folder, *records):
    image = picture(folder / "q.png").name
    return str(write_json(folder / "q.jsonl", [{"id": n, "image": image, **one} for n, one in enumerate(records)]))


class Scored:
    def __init__(self, entry):
        self.pipeline = Pipeline(train={"e": entry}, processor="tiny", max_tiles=1, max_length=4096)
        self.inputs = grpo_inputs(self.pipeline)

    def targets(self):
        return self.inputs["train_dataset"][:8]["target"]

    def ids(self, text, finished=True):
        tokenizer = self.pipeline.tokenizer
        return tokenizer.encode(text, add_special_tokens=False) + self.pipeline.chat_format.stop_ids()[:finished]

    def rewards(self, target, text, finished=True):
        ids = [self.ids(text, finished)]
        return {one.__name__: one(completion_ids=ids, target=[target])[0] for one in self.inputs["reward_funcs"]}


@pytest.fixture(params=["vqa", "choice", "ocr", "extract", "rec", "detection"])
def scored(request, demo, tmp_path):
    scenes, signs = {"path": demo / "instances_val.json"}, {"path": demo / "signs/val"}
    choice = {"question": "Which?", "options": ["red", "blue", "green"], "answer": "B"}
    entries = {
        "vqa": {"path": demo / "vqa_val.json", "metrics": ["accuracy", "exact_match", "anls"]},
        "choice": {"path": questions(tmp_path, choice)},
        "ocr": signs | {"task": "ocr"},
        "extract": signs | {"task": "extract"},
        "rec": scenes | {"task": "rec", "metrics": ["iou", "iou_accuracy"]},
        "detection": scenes,
    }
    return Scored(entries[request.param] | {"limit": 8})


def test_the_true_answer_scores_highest_no_trick_gains_and_each_reward_is_its_metrics_value(scored):
    rng = random.Random(0)
    for target in scored.targets():
        truth = target.answers[0].text
        best = scored.rewards(target, truth)
        assert best.pop("readable") == 1 and min(best.values()) > 0.9
        nothing = dict.fromkeys([*best, "readable"], 0)
        assert scored.rewards(target, "") == scored.rewards(target, truth, finished=False) == nothing

        everything = [COLOURS, "A, B, C", "yes no", "A B C", "[0.000, 0.000, 1.000, 1.000]"]
        everything += ["; ".join(f"{name} [0.000, 0.000, 1.000, 1.000]" for name in target.categories)]
        padded = [f"{truth} {truth}", f"{truth}; {truth}", f"{truth} " * 30, f"{truth}; {everything[-1]}"]
        (padded if target.objects else everything).append(f"{COLOURS} {truth}")
        damaged = ["".join(c if rng.random() < 0.9 else rng.choice('019a[{", ') for c in truth) for _ in range(6)]
        for text in everything + padded + damaged:
            found = scored.rewards(target, text)
            said = scored.pipeline.chat_format.read(scored.ids(text), target)
            for name, top in best.items():
                assert 0 <= found[name] <= (1 if text in damaged else top), (name, text)
                if text in everything and name not in ("cer", "wer", "field_f1", "iou_accuracy") and not target.objects:
                    assert found[name] == 0, (name, text)
                if text in everything and target.objects:
                    assert found[name] < 0.25, (name, text)
                if said.text and said.parsed and not said.looped:
                    metric = build_metrics([name])
                    metric.update([said], [target])
                    value = float(metric.compute()[name])
                    assert found[name] == pytest.approx(max(0, 1 - value) if name in ("cer", "wer") else value)
                else:
                    assert found[name] == 0


def test_any_tokens_get_a_reward(scored, recwarn):
    rng, target = np.random.default_rng(0), scored.targets()[0]
    ids = [[*rng.integers(len(scored.pipeline.tokenizer), size=n).tolist(), *scored.ids("")] for n in range(40)]
    recwarn.clear()
    for reward in scored.inputs["reward_funcs"]:
        assert all(0 <= value <= 1 for value in reward(completion_ids=[[], *ids], target=[target] * 41))
    assert not recwarn


def test_box_f1_is_the_best_pairing_by_pycocotools_ious_and_falls_with_each_box_that_is_added():
    from itertools import permutations

    rng = np.random.default_rng(0)
    for _ in range(60):
        corners = rng.uniform(0, 12, (3, 2))
        true = np.hstack([corners, rng.uniform(20, 30, (3, 2))])
        said = true + rng.normal(0, 2, true.shape)
        names = rng.choice(["a", "b"], (2, 3))
        ious = mask.iou(said, true, [0] * 3) * (names[0][:, None] == names[1])
        ious[ious < 0.5] = 0
        ours, theirs = (
            tuple(Object(str(name), (x, y, x + w, y + h)) for name, (x, y, w, h) in zip(own, side, strict=True))
            for own, side in zip(names, (said, true), strict=True)
        )
        target = Target("e/0", objects=theirs, categories=("a", "b"))
        score = BoxF1().score(Prediction("", ours), target)
        assert score == pytest.approx(max(ious[range(3), order].sum() for order in permutations(range(3))) / 3)
        for extra in (*ours, *theirs, Object("a", (0, 0, 200, 200))):
            assert BoxF1().score(Prediction("", (*theirs, extra)), target) == pytest.approx(6 / 7)


def test_a_box_on_a_crowd_or_of_an_unchecked_category_neither_gains_nor_costs():
    cat, crowd = Object("cat", (0, 0, 10, 10)), Object("cat", (20, 20, 90, 90), crowd=True)
    target = Target("e/0", objects=(cat, crowd), categories=("cat", "dog"), checked=("cat",))
    excused = Object("cat", (30, 30, 40, 40)), Object("dog", (0, 0, 5, 5))
    assert [BoxF1().score(Prediction("", said), target) for said in ((cat, *excused), excused, ())] == [1, 0, 0]
    empty = Target("e/0", categories=("cat",))
    assert [BoxF1().score(Prediction("", said), empty) for said in ((), (cat,))] == [1, 0]


def test_more_guesses_at_a_box_do_not_gain_where_its_category_is_unchecked():
    cat = Object("cat", (0, 0, 10, 10))
    target = Target("e/0", objects=(cat,), categories=("cat",), checked=())
    guesses = tuple(Object("cat", (x, 0, x + 10, 10)) for x in (2, 1, 0))
    assert BoxF1().score(Prediction("", guesses[:1]), target) == pytest.approx(2 / 3)
    assert BoxF1().score(Prediction("", guesses), target) == pytest.approx(1 / 2)
    grid = tuple(Object("cat", (x, y, x + 10, y + 10)) for x in range(-21, 20, 5) for y in range(-21, 20, 5))
    assert BoxF1().score(Prediction("", grid), target) < 0.2
    assert BoxF1().score(Prediction("", (cat, Object("cat", (9, 0, 19, 10)))), target) == 1


def test_a_point_is_not_the_answer_that_there_is_no_object():
    assert BoxF1().score(Prediction("", points=((5, 5),)), Target("e/0", categories=("cat",))) == 0


def test_without_a_true_box_no_threshold_makes_a_box_right():
    said = Prediction("", (Object("cat", (0, 0, 10, 10)),))
    assert IouAccuracy(threshold=0).score(said, Target("e/0")) == 0


def test_a_users_metrics_are_rewards_and_what_they_cannot_read_gets_the_lowest(tmp_path):
    path = questions(tmp_path, {"question": "How many?", "answer": "7"})
    scored = Scored({"path": path, "metrics": [Distance(), PlainMetric()]})
    distance, plain, _ = scored.inputs["reward_funcs"]
    columns = {"completion_ids": [scored.ids(text) for text in ("7", "12", "many", "")], "target": scored.targets() * 4}
    with pytest.warns(LitMMWarning, match="raises ValueError"):
        assert distance(**columns) == [1, -4, -4, -4]
    assert plain(**columns) == [1, 0, 0, 0]


def test_in_a_mix_a_reward_is_for_the_entries_that_have_its_metric(tmp_path):
    train = {"q": questions(tmp_path, {"question": "Why?", "answer": "red"}), "c": captions(tmp_path, 1)}
    pipeline = Pipeline(train=train, processor="tiny", max_tiles=1)
    inputs = grpo_inputs(pipeline)
    targets = sorted(inputs["train_dataset"][:]["target"], key=lambda target: target.key)
    ids = [pipeline.tokenizer.encode(one.answers[0].text) + pipeline.chat_format.stop_ids() for one in targets]
    found = {reward.__name__: reward(completion_ids=ids, target=targets) for reward in inputs["reward_funcs"]}
    assert found.pop("bleu4")[1] is None
    assert found == {"accuracy": [None, 1], "rouge_l": [1, None], "readable": [1, 1]}
    with pytest.raises(ConfigError, match=r"train\.c: it has no metric that scores one answer"):
        grpo_inputs(Pipeline(train={"c": train["c"] | {"metrics": ["cider"]}}, processor="tiny"))
