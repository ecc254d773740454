"""Tests, sweeps and requeued jobs in folders that hold results already."""

import csv
import json
import shutil
import signal

import pytest
import torch
from lightning import Callback

from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.training.evaluation.journal import Journal
from lit_mm.training.run import folder as run_folder
from lit_mm.training.run import process
from tests.support import captions, command, jsonl, refusal, train

pytestmark = pytest.mark.slow

CPU = "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "data.num_workers=0"
SEEN = []
"""Each training step as `(seed, step)`, and each test as `(seed, "test")`."""
PLAN = {}
"""What happens, once, in place of one of those."""


class Killed(BaseException):
    """Ends a run with no chance to save."""


def kill(*_):
    raise Killed


class Witness(Callback):
    def _see(self, trainer, what):
        PLAN.pop((trainer.datamodule.options.seed, what), lambda: None)()
        SEEN.append((trainer.datamodule.options.seed, what))

    def on_train_batch_start(self, trainer, *_):
        self._see(trainer, trainer.global_step)

    def on_test_start(self, trainer, *_):
        self._see(trainer, "test")


WITNESS = f"+callbacks.witness._target_={__name__}.Witness"


@pytest.fixture(autouse=True)
def _nothing_seen():
    SEEN.clear()
    PLAN.clear()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    entries = [f"+data.{stage}.c.path={captions(folder, 4, stage)['path']}" for stage in ("train", "test")]
    short = "+data.test.c.max_new_tokens=1", "data.batch_size=2", "model.width=32", "trainer.max_steps=2"
    return "data=custom", *entries, *short, "checkpoint.every_n_steps=1", *CPU, WITNESS


@pytest.fixture(scope="module")
def unbroken(options, tmp_path_factory):
    """A sweep of the seeds 0 and 1."""
    command("train", "-m", *options, "seed=0,1", f"run_dir={(folder := tmp_path_factory.mktemp('sweep'))}")
    return folder


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scores(folder):
    return json.loads((folder / "metrics.json").read_text())


def reported(sweep):
    command("report", sweep)
    with open(sweep / "report.csv") as file:
        return [row for row in csv.DictReader(file) if row["metric"] == "loss"]


@pytest.mark.parametrize("weights", ["ckpt=null", "ckpt={}/1/checkpoints/last.ckpt"])
def test_other_weights_are_not_tested_in_a_trainings_folder(options, unbroken, capsys, weights):
    before = files(unbroken)
    line = refusal(capsys, "train", *options, "mode=test", weights.format(unbroken), f"run_dir={unbroken / '0'}")
    assert "holds a training run" in line and files(unbroken) == before


def test_a_runs_own_checkpoints_add_results_and_what_they_would_replace_or_mix_with_is_kept(
    options, unbroken, tmp_path
):
    run = shutil.copytree(unbroken / "0", tmp_path / "run")
    trained, last = scores(run), f"ckpt={run}/checkpoints/last.ckpt"
    more = (
        "mode=test",
        "data.test.c=null",
        f"data.test.d.path={captions(tmp_path, 2)['path']}",
        "data.test.d.metrics=[]",
    )
    both = train(run, last, *more)
    assert train(run, last, *more) == both and not (run / "earlier_runs").exists()
    assert both["test/c/loss"] == trained["test/c/loss"] and "test/d/loss" in both

    other = torch.load(run / "checkpoints/last.ckpt")
    torch.save(other | {"global_step": 1}, run / "checkpoints/best.ckpt")
    answers = files(run / "predictions")
    now = train(run, f"ckpt={run}/checkpoints/best.ckpt", *more)
    assert "test/c/loss" not in now and now["train/loss"] == trained["train/loss"]
    assert scores(run / "earlier_runs/1") == {key: value for key, value in both.items() if key.startswith("test/")}
    assert files(run / "earlier_runs/1/predictions") == answers

    photos = captions(tmp_path, 1, "photos")["path"]
    predict = f"ckpt={run}/checkpoints/best.ckpt", "mode=predict", "data.max_new_tokens=1"
    (run / "predictions/e.jsonl").write_text("{}")
    assert train(run, *predict, f"data.predict.e={photos}").items() >= now.items()
    train(run, *predict, f"data.predict.d={photos}")
    assert [len(jsonl(folder / "predictions/d.jsonl")) for folder in (run, run / "earlier_runs/3")] == [1, 2]


def test_a_test_moves_an_earlier_one_aside_and_goes_on_in_its_own_unfinished_folder(options, unbroken, tmp_path):
    first, second = (("mode=test", f"ckpt={unbroken}/{job}/checkpoints/last.ckpt", WITNESS) for job in (0, 1))
    train(tmp_path, *first)
    before = files(tmp_path)
    PLAN[1, "test"] = kill
    with pytest.raises(Killed):
        train(tmp_path, *second)
    assert not (tmp_path / "metrics.json").exists()
    (answers := tmp_path / "predictions/.partial/so_far.jsonl").parent.mkdir(exist_ok=True)
    answers.touch()
    assert train(tmp_path, *second)["test/c/loss"] == scores(unbroken / "1")["test/c/loss"]
    assert files(tmp_path / "earlier_runs/1") | {".lock": b""} == before
    assert answers.exists() and not (tmp_path / "earlier_runs/2").exists()


