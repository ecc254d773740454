"""An entry's scores by group and by category, in the results and in the printed table."""

import io
import json

import pytest
import rich

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError
from lit_mm.metrics.answers import Accuracy
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.results import Prediction
from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.training.evaluation.outcomes import Outcome
from lit_mm.training.run.summary import show_summary
from tests.support import coco, command, picture, wait_for, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
RICH_BAR = "lightning.pytorch.callbacks.progress.rich_progress"


def table(printed):
    return [line.split() for line in printed.partition("\nResults")[2].partition("\n\n")[0].splitlines()[3:]]


def scored(entry, answer, capsys):
    """The scores of a model that gives `answer(target)`, and the rows of their table."""
    pipeline = Pipeline(test={"e": entry}, processor="tiny", num_workers=0)
    targets = [target for batch in pipeline.eval_loaders("test")["e"] for target in batch.targets]
    outcomes = [Outcome(number, target, prediction=answer(target)) for number, target in enumerate(targets)]
    results = Evaluation(pipeline, "test").scores({"e": outcomes}, "test", "/")
    show_summary(results, pipeline, compose([str(entry["path"]), "mode=test"]).settings, None, None)
    return {name.removeprefix("test/e/"): value for name, value in results.items()}, table(capsys.readouterr().out)


@pytest.fixture
def questions(tmp_path):
    rows = [("yes", "head", "closed"), ("no", "head", "closed"), ("yes", "chest", "closed"), ("left", "chest", "open")]
    image = picture(tmp_path / "a.png").name
    records = [
        {"image": image, "question": f"{number}?", "answer": answer, "organ": organ, "kind": kind}
        for number, (answer, organ, kind) in enumerate(rows)
    ]
    return str(write_json(tmp_path / "questions.json", records))


def test_each_of_several_fields_gives_scores_and_rows_of_its_own(questions, capsys):
    scores, rows = scored({"path": questions, "report_by": ["organ", "kind"]}, lambda _: Prediction("Yes."), capsys)
    assert scores["accuracy/kind=closed"] == pytest.approx(2 / 3) and scores["samples/organ=head"] == 2
    assert rows == [
        ["test.e", "accuracy", "0.500", "4"],
        ["accuracy/kind=closed", "0.667", "3"],
        ["accuracy/kind=open", "0.000", "1"],
        ["accuracy/organ=chest", "0.500", "2"],
        ["accuracy/organ=head", "0.500", "2"],
    ]


def test_one_field_names_its_groups_by_their_values_and_a_misspelt_one_is_refused(questions, capsys):
    scores, _ = scored({"path": questions, "report_by": ["kind"]}, lambda _: Prediction("Left"), capsys)
    assert (scores["accuracy/open"], scores["accuracy/closed"]) == (1, 0)
    with pytest.raises(ConfigError, match="orgna"):
        Pipeline(test={"e": {"path": questions, "report_by": ["kind", "orgna"]}}, processor="tiny")


def test_a_run_writes_and_prints_the_groups_of_typed_fields(questions, tmp_path):
    words = "mode=test", "data.report_by=[organ,kind]", "data.max_new_tokens=1", "data.num_workers=0"
    printed = command("train", questions, *words, "trainer.accelerator=cpu", f"run_dir={tmp_path / 'run'}")
    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    accuracy, loss = (f"{scores[f'test/questions/{name}/kind=open']:.3f}" for name in ("accuracy", "loss"))
    assert ["accuracy/kind=open", accuracy, loss, "1"] in table(printed)


def only_first_box(target):
    return Prediction("", target.objects[:1])


def test_each_category_has_its_ap_under_its_own_spelling(tmp_path, capsys):
    entry = coco(tmp_path, {1: [("RBC", [0, 0, 20, 20]), ("a/b", [30, 0, 50, 20])]}, categories=["RBC", "a/b", "none"])
    scores, rows = scored(entry, only_first_box, capsys)
    assert [scores["map/RBC"], scores["map/a/b"]] == pytest.approx([1, 0])
    assert rows == [
        ["test.e", "map", "0.500", "1"],
        ["map_50", "0.500"],
        ["map_50/a/b", "0.000"],
        ["map_50/RBC", "1.000"],
    ]


def test_a_group_does_not_overwrite_the_category_of_its_name(tmp_path, capsys):
    entry = coco(tmp_path, {1: [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20])]})
    content = json.loads((tmp_path / "instances.json").read_text())
    content["images"][0]["owner_of"] = "cat"
    write_json(tmp_path / "instances.json", content)
    scores, _ = scored(entry | {"report_by": "owner_of"}, only_first_box, capsys)
    assert [scores["map_50/cat"], scores["map_50/owner_of=cat"]] == pytest.approx([1, 0.5])


def test_extraction_reports_its_rate_of_valid_json(data, capsys):
    entry = {"path": data / "sroie", "task": "extract", "limit": 3}
    scores, rows = scored(entry, lambda target: Prediction(target.answers[0].text[:-1]), capsys)
    assert (scores["field_f1"], scores["valid_json"]) == (1, 0) and ["valid_json", "0.000"] in rows


def test_a_bar_moves_below_lightnings_while_a_test_is_scored_and_written(questions, tmp_path, monkeypatch):
    screen, waits = io.StringIO(), iter(["Scoring test.e", "Writing the answers of test.e"])

    def score(self, prediction, target):
        if target.prompt.startswith("0?"):
            title = next(waits)
            wait_for(lambda: screen.getvalue().count(title) > 2, 20)
        return 1.0

    monkeypatch.setattr(Accuracy, "score", score)
    monkeypatch.setattr(rich, "_console", None)  # Lightning's bar changes rich's console for good.
    on_screen = {"file": screen, "force_terminal": True, "_environ": {}}
    monkeypatch.setattr(f"{RICH_BAR}.reconfigure", lambda: rich.reconfigure(**on_screen))
    settings = "mode=test", "data.max_new_tokens=1", "data.num_workers=0", "trainer.accelerator=cpu"
    command("train", "data=custom", f"data.test.e={questions}", f"run_dir={tmp_path / 'run'}", *settings)
    assert list(waits) == [] and "Testing" in screen.getvalue()
