"""The scores and intervals of a comparison, against the metrics themselves and against scipy."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.compare import coverage, detections, questions, rare_changes, target, texts, write_runs
from lit_mm.metrics import build_metrics
from lit_mm.results import Prediction
from lit_mm.samples import corners
from lit_mm.tools.compare.comparison import compare
from lit_mm.tools.compare.intervals import Draws
from lit_mm.tools.compare.lines import paired, read_lines
from lit_mm.tools.compare.scores import drawn_scores
from tests.support import jsonl


def documents(rng, count):
    def fields(share):
        return json.dumps({name: "x" if rng.random() < share else "y" for name in "abc"[: rng.integers(1, 4)]})

    return [
        (target(n, n, fields(1)), Prediction(fields(0.6)[: rng.choice([99, -1])]), Prediction(fields(0.8)))
        for n in range(count)
    ]


def with_an_empty_truth(rng, count):
    return [*texts(rng, count - 1), (target(count, count, " "), Prediction("ghost"), Prediction(""))]


def unnamed_and_oriented(rng, count):
    """The answers name no category, and the true corners are a diamond in the box."""

    def diamond(item, category):
        x0, y0, x1, y1 = item.box
        x, y = round((x0 + x1) / 2, 2), round((y0 + y1) / 2, 2)
        return replace(item, category=category, quad=(x, y0, x1, y, x, y1, x0, y) if x0 > 100 else corners(item.box))

    return [
        (
            replace(
                one, objects=tuple(diamond(o, "Kind 0") for o in one.objects), categories=("Kind 0",), oriented=True
            ),
            *(replace(said, objects=tuple(replace(o, category="") for o in said.objects)) for said in sides),
        )
        for one, *sides in detections(rng, count, categories=1)
    ]


def by_metrics(answered, side, metrics, novel=()):
    built = build_metrics(metrics, novel)
    built.update([row[side] for row in answered], [row[0] for row in answered])
    return {name: float(value) for name, value in built.compute().items()}


def compared(folder, answered, metrics, novel=()):
    write_runs(folder, answered, metrics, novel)
    return {one.score: one for one in compare(folder / "a", folder / "b").differences}


def pairs_in(folder):
    return paired(*(read_lines(folder / name / "predictions/e.jsonl") for name in "ab"))[0]


@pytest.mark.parametrize(
    ("make", "metrics"),
    [
        (questions, ["accuracy", "anls"]),
        (with_an_empty_truth, ["cer", "wer"]),
        (texts, ["bleu4", "cider", "rouge_l"]),
        (documents, ["field_f1"]),
        (detections, ["map"]),
        (detections, [{"name": "map", "max_boxes": 1, "confidences": False}]),
        (unnamed_and_oriented, ["map"]),
    ],
)
def test_every_score_is_the_metrics_own(tmp_path, make, metrics):
    answered = make(np.random.default_rng(0), 15)
    found = compared(tmp_path, answered, metrics, novel=["kind 1"])
    tokens = sum(1 + at % 3 for at in range(len(answered)))
    assert found.pop("loss").first == pytest.approx(sum(len(row[1].text) for row in answered) / tokens, abs=1e-4)
    assert {name: one.first for name, one in found.items()} == pytest.approx(
        by_metrics(answered, 1, metrics, ["kind 1"]), abs=1e-5
    )
    assert {name: one.second for name, one in found.items()} == pytest.approx(
        by_metrics(answered, 2, metrics, ["kind 1"]), abs=1e-5
    )


@pytest.mark.parametrize(
    ("make", "metric"), [(texts, "cer"), (texts, "bleu4"), (documents, "field_f1"), (detections, "map")]
)
def test_a_draw_is_scored_as_the_entry_of_the_drawn_images_would_be(tmp_path, make, metric):
    answered = make(np.random.default_rng(1), 6)
    write_runs(tmp_path, answered, [metric])
    lines = [line for line, _ in pairs_in(tmp_path)]
    draws = Draws.of([line.image for line in lines])
    found = drawn_scores(lines, [metric], draws, lines[0].scoring.get("map"))[metric].values
    for draw in (1, 2, 3, 4, 1000):
        drawn = [
            row for row, unit in zip(answered, draws.units, strict=True) for _ in range(int(draws.counts[draw, unit]))
        ]
        assert found[draw] == pytest.approx(by_metrics(drawn, 1, [metric])[metric], abs=1e-5)


@pytest.mark.parametrize("count", [5, 60, 2100])
def test_a_mean_has_the_interval_of_the_paired_t_test(tmp_path, count):
    answered = texts(np.random.default_rng(2), count)
    low, high = compared(tmp_path, answered, ["rouge_l"])["rouge_l"].interval
    a, b = ([line["scores"]["rouge_l"] for line in jsonl(tmp_path / name / "predictions/e.jsonl")] for name in "ab")
    expected = stats.ttest_rel(b, a).confidence_interval()
    assert (low, high) == pytest.approx(expected, abs=0.03 * (expected.high - expected.low))


def test_an_error_rate_has_the_interval_of_scipys_paired_bootstrap(tmp_path):
    answered = texts(np.random.default_rng(3), 200)
    low, high = compared(tmp_path, answered, ["cer"])["cer"].interval
    lengths = np.array([len(row[0].answers[0].text) for row in answered])
    edits = [[by_metrics([row], side, ["cer"])["cer"] for row in answered] * lengths for side in (1, 2)]

    def difference(a, b, length, axis):
        return (b.sum(axis) - a.sum(axis)) / length.sum(axis)

    expected = stats.bootstrap((*edits, lengths), difference, paired=True, rng=0).confidence_interval
    assert (low, high) == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))


def test_questions_about_one_image_count_as_one_observation(tmp_path):
    once = texts(np.random.default_rng(4), 30)
    repeated = [(replace(one, key=f"{one.key}#q{n}"), *said) for one, *said in once for n in range(9)]
    intervals = [compared(tmp_path, answered, ["rouge_l"])["rouge_l"].interval for answered in (once, repeated)]
    assert intervals[1] == pytest.approx(intervals[0], abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "score", "images", "trials", "least", "most"),
    [
        (questions, "accuracy", 30, 500, 0.93, 0.99),
        (rare_changes, "accuracy", 100, 500, 0.93, 1),
        (texts, "cer", 30, 500, 0.92, 0.98),
        (detections, "map", 15, 60, 0.88, 1),
    ],
)
def test_the_interval_holds_the_true_difference_about_95_times_in_100(
    tmp_path, make, score, images, trials, least, most
):
    write_runs(tmp_path, make(np.random.default_rng(5), 300), [score])
    assert least <= coverage(pairs_in(tmp_path), score, images, trials) <= most


def test_three_mended_answers_prove_nothing_and_one_image_has_no_interval(tmp_path):
    mended = [(target(n, n, "yes"), Prediction("no"), Prediction("yes")) for n in range(12)]
    assert [compared(tmp_path, mended[:n], ["accuracy"])["accuracy"].verdict for n in (3, 12)] == ["", "better"]
    assert compared(tmp_path, mended[:1], ["accuracy"])["accuracy"].interval is None


def test_each_group_is_scored_on_its_own_samples(tmp_path):
    answered = [
        (replace(one, groups=("ab"[n % 2],)), *said)
        for n, (one, *said) in enumerate(texts(np.random.default_rng(6), 20))
    ]
    found = compared(tmp_path, answered, ["cider", "cer"])
    expected = by_metrics(answered[1::2], 2, ["cider", "cer"])
    assert {name: found[f"{name}/b"].second for name in expected} == pytest.approx(expected, abs=1e-5)
