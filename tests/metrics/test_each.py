import numpy as np
import pytest
from torchmetrics import MeanMetric, MetricCollection

from lit_mm.metrics import build_metrics, scores_of_each
from lit_mm.metrics.reading import CharacterErrorRate
from lit_mm.results import Prediction, Target
from lit_mm.samples import Answer, Object


def each(metrics, *pairs):
    targets = [Target(f"a/{n}", answers=(Answer(truth),)) for n, (_, truth) in enumerate(pairs)]
    return scores_of_each(build_metrics(metrics), [Prediction(said) for said, _ in pairs], targets)


def test_each_sample_has_its_own_accuracy_and_error_rate():
    assert each(["accuracy", "cer"], ("cart", "card"), ("dog", "dog")) == [
        {"accuracy": 0, "cer": 0.25},
        {"accuracy": 1, "cer": 0},
    ]


def test_each_document_has_its_own_field_f1():
    truth = '{"a": "1", "b": "2"}'
    found = each(["field_f1"], ('{"a": "1", "b": "3"', truth), (truth, truth))
    assert found == [{"field_f1": 0.5, "valid_json": 0}, {"field_f1": 1, "valid_json": 1}]


def test_each_captions_cider_is_that_of_cocos_own_code():
    from pycocoevalcap.cider.cider import Cider

    rng = np.random.default_rng(0)
    pairs = [[" ".join(rng.choice(list("abcd"), 6)) for _ in range(2)] for _ in range(9)]
    _, theirs = Cider().compute_score(*({n: [pair[side]] for n, pair in enumerate(pairs)} for side in (1, 0)))
    assert [own["cider"] for own in each(["cider"], *pairs)] == pytest.approx(theirs) and theirs.std() > 0


def test_each_image_has_its_own_map_unless_it_has_no_true_box():
    cat, near, dog = Object("cat", (0, 0, 100, 100)), Object("cat", (0, 0, 100, 72)), Object("dog", (0, 0, 9, 9))
    said = [Prediction("", objects) for objects in ((near,), (cat,), ())]
    targets = [Target(f"a/{n}", objects=objects) for n, objects in enumerate(((cat,), (cat, dog), ()))]
    expected = [{"map": 0.5, "map_50": 1}, {"map": 0.5, "map_50": 0.5}, {}]  # An IoU of 0.72 passes 5 of 10 thresholds.
    assert scores_of_each(build_metrics(["map"]), said, targets) == list(map(pytest.approx, expected))


def test_a_metric_that_does_not_score_single_samples_is_left_out():
    assert scores_of_each(MetricCollection({"mine": MeanMetric()}), [Prediction("a")], [Target("a/1")]) == [{}]


def test_a_plain_mean_scores_each_sample_without_tensors_and_one_with_its_own_compute_keeps_that(monkeypatch):
    class Root(CharacterErrorRate):
        def compute(self):
            return super().compute().sqrt()

    metrics = MetricCollection({"cer": CharacterErrorRate(), "root": Root()})
    monkeypatch.setattr(metrics["cer"], "reset", lambda: pytest.fail("This takes longer than the score."))
    targets = [Target("a/1", answers=(Answer(truth),)) for truth in ("card", "")]
    found = scores_of_each(metrics, [Prediction("cart")] * 2, targets)
    assert found == [{"cer": 0.25, "root": 0.5}, {"cer": 4, "root": 2}]
