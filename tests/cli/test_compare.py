"""`lit-mm compare`, on made-up answers and on one real run."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.compare import detections, target, write_runs
from lit_mm.results import Prediction
from tests.support import captions, command, jsonl, picture, refusal, train
from tests.tools.review.test_page import MARKUP, Page

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
SAID = [("cat", "cat"), ("cot", "cat"), ("cat", MARKUP), ("dog", "cat"), ("x", "x")]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_runs(
        tmp_path, [(target(n, n, "cat"), *map(Prediction, said)) for n, said in enumerate(SAID)], ["cer", "exact_match"]
    )
    return tmp_path


def compared(*arguments):
    printed = command("compare", *arguments, "--json", "found.json")
    with open("found.json", encoding="utf-8") as file:
        found = json.load(file)
    return (
        {one["score"]: one for one in found["scores"]},
        [(one["key"], one["verdict"]) for one in found["samples"]],
        printed,
    )


def edit(run, change):
    file = run / "predictions/e.jsonl"
    file.write_text("".join(json.dumps(line) + "\n" for line in change(jsonl(file))))


def test_samples_get_better_and_worse_by_the_chosen_score_and_swapped_runs_mirror_the_result(runs):
    scores, samples, printed = compared("a", "b", "--by", "cer")
    assert samples == [("e/3", "better"), ("e/2", "worse"), ("e/1", "better")] and "2 better, 1 worse" in printed
    assert (scores["exact_match"]["a"], scores["exact_match"]["b"]) == (0.4, 0.6)
    mirrored, samples, _ = compared("b/predictions/e.jsonl", "a/predictions/e.jsonl")
    assert mirrored["cer"]["interval"] == [-end for end in scores["cer"]["interval"][::-1]]
    assert sorted(samples) == [("e/1", "worse"), ("e/2", "better"), ("e/3", "worse")]


def test_runs_with_other_samples_are_compared_on_those_that_they_share(runs):
    bad = {"key": "e/0", "prediction": None, "error": "damaged"}
    edit(runs / "a", lambda lines: [{**line, "image": f"/moved/{line['image']}"} for line in lines[::-1]])
    edit(
        runs / "b",
        lambda lines: [
            bad,
            lines[1],
            lines[2] | {"answers": ["cow"]},
            lines[3] | {"image": "9.jpg"},
            lines[4],
            lines[4] | {"key": "e/5"},
        ],
    )
    scores, _, printed = compared("a", "b")
    assert (scores["exact_match"]["a"], scores["exact_match"]["b"]) == (0, 0.5) and "2 shared samples" in printed
    assert "Left out: 1 only in A, 1 only in B, 1 with another truth, 1 with another image." in printed


def test_losses_over_other_tokens_are_not_compared_and_a_lost_one_has_no_interval(runs):
    edit(runs / "b", lambda lines: [line | {"loss": None} for line in lines])
    lost = compared("a", "b", "--by", "loss")[0]["loss"]
    assert (lost["b"], lost["interval"], lost["verdict"]) == (None, None, "")
    edit(runs / "b", lambda lines: [line | {"scoring": line["scoring"] | {"loss": {"weight": 9}}} for line in lines])
    scores, _, printed = compared("a", "b")
    assert "loss" not in scores and "different tokens" in printed


def test_what_cannot_be_compared_is_refused_with_the_cause(runs, capsys):
    assert "c is no folder" in refusal(capsys, "compare", "a", "c")
    assert "has no predictions/" in refusal(capsys, "compare", "a", ".")
    assert "Did you mean 'test.e'" in refusal(capsys, "compare", "a", "b", "--entry", "test.f")
    assert "Did you mean 'cer'" in refusal(capsys, "compare", "a", "b", "--by", "cerr")
    edit(runs / "b", lambda lines: [line | {"answers": ["cow"]} for line in lines])
    assert "no scored sample in common (5 with another truth)" in refusal(capsys, "compare", "a", "b")
    edit(runs / "b", lambda lines: [lines[0], {"key": "e/1", "loss": 1.0}])
    assert "e.jsonl, line 2: it is damaged, or of an earlier release" in refusal(capsys, "compare", "a", "b")
    (runs / "b/predictions/e.jsonl").rename(runs / "b/predictions/f.jsonl")
    assert "a has test.e, and b has test.f" in refusal(capsys, "compare", "a", "b")


@pytest.mark.parametrize("flag", ["--json", "--out"])
def test_only_its_own_files_are_replaced(runs, flag, capsys):
    for _ in range(2):
        command("compare", "a", "b", flag, "own")
    for content in ("<!doctype html><title>Mine</title>", '{"version": 1, "run": "a"}'):
        (runs / "mine").write_text(content)
        assert "did not write it" in refusal(capsys, "compare", "a", "b", flag, "mine")
        assert (runs / "mine").read_text() == content


def test_the_page_shows_both_answers_and_fits_a_phone(runs, browser):
    command("compare", "a", "b", "--by", "cer")
    page = Page(browser, runs / "b/compare.a.html")
    assert page.keys() == ["e/3", "e/2", "e/1"] and page.texts("#differences td")[1:5] == [
        "exact_match",
        "0.400",
        "0.600",
        "+0.200",
    ]
    page.pick("verdict", "worse (1)")
    assert page.texts(".prediction .text") == ["cat", MARKUP] and "exact_match 1 → 0" in page.texts("main .facts span")
    assert page.texts("img, .choice") == [] and page.beyond_a_phone() == []
    with page.on_a_phone():  # Colour alone would not tell everyone.
        assert page.one("#differences td:last-child").text == "unclear"


def test_the_page_draws_each_runs_boxes_on_a_picture_of_its_own(runs, browser):
    [(truth, *_)] = detections(np.random.default_rng(0), 1)
    truth = replace(truth, objects=(replace(truth.objects[0], crowd=False),))
    said = [Prediction("", truth.objects * count, confidences=(0.9, 0.01)[:count]) for count in (0, 2)]
    write_runs(runs, [(truth, *said)], ["map"])
    picture(runs / "0.jpg", (400, 400))
    command("compare", "a", "b")
    page = Page(browser, runs / "b/compare.a.html")
    assert page.each(".both svg", "[...element.querySelectorAll('.shape')].map((shape) => shape.classList[1])") == [
        ["true"],
        ["true", "predicted"],
    ]
    assert page.beyond_a_phone() == [] and browser.get_log("browser") == []


@pytest.mark.slow
def test_one_run_gets_the_commands_that_compare_it_with_its_untrained_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = captions(tmp_path, 12)["path"]
    settings = ("data.holdout=4", "data.max_new_tokens=4", "data.max_tiles=1", "model.image_size=24", "model.width=32")
    metrics = train(tmp_path / "my run", path, *settings, "trainer.max_steps=4", "validate_first=true")
    with pytest.raises(SystemExit):
        command("compare", "my run")
    scoring, comparing = (shlex.split(line) for line in capsys.readouterr().err.splitlines()[-2:])
    command(*scoring[scoring.index("train") :])
    scores = compared(*comparing[-2:])[0]
    for name in ("loss", "cider", "bleu4", "rouge_l"):
        expected = metrics[f"before/captions/{name}"], metrics[f"val/captions/{name}"]
        assert (scores[name]["a"], scores[name]["b"]) == pytest.approx(expected, abs=1e-4)
    assert scores["loss"]["difference"] < 0
