"""What a cluster does to a run, in this process. test_distributed.py has the cases that need real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from lightning import Callback

from lit_mm.training.run import folder as run_folder
from tests.support import captions, command, refusal, train

pytestmark = pytest.mark.slow

CPU = "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "data.num_workers=0"
PLAN = {}
"""By hook and step, what `Fate` does there, once. It is no setting, so the command stays the same."""


class Killed(BaseException):
    """Ends a run with no chance to save."""


class Fate(Callback):
    def _act(self, hook, trainer, module):
        PLAN.pop((hook, trainer.global_step), lambda _: None)(module)

    def on_train_batch_start(self, trainer, module, *_):
        self._act("train", trainer, module)

    def on_validation_batch_start(self, trainer, module, *_):
        self._act("val", trainer, module)

    def on_test_batch_start(self, trainer, module, *_):
        PLAN.pop("test", lambda _: None)(module)


def kill(_):
    raise Killed


def sending(number):
    return lambda _: signal.raise_signal(number)


@pytest.fixture(autouse=True)
def _no_plan_is_left_over():
    yield
    left = list(PLAN)
    PLAN.clear()
    assert not left


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    sizes = {"train": 8, "val": 2, "test": 2}
    entries = [f"+data.{stage}.c.path={captions(folder, size, stage)['path']}" for stage, size in sizes.items()]
    (folder / "train/train3.png").write_bytes(b"")
    short = "+data.test.c.max_new_tokens=2", "+data.val.c.max_new_tokens=2"
    fate = f"+callbacks.fate._target_={__name__}.Fate"
    return "data=custom", *entries, *short, "data.batch_size=2", "data.error_budget=0.2", "model.width=32", fate


@pytest.fixture(scope="module")
def ten(options):
    """Validations follow the steps 4, 8 and 10."""
    return *options, "trainer.max_steps=10", "checkpoint.every_n_steps=2", "validate_first=true"


@pytest.fixture(scope="module")
def whole(ten, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("whole"), *ten)
    return folder


def checkpoint(folder, name="last"):
    return torch.load(folder / f"checkpoints/{name}.ckpt", weights_only=True)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def assert_same_run(folder, whole):
    for name in ("last", "best"):
        ours, theirs = checkpoint(folder, name), checkpoint(whole, name)
        assert ours["global_step"] == theirs["global_step"]
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], atol=0, rtol=0)
    ours, theirs = (json.loads((run / "metrics.json").read_text()) for run in (folder, whole))
    assert ours.pop("train/loss") > 0 < theirs.pop("train/loss")  # Since the last log or start.
    assert ours == theirs


def stop(folder, options, when, fate):
    PLAN[when] = fate
    with pytest.raises((Killed, SystemExit)) as caught:
        train(folder, *options)
    return getattr(caught.value, "code", None)


def test_stops_at_every_kind_of_moment_change_neither_checkpoints_nor_scores_nor_counts(ten, whole, tmp_path):
    stop(tmp_path, ten, ("train", 1), kill)  # Before the first checkpoint.
    assert stop(tmp_path, ten, ("train", 2), sending(signal.SIGINT)) == 130
    assert checkpoint(tmp_path)["global_step"] == 3
    assert stop(tmp_path, ten, ("train", 3), sending(signal.SIGUSR1)) == 138  # A validation is due.
    stop(tmp_path, ten, ("val", 4), kill)
    assert stop(tmp_path, ten, ("val", 8), sending(signal.SIGTERM)) == 143
    stop(tmp_path, ten, ("val", 10), kill)  # After the last step.
    assert stop(tmp_path, ten, "test", sending(signal.SIGTERM)) == 143
    results = train(tmp_path, *ten, "data.prefetch_factor=3")
    assert (results["train/c/samples"], results["train/c/bad"]) == (20, 1) and "before/loss" in results
    assert_same_run(tmp_path, whole)
    assert not (tmp_path / "earlier_runs").exists()
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["ckpt"] is None


def test_a_signal_in_a_validation_between_accumulated_batches_loses_no_gradient(options, tmp_path):
    options = *options, "trainer.max_steps=3", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=3"
    stop(tmp_path / "cut", options, ("val", 1), sending(signal.SIGTERM))
    for name in ("cut", "whole"):
        train(tmp_path / name, *options)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_run_that_stopped_early_and_was_killed_in_its_test_trains_no_further(options, tmp_path):
    options = *options, "model.lr=1e-30", "model.vision_lr=null", "early_stopping=1", "trainer.max_epochs=9"
    stop(tmp_path, options, "test", kill)
    assert train(tmp_path, *options)["train/c/samples"] == 16 and checkpoint(tmp_path)["global_step"] == 8


def test_a_finished_run_is_moved_aside_whole_and_the_users_files_stay(ten, whole, tmp_path, capsys):
    folder = shutil.copytree(whole, tmp_path / "run")
    before, own = files(folder), {"job.sh": b"a", "logs/slurm-1.out": b"b", "checkpoints/notes.txt": b"c"}
    for name, content in own.items():
        (folder / name).write_bytes(content)
    assert "wieght" in refusal(capsys, "train", f"run_dir={folder}", *ten, *CPU, "+data.train.c.wieght=2")
    assert files(folder) == before | own
    assert f"It is now in {folder / 'earlier_runs/1'}" in command("train", f"run_dir={folder}", *ten, *CPU)
    assert files(folder / "earlier_runs/1") == before and own.items() <= files(folder).items()
    assert_same_run(folder, whole)


def test_an_unfinished_run_with_other_settings_is_moved_aside_and_they_are_named(ten, tmp_path):
    stop(tmp_path, ten, ("train", 2), kill)
    before = files(tmp_path)
    said = command("train", f"run_dir={tmp_path}", *ten, *CPU, "trainer.max_steps=1")
    assert "with other settings (trainer.max_steps)" in said and files(tmp_path / "earlier_runs/1") == before


def test_init_from_the_folder_itself_survives_kills_during_and_after_the_move(options, whole, tmp_path, monkeypatch):
    folder = shutil.copytree(whole, tmp_path / "run")
    before, options, move = files(folder), (*options, "trainer.max_steps=3", "checkpoint.every_n_steps=2"), shutil.move
    again = *options, f"init_from={folder / 'checkpoints/last.ckpt'}"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(shutil, "move", lambda old, new: kill(old) if old.name == "metrics.json" else move(old, new))
        train(folder, *again)
    stop(folder, again, ("train", 1), kill)
    stop(folder, again, ("train", 2), kill)
    train(folder, *again)
    train(tmp_path / "apart", *options, f"init_from={whole / 'checkpoints/last.ckpt'}")
    assert os.listdir(folder / "earlier_runs") == ["1"] and files(folder / "earlier_runs/1") == before
    assert_same_run(folder, tmp_path / "apart")


def step_of(folder):
    return checkpoint(folder)["global_step"]


def stop_after(step, folder, options):
    stop(folder, options, ("train", step - 1), sending(signal.SIGTERM))
    assert step_of(folder) == step


def first_step(folder, *options):
    """The step at which this command starts to train. It is killed there."""
    steps = []
    PLAN.update({("train", step): lambda module: kill(steps.append(module.global_step)) for step in range(20)})
    with pytest.raises(Killed):
        train(folder, *options)
    PLAN.clear()
    return steps[0]


@pytest.fixture(scope="module")
def stopped_run(ten, tmp_path_factory):
    PLAN["train", 4] = sending(signal.SIGTERM)
    with pytest.raises(SystemExit):
        train(folder := tmp_path_factory.mktemp("stopped"), *ten)
    return folder


@pytest.fixture
def stopped(stopped_run, tmp_path):
    """Stopped after step 5. Its best.ckpt is of step 4."""
    return shutil.copytree(stopped_run, tmp_path / "run")


def test_a_run_that_was_moved_keeps_and_tests_its_own_best_checkpoint(ten, whole, tmp_path):
    moved = shutil.copytree(whole, tmp_path / "moved")  # The path that its checkpoints hold still exists.
    best, last = moved / "checkpoints/best.ckpt", f"ckpt={moved / 'checkpoints/last.ckpt'}"
    assert f"Testing {best}" in command("train", last, *CPU, f"run_dir={tmp_path / 'other'}")
    ruinous = "trainer.max_steps=11", "model.lr=3", "model.final_lr_ratio=1"
    assert f"Testing {best}" in command("train", last, *CPU, *ruinous)
    assert step_of(moved) == 11 and best.read_bytes() == (whole / "checkpoints/best.ckpt").read_bytes()
    best.unlink()
    assert f"Testing {last[5:]}" in command("train", last, *CPU)


@pytest.mark.parametrize("mistake", ["+data.test.x.path=nowhere", "data.batch_size=1"])
def test_a_resume_that_fails_leaves_the_finished_run_as_it_was(whole, tmp_path, capsys, mistake):
    folder = shutil.copytree(whole, tmp_path / "run")
    refusal(capsys, "train", f"ckpt={folder / 'checkpoints/last.ckpt'}", *CPU, "trainer.max_steps=11", mistake)
    assert files(whole).items() <= files(folder).items() and not (folder / ".unfinished.json").exists()


def test_after_a_resume_by_ckpt_the_commands_that_mean_the_run_still_go_on(ten, stopped):
    by_ckpt, fate = f"ckpt={stopped / 'checkpoints/last.ckpt'}", next(item for item in ten if "fate" in item)
    stop_after(6, stopped, (by_ckpt, fate, "trainer.num_sanity_val_steps=1"))
    assert first_step(stopped, *ten) == 6
    stop_after(7, stopped, (by_ckpt, fate, "trainer.max_steps=12"))
    assert first_step(stopped, *ten, "trainer.max_steps=12") == 7
    assert first_step(stopped, *ten) == 0


def test_a_run_from_the_folders_best_checkpoint_moves_the_earlier_one_aside_and_can_be_requeued(ten, stopped):
    before, again = files(stopped), (*ten, f"ckpt={stopped / 'checkpoints/best.ckpt'}")
    assert first_step(stopped, *again) == 4
    stop_after(6, stopped, again)
    assert first_step(stopped, *again) == 6
    assert os.listdir(stopped / "earlier_runs") == ["1"] and files(stopped / "earlier_runs/1") == before


def test_a_run_that_mistyped_commands_moved_aside_comes_back(ten, whole, stopped, capsys, monkeypatch):
    before, move = files(stopped), shutil.move
    for found_at_once in ("+trainer.max_step=3", "checkpoint.monitor=val/c/lossy"):
        assert "unknown" in refusal(capsys, "train", f"run_dir={stopped}", *ten, *CPU, found_at_once)
    assert files(stopped) == before
    refusal(capsys, "train", f"run_dir={stopped}", *ten, *CPU, "trainer.val_check_interval=99")
    assert files(stopped / "earlier_runs/1") == before
    stop_after(1, stopped, (*ten, "model.lr=0.5"))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        is_halfway = lambda old: old.match("*.returning/config.yaml")  # noqa: E731
        patch.setattr(shutil, "move", lambda old, new: kill(old) if is_halfway(old) else move(old, new))
        train(stopped, *ten)
    assert "Resuming the unfinished run" in command("train", f"run_dir={stopped}", *ten, *CPU)
    assert os.listdir(stopped / "earlier_runs") == ["2"] and step_of(stopped / "earlier_runs/2") == 1
    assert_same_run(stopped, whole)


def test_the_runs_own_config_and_settings_that_change_no_weight_resume_it(ten, stopped):
    free = "trainer.log_every_n_steps=5", "+job=7", "logger.csv.name=job${job}"
    assert first_step(stopped, *ten, *free) == 5
    PLAN["train", 5] = kill
    with pytest.raises(Killed):
        command("train", "--config-path", stopped, "--config-name", "config", f"run_dir={stopped}")
    assert not (stopped / "earlier_runs").exists()


@pytest.mark.parametrize("mode", ["fit", "test"])
@pytest.mark.parametrize("name", ["config.yaml", "metrics.json"])
def test_a_users_file_with_the_name_of_a_runs_is_neither_moved_nor_replaced(ten, tmp_path, capsys, name, mode):
    (tmp_path / name).write_text('{"mine": 1}')
    assert f"{name} is not a run's" in refusal(capsys, "train", f"run_dir={tmp_path}", *ten, f"mode={mode}")
    assert files(tmp_path) == {name: b'{"mine": 1}'}


def test_a_score_that_only_a_validation_shows_to_be_missing_loses_no_step(ten, whole, tmp_path, capsys):
    wrong = "checkpoint.monitor=val/c/loss/novel", "early_stopping=9"
    line = refusal(capsys, "train", f"run_dir={tmp_path}", *ten, *CPU, "checkpoint.every_n_steps=3", *wrong)
    last = f"ckpt={tmp_path / 'checkpoints/last.ckpt'}"
    assert "unknown checkpoint.monitor 'val/c/loss/novel'" in line and last in line and step_of(tmp_path) == 4
    train(tmp_path, last, "checkpoint.monitor=val/loss")
    assert_same_run(tmp_path, whole)


def test_a_folder_in_which_a_run_is_alive_is_refused(ten, whole, tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(whole, tmp_path / "run")
    monkeypatch.setattr(run_folder, "_LOCK_SECONDS", 0.1)
    lock = "fcntl.lockf(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    line = [sys.executable, "-c", f"import fcntl, sys; {lock}; print(flush=True); input()", folder / ".lock"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as alive:
        alive.stdout.readline()
        assert "another run is at work in" in refusal(capsys, "train", f"run_dir={folder}", *ten, *CPU)
    assert files(folder) == files(whole)
    tries = []
    PLAN["train", 0] = lambda _: tries.append(subprocess.run(line, input=b"\n", capture_output=True).stderr)
    train(folder, *ten, "trainer.max_steps=1")
    assert b"BlockingIOError" in tries[0]


def test_a_handler_that_was_there_runs_after_the_save_as_submitits_must(ten, tmp_path):
    saved = []
    earlier = signal.signal(signal.SIGUSR2, lambda *_: saved.append(checkpoint(tmp_path)["global_step"]))
    try:
        assert stop(tmp_path, ten, ("train", 0), sending(signal.SIGUSR2)) == 140 and saved == [1]
    finally:
        signal.signal(signal.SIGUSR2, earlier)


def test_usr1_under_slurm_saves_once_and_then_requeues(ten, tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" $(ls {tmp_path}/run/checkpoints) >> {tmp_path}/called\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"JOB_ID": 77, "NTASKS": 1, "STEP_ID": 0, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    stop(tmp_path / "run", ten, ("train", 0), sending(signal.SIGUSR1))
    assert (tmp_path / "called").read_text() == "requeue 77 last.ckpt\n" and not list(tmp_path.rglob("hpc_*"))


SRUN = {"SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NNODES": 1}


@pytest.mark.parametrize(
    ("variables", "overrides", "expected"),
    [
        ({**SRUN, "SLURM_NTASKS": 4}, "trainer=ddp trainer.devices=2", "--ntasks-per-node=2"),
        ({**SRUN, "SLURM_NTASKS": 2}, "", "srun started 2 tasks on 1 nodes"),
        ({**SRUN, "SLURM_NTASKS": 2, "SLURM_NNODES": 2}, "trainer=ddp trainer.devices=2", "2 tasks on 2 nodes"),
        ({"SLURM_NTASKS": 4}, "trainer=ddp trainer.num_nodes=2", "Start it with srun or torchrun"),
        ({"LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}, "", "trainer.devices=2 trainer.num_nodes=2"),
    ],
)
def test_processes_that_do_not_fit_the_devices_are_refused(
    tmp_path, capsys, monkeypatch, variables, overrides, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert expected in refusal(capsys, "train", f"run_dir={tmp_path}", *CPU, *overrides.split())


def is_finite(folder):
    return all(weight.isfinite().all() for weight in checkpoint(folder)["state_dict"].values())


def test_a_rate_that_is_too_high_stops_the_run_and_keeps_the_last_finite_checkpoint(options, tmp_path, capsys):
    hot = "model.lr=1e9", "trainer.max_steps=30", "checkpoint.every_n_steps=1"
    line = refusal(capsys, "train", f"run_dir={tmp_path}", *options, *CPU, *hot)
    assert f"step {checkpoint(tmp_path)['global_step'] + 1} is not finite, on the samples c/" in line
    assert is_finite(tmp_path) and not (tmp_path / "metrics.json").exists()
    assert "lower model.lr and start again" in line


def spoil_the_loss(module):
    hook = module.model.get_input_embeddings().register_forward_hook(lambda *call: hook.remove() or call[2] * torch.nan)


def spoil_the_gradient(module):
    hook = module.model.get_input_embeddings().weight.register_hook(lambda grad: hook.remove() or grad * torch.nan)


def spoil_the_update(module):
    def spoil(*_):
        module.model.get_input_embeddings().weight.data[0] = torch.inf

    module.trainer.optimizers[0].register_step_post_hook(spoil)


@pytest.mark.parametrize(
    ("spoil", "step", "expected"),
    [
        (spoil_the_loss, 5, "the loss of step 5 is"),
        (spoil_the_gradient, 5, "the gradient of step 5 is"),
        (spoil_the_update, 6, "the weights after step 6 are"),
    ],
)
def test_the_first_fault_is_named_with_its_own_samples(ten, tmp_path, capsys, spoil, step, expected):
    keys = []

    def note(module):
        spoil(module)
        step_of = module.training_step
        module.training_step = lambda batch, batch_idx: keys.append(batch.keys) or step_of(batch, batch_idx)

    PLAN["train", step - 1] = note
    line = refusal(capsys, "train", f"run_dir={tmp_path}", *ten, *CPU)
    assert f"{expected} not finite, on the samples {keys[0][0][0]}, {keys[0][1][0]}. " in line
    assert is_finite(tmp_path) and checkpoint(tmp_path)["global_step"] == 4


def with_a_scaler(then):
    """Lightning has no fp16 on the CPU, but torch's scaler works there."""

    def install(module):
        from lightning.pytorch.plugins import MixedPrecision

        module.trainer.strategy.precision_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        then(module)

    return install


@pytest.mark.parametrize("spoil", [spoil_the_loss, spoil_the_gradient])
def test_a_step_that_fp16_skips_stops_nothing(options, tmp_path, spoil):
    PLAN["train", 1] = with_a_scaler(spoil)
    train(tmp_path, *options, "trainer.max_steps=3")
    assert is_finite(tmp_path) and checkpoint(tmp_path)["global_step"] == 3


def test_fp16_that_only_skips_is_stopped(options, tmp_path, capsys):
    def spoil(module):
        module.model.get_input_embeddings().register_forward_hook(lambda *call: call[2] * torch.nan)

    PLAN["train", 1] = with_a_scaler(spoil)
    endless = "trainer.max_steps=40", "data.steps_per_epoch=40"
    assert "the loss of step 2 is" in refusal(capsys, "train", f"run_dir={tmp_path}", *options, *CPU, *endless)
