import json

import numpy as np
import pytest
from PIL import Image
from torchmetrics.functional.text import char_error_rate, word_error_rate

from lit_mm import ModelSpec
from lit_mm.errors import ConfigError
from lit_mm.metrics import build_metrics
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.metrics.reading import CharacterErrorRate, FieldF1, WordErrorRate
from lit_mm.results import Prediction, Target
from lit_mm.samples import Answer, Object
from tests.support import module, perfect

COCO = "coco/annotations/instances_val2017.json"


def scores_of_the_truth(entry, **options):
    data = module(test={"e": entry}, processor=ModelSpec(template="plain", image_size=896), max_length=8192, **options)
    metrics = data.metrics("e")
    for batch in data.test_dataloader()[0]:
        metrics.update(perfect(data, batch), batch.targets)
        assert all(
            length - start <= data.generation_options("e")["max_new_tokens"]
            for (length,), (start,) in zip(batch.lengths, batch.prompt_len, strict=True)
        )
    return {name: float(value) for name, value in metrics.compute().items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the codec added")
@pytest.mark.parametrize("codec", ["plain", "thousandths", "pixels", "bins"])
def test_true_boxes_written_as_text_score_at_least_095(data, codec):
    scores = scores_of_the_truth({"path": data / COCO}, codec=codec)
    print(codec, scores)
    assert scores["map"] >= 0.95


@pytest.mark.parametrize(
    ("path", "task", "expected"),
    [
        (COCO, "rec", {"iou_accuracy": 1}),
        (COCO, "reg", {"exact_match": 1}),
        ("sroie", "ocr", {"cer": 0, "wer": 0}),
        ("sroie", "extract", {"field_f1": 1, "field_f1/total": 1, "valid_json": 1}),
    ],
)
def test_true_answers_score_perfectly(data, path, task, expected):
    assert expected.items() <= scores_of_the_truth({"path": data / path, "task": task}).items()


def test_map_of_noisy_predictions_equals_pycocotools(data):
    from pycocotools.coco import COCO as Annotations
    from pycocotools.cocoeval import COCOeval

    truth, rng, metric, results = Annotations(data / COCO), np.random.default_rng(0), MeanAveragePrecision(), []
    for batch in module(test={"e": {"path": data / COCO}}, max_length=8192).test_dataloader()[0]:
        for target in batch.targets:
            said = []
            for item in (item for item in target.objects for _ in range(rng.integers(3))):
                x, y, w, h = np.abs(
                    rng.normal([*item.box[:2], item.box[2] - item.box[0], item.box[3] - item.box[1]], 4)
                )
                name = item.category if rng.random() < 0.8 else "person"
                said.append(Object(name, (x, y, x + w, y + h)))
                results.append(
                    {
                        "image_id": int(target.key[2:]),
                        "category_id": truth.getCatIds([name])[0],
                        "bbox": [x, y, w, h],
                        "score": 1.0,
                    }
                )
            metric.update([Prediction("", tuple(said))], [target])
    oracle = COCOeval(truth, truth.loadRes(results), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert 0.05 < oracle.stats[0] < 0.6
    expected = {"map": oracle.stats[0], "map_50": oracle.stats[1]}
    for at, category in enumerate(truth.loadCats(oracle.params.catIds)):
        if (precision := oracle.eval["precision"][:, :, at, 0, -1]).min() >= 0:
            expected |= {f"map/{category['name']}": precision.mean(), f"map_50/{category['name']}": precision[0].mean()}
    assert len(expected) > 40
    assert {name: float(value) for name, value in metric.compute().items()} == pytest.approx(expected, abs=1e-6)


def test_a_difficult_object_is_neither_missed_nor_punished_and_sides_are_scored_apart():
    hard, cat, dog = (
        Object("cat", (0, 0, 9, 9), difficult=True),
        Object("cat", (20, 20, 30, 30)),
        Object("dog", (0, 0, 5, 5)),
    )
    for said in ((cat,), (Object("Cat", hard.box), cat)):
        scores = MeanAveragePrecision(novel=["dog"])([Prediction("", said)], [Target("k", objects=(hard, cat, dog))])
        assert [float(scores[name]) for name in ("map", "map/base", "map/novel")] == pytest.approx([0.5, 1, 0])


def test_error_rates_equal_torchmetrics():
    said, truth = ["total 9.00 RM", "", "cash"], ["TOTAL 9.00", "thank you", "cash"]
    targets = [Target("k", answers=(Answer(text),)) for text in truth]
    assert float(CharacterErrorRate()(said, targets)) == pytest.approx(float(char_error_rate(said, truth)))
    assert float(WordErrorRate()(said, targets)) == pytest.approx(float(word_error_rate(said, truth)))


def test_field_f1_counts_pairs_also_in_broken_json():
    targets = [Target(key, answers=(Answer(json.dumps({"date": "1", "total": "9"})),)) for key in "ab"]
    scores = FieldF1()(['Sure: {"date": "1", "total": "8", "x": "y"}', '{"date": "1", "tot'], targets)
    assert {name: float(value) for name, value in scores.items()} == {
        "field_f1": 0.5,
        "valid_json": 0,
        "field_f1/date": 1,
        "field_f1/total": 0,
    }


@pytest.mark.parametrize(
    ("said", "valid"),
    [
        *((said, 1) for said in ('{"a": "1"}', ' {"a": 1}\n', '```json\n{"a": "1"}\n```', '[{"a": "1"}]')),
        *((said, 0) for said in ('{"a": "1"', '{"a": "1",}', '{"a": "1"}}', 'Here: {"a": "1"}')),
    ],
)
def test_only_an_answer_that_is_json_as_a_whole_is_valid(said, valid):
    scores = FieldF1()([said], [Target("k", answers=(Answer('{"a": "1"}'),))])
    assert (scores["field_f1"], scores["valid_json"]) == (1, valid)


def test_a_box_in_a_region_that_nobody_annotated_is_not_punished(tmp_path):
    for folder in ("image_2", "label_2"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (100, 50)).save(tmp_path / "image_2/000000.png")
    rows = [f"{name} 0 0 0 {box} 1 1 1 0 0 0 0" for name, box in (("Car", "0 0 20 20"), ("DontCare", "50 0 90 40"))]
    (tmp_path / "label_2/000000.txt").write_text("\n".join(rows))
    (target,) = next(iter(module(test={"e": tmp_path}).test_dataloader()[0])).targets
    scores = {}
    for where, box in {"inside": (55, 5, 70, 20), "outside": (25, 25, 45, 45)}.items():
        metric = MeanAveragePrecision()
        metric.update([Prediction("", (Object("Car", box), Object("Car", (0, 0, 20, 20))))], [target])
        scores[where] = float(metric.compute()["map"])
    assert scores == pytest.approx({"inside": 1, "outside": 0.5})


def test_all_boxes_of_a_dense_image_count_unless_cocos_cap_is_asked_for():
    cells = tuple(Object("cell", (10 * n, 0, 10 * n + 8, 8)) for n in range(200))

    def score(spec, count=200):
        return float(build_metrics([spec])([Prediction("", cells[:count])], [Target("k", objects=cells)])["map"])

    assert score("map") == pytest.approx(1)
    assert score({"name": "map", "max_boxes": 100}) == score("map", count=100) == pytest.approx(51 / 101)
    with pytest.raises(ConfigError, match="max_boxes"):
        score({"name": "map", "max_boxes": 0})


def test_a_region_that_nobody_annotated_excuses_boxes_of_any_category():
    cat, dog, region = (
        Object("cat", (0, 0, 9, 9)),
        Object("dog", (0, 0, 9, 9)),
        Object("", (20, 20, 99, 99), crowd=True),
    )
    targets = [Target("a", objects=(region, cat)), Target("b", objects=(dog,))]
    for box, expected in (((30, 30, 40, 40), 1), ((10, 0, 19, 9), 0.75)):
        said = [Prediction("", (Object("dog", box), cat)), Prediction("", (dog,))]
        assert float(MeanAveragePrecision()(said, targets)["map"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("said", "truth"),
    [("{}", {}), ('{"a": 5.0}', {"a": 5}), ('Here: [{"a": 1}, {"a": 2}]', [{"a": 1}, {"a": 2}])],
)
def test_a_right_document_scores_1_however_it_is_written(said, truth):
    assert FieldF1()([said], [Target("k", answers=(Answer(json.dumps(truth)),))])["field_f1"] == 1


TEA, BUN = {"name": "tea", "price": "2"}, {"name": "bun", "price": "3"}


@pytest.mark.parametrize(
    ("said", "truth", "score"),
    [
        ([BUN, TEA], [TEA, BUN], 1),
        (TEA, [TEA], 1),
        ([TEA | {"price": "3"}, BUN | {"price": "2"}], [TEA, BUN], 1 / 2),
        ([BUN], [TEA, BUN], 2 / 3),
        ([TEA, TEA], [TEA], 2 / 3),
        ([], [TEA], 0),
        ([TEA], [], 0),
    ],
)
def test_line_items_count_in_any_order_and_a_value_only_in_its_own_item(said, truth, score):
    target = Target("k", answers=(Answer(json.dumps({"items": truth})),))
    assert FieldF1()([json.dumps({"items": said})], [target])["field_f1"] == pytest.approx(score)