def test_a_test_that_is_killed_again_and_again_ends_as_an_unbroken_one(unbroken, tmp_path, monkeypatch):
    words = "mode=test", f"ckpt={unbroken}/0/checkpoints/last.ckpt", "data.eval_batch_size=1"
    whole, run, kept, extend = tmp_path / "whole", tmp_path / "run", [], Journal.extend
    train(whole, *words)

    def keep_two_and_die(journal, outcomes):
        extend(journal, outcomes)
        kept.extend(outcome.target.key for outcome in outcomes)
        if len(kept) == 2:
            kill()

    monkeypatch.setattr(Journal, "extend", keep_two_and_die)
    for moment in (None, (Evaluation, "scores"), (process, "_write_metrics"), (Journal, "remove")):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            moment and patch.setattr(*moment, kill)
            train(run, *words)
    (run / "predictions/.c.jsonl.4242.partial").write_text("{")
    train(run, *words)
    assert sorted(kept) == [f"c/{number}" for number in range(4)] and scores(run) == scores(whole)
    assert files(run / "predictions") == files(whole / "predictions")
    assert sorted(path.name for path in run.iterdir()) == sorted(path.name for path in whole.iterdir())


def test_a_users_own_predictions_are_not_replaced(options, tmp_path, capsys):
    (tmp_path / "predictions").mkdir()
    (tmp_path / "predictions/c.jsonl").write_text("mine")
    assert "c.jsonl is not a run's" in refusal(capsys, "train", *options, "mode=test", f"run_dir={tmp_path}")


def test_a_sweep_that_is_killed_again_and_again_ends_as_an_unbroken_one(options, unbroken, tmp_path, monkeypatch):
    sweep = "train", "-m", *options, "seed=0,1", f"run_dir={tmp_path}"
    for moment in ((run_folder, "begin"), (0, 1), (run_folder, "finish"), (1, 0), (1, "test")):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(*moment, kill) if moment[0] is run_folder else PLAN.update({moment: kill})
            command(*sweep)
    (tmp_path / "1/.metrics.json.4242.partial").write_text("{")
    command(*sweep)
    assert [seen for seen in SEEN if seen[1] != "test"] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    ours, theirs = ({name for name in files(folder) if "/logs/" not in name} for folder in (tmp_path, unbroken))
    assert ours == theirs
    for job in ("0", "1"):
        assert scores(tmp_path / job) == scores(unbroken / job)
        assert files(tmp_path / job / "predictions") == files(unbroken / job / "predictions")
        weights = (torch.load(folder / job / "checkpoints/last.ckpt")["state_dict"] for folder in (tmp_path, unbroken))
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_sweep_with_other_values_runs_only_the_new_ones_and_counts_none_twice(options, unbroken, tmp_path):
    sweep = shutil.copytree(unbroken, tmp_path / "sweep")
    before = files(sweep / "0"), files(sweep / "1")
    with pytest.raises(SystemExit):  # The first job cannot even be composed, and its number is another's.
        command("train", "-m", *options, "seed=oops,1,2,2", "data.prefetch_factor=3", f"run_dir={sweep}")
    assert SEEN == [(2, 0), (2, 1), (2, "test")] and (files(sweep / "0"), files(sweep / "1")) == before
    assert sorted(path.name for path in sweep.glob("[0-9]")) == ["0", "1", "2"]
    shutil.copytree(sweep / "1", sweep / "3")  # As earlier releases left them.
    (row,) = reported(sweep)
    assert row["seeds"] == "3"
    assert float(row["mean"]) == pytest.approx(sum(scores(sweep / job)["test/c/loss"] for job in "012") / 3)


def test_a_swept_key_that_decides_no_result_still_makes_jobs_and_rows(options, tmp_path):
    command("train", "-m", *options, "mode=test", "+repeat=1,2", f"run_dir={tmp_path}")
    assert [row["repeat"] for row in reported(tmp_path)] == ["1", "2"]


def test_a_sweep_of_tests_gives_no_score_under_the_name_of_other_weights(unbroken, tmp_path):
    first, second = (shutil.copy(unbroken / f"{job}/checkpoints/last.ckpt", tmp_path / f"{job}.ckpt") for job in "01")
    sweep = "train", "-m", "mode=test", *CPU, WITNESS, f"run_dir={tmp_path / 'sweep'}"
    command(*sweep, f"ckpt={first}")
    PLAN[1, "test"] = kill
    with pytest.raises(Killed):
        command(*sweep, f"ckpt={second}")
    assert f"{tmp_path / 'sweep/1'}: it has not ended" in command("report", tmp_path / "sweep")
    assert scores(tmp_path / "sweep/0")["test/c/loss"] == scores(unbroken / "0")["test/c/loss"]
    shutil.copy(second, first)  # Trained again, under the same name.
    command(*sweep, f"ckpt={first}")
    assert scores(tmp_path / "sweep/0")["test/c/loss"] == scores(unbroken / "1")["test/c/loss"]


@pytest.mark.parametrize("sweep", [(), ("-m",)])
def test_a_requeued_job_without_a_run_dir_goes_on_in_its_first_folder(options, tmp_path, monkeypatch, sweep):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    PLAN[0, 0] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        command("train", *sweep, *options)
    (first,) = tmp_path.glob("runs/*")
    first = first.rename(first.with_name("2020-02-02_20-20-20"))  # The requeue comes at a later second.
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming the unfinished run" in command("train", *sweep, *options)
    assert "has finished" in command("train", *sweep, *options)
    assert SEEN == [(0, 0), (0, 1), (0, "test")]
    assert [path.is_relative_to(first) for path in tmp_path.rglob("config.yaml")] == [True]


def test_a_run_without_checkpoints_is_refused_with_what_to_do(options, tmp_path, capsys):
    line = refusal(capsys, "train", *options, "trainer.enable_checkpointing=false", f"run_dir={tmp_path}")
    assert "Remove this setting" in line and "ModelCheckpoint" not in line
