"""The end of a run: a row for each entry, and commands that work when they are pasted."""

import json
import os
import re
import shlex
import signal
import warnings

import pytest
from lightning.pytorch import Callback

from lit_mm.cli import main
from lit_mm.cli.compose import compose
from lit_mm.errors import LitMMWarning
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.training.run.summary import show_summary
from tests.support import captions, command
from tests.training.pairs import pair_file

QUICK = ("trainer.accelerator=cpu", "data.num_workers=0", "data.batch_size=2", "trainer.max_steps=2")


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 0:
            os.kill(os.getpid(), signal.SIGINT)


def rows(printed):
    table = printed.partition("\nResults")[2].partition("\n\n")[0].splitlines()[3:]
    return {line.split()[0]: line.split()[1:] for line in table}


def offered(printed):
    """The words after the program's name, as a shell would split them."""
    lines = [
        shlex.split(line) for line in printed.splitlines() if re.match(r"  \S*(lit-mm|python\S* -m lit_mm) ", line)
    ]
    return [words[3:] if words[1] == "-m" else words[1:] for words in lines]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("summary")
    photos, others = (captions(folder, count, f"Ann's {count}")["path"] for count in (8, 3))
    max((folder / "Ann's 3").rglob("*.png")).write_bytes(b"broken")
    words = photos, "data.holdout=2", f"data.test={others}", "data.max_new_tokens=2", "data.test.metrics=[wer,cer]"
    with pytest.warns(LitMMWarning):
        printed = command("train", *words, *QUICK, "validate_first=true", f"run_dir={folder}/my run (1)")
    return printed, json.loads((folder / "my run (1)/metrics.json").read_text())


def test_each_scored_entry_has_one_row_with_its_first_metric(run):
    printed, scores = run

    def shown(key):
        return f"{scores[key]:.3f}"

    assert rows(printed) == {
        "val.captions": [
            *("cider", shown("before/captions/cider"), "->", shown("val/captions/cider")),
            *(shown("before/captions/loss"), "->", shown("val/captions/loss"), "2"),
        ],
        "test.captions": ["wer", shown("test/captions/wer"), shown("test/captions/loss"), "2"],
    }
    assert "metrics.json has every score, and predictions/ each answer." in printed
    assert "test/captions/cer" in scores and "Trained on 4 samples" in printed


def test_bad_samples_are_named_only_where_there_are_any(run):
    assert re.findall(r"^(\S+): (\d+) bad", run[0], re.MULTILINE) == [("test.captions", "1")]


def test_the_progress_bar_counts_epochs_from_one(run):
    assert "Epoch 1 " in run[0] and "v_num" not in run[0]


@pytest.mark.slow
def test_the_commands_that_are_offered_work(run, monkeypatch):
    questions = iter(["What is it?"])
    monkeypatch.setattr("lit_mm.cli.chat._typed", lambda: questions)
    review, chat, export = offered(run[0])
    assert (review[0], chat[0], chat[2], export[0]) == ("review", "chat", "--image", "export")
    for words in (review, [*chat, "--max-new-tokens=2"], export):
        command(*words)
    assert os.path.isfile(f"{review[1]}/review.html") and os.path.isfile(f"{export[2]}/config.json")
    assert next(questions, None) is None


def test_a_run_names_an_earlier_best_score_and_has_chat_frame_a_page_as_it_did(tmp_path, capsys):
    settings = compose(
        [captions(tmp_path, 4)["path"], "data.task=ocr", "data.holdout=1", f"run_dir={tmp_path}"]
    ).settings
    pipeline = Pipeline.from_arguments(Arguments.parse({**settings.data, "processor": "tiny"}))
    results = {"val/loss": 2.0, "val/captions/loss": 2.0}
    show_summary(results, pipeline, settings, "best.ckpt", 1.5)
    printed = capsys.readouterr().out
    assert "best.ckpt is from an earlier validation, whose val/loss was 1.500." in printed
    chat, _export = offered(printed)  # The folder has no checkpoint to review.
    assert chat[-2:] == ["--task", "ocr"]
    show_summary(results, pipeline, settings, "best.ckpt", 2.0)
    assert "earlier validation" not in capsys.readouterr().out


def test_a_prediction_points_to_its_answers_and_to_no_score(tmp_path, capsys):
    settings = compose([captions(tmp_path, 2)["path"], "mode=predict", f"run_dir={tmp_path}"]).settings
    pipeline = Pipeline.from_arguments(Arguments.parse({**settings.data, "processor": "tiny"}))
    (tmp_path / "predictions").mkdir()
    show_summary({"predict/captions/samples": 2}, pipeline, settings, None, None)
    assert capsys.readouterr().out.endswith("There, predictions/ has each answer.\n")


def test_pairs_are_headed_by_their_reward_accuracy(tmp_path):
    words = pair_file(tmp_path, 6), "data.task=preference", "data.holdout=2", f"run_dir={tmp_path / 'run'}"
    printed = command("train", *words, *QUICK)
    accuracy = json.loads((tmp_path / "run/metrics.json").read_text())["val/pairs/reward_accuracy"]
    assert rows(printed)["val.pairs"][:2] == ["reward_accuracy", f"{accuracy:.3f}"]


def test_the_command_that_is_offered_after_ctrl_c_ends_the_run(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    weights = offered(run[0])[1][1]
    words = (
        captions(tmp_path, 8, "a, b")["path"],
        f"init_from={weights}",
        f"callbacks.stop._target_={__name__}.Interrupt",
    )
    monkeypatch.setattr("sys.argv", ["lit-mm", "train", *words, *QUICK])
    with pytest.raises(SystemExit, match="130"):
        main()
    printed = capsys.readouterr().out
    assert re.findall("^(Got SIGINT|Saving|Stopped)", printed, re.MULTILINE) == ["Got SIGINT", "Saving", "Stopped"]
    (resume,) = offered(printed)
    printed = command(*resume)
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "metrics.json").read_text())["train/captions/samples"] == 4
    assert ["review", f"runs/{folder.name}", "--entry", "train.captions"] in offered(printed)


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["data=demo", "data=demo_fewshot", "experiment=demo_rec"])
def test_the_demo_gets_no_warning_about_its_own_files(choice):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LitMMWarning)
        warnings.filterwarnings("ignore", "the codec added")
        assert Pipeline.from_arguments(
            Arguments.parse({**compose([choice]).settings.data, "processor": "tiny"})
        ).datasets
