import csv
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from lightning import Callback

from lit_mm.runtime import signals
from tests.support import ROOT, captions, coco, free_port, on_ranks, train, unavailable, wait_for
from tests.warm import descendants, warm_starts

pytestmark = pytest.mark.slow

CPU = "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    boxes = coco(folder, {1: [("cat", [0, 0, 20, 20])]})["path"]
    paths = {
        "train.c": captions(folder, 12)["path"],
        "test.prime": captions(folder, 7, "p")["path"],
        "test.single": boxes,
    }
    return [
        "data=custom",
        "data.num_workers=0",
        "model.width=32",
        *(f"+data.{name}.path={path}" for name, path in paths.items()),
    ]


@pytest.fixture(scope="module")
def alone(entries, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, train(folder, *entries, "data.batch_size=4", "data.eval_batch_size=2", "trainer.max_steps=20")


def weights(folder):
    return torch.load(folder / "checkpoints/last.ckpt")["state_dict"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_scores_and_predictions_do_not_depend_on_the_ranks(entries, alone, tmp_path, ranks):
    options = "mode=test", f"ckpt={alone[0] / 'checkpoints/last.ckpt'}", "data.batch_size=2", f"run_dir={tmp_path}"
    on_ranks(*entries, *CPU, *options, "trainer=ddp", f"trainer.devices={ranks}")
    results = json.loads((tmp_path / "metrics.json").read_text())
    assert results == {name: value for name, value in alone[1].items() if name.startswith("test/")}
    assert (results["test/prime/samples"], results["test/single/samples"]) == (7, 1) and results[
        "test/prime/rouge_l"
    ] > 0
    for name in ("prime", "single"):
        assert (tmp_path / f"predictions/{name}.jsonl").read_text() == (
            alone[0] / f"predictions/{name}.jsonl"
        ).read_text()


def test_a_rank_in_a_new_interpreter_finds_the_package_and_the_working_folders_modules(entries, tmp_path, monkeypatch):
    """The other tests' ranks are forks, which have lit_mm imported already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("own_timer.py").write_text("from lightning.pytorch.callbacks import Timer")
    options = "trainer=ddp", "trainer.devices=1", "trainer.max_steps=1", "+callbacks.own._target_=own_timer.Timer"
    assert train(tmp_path / "run", *entries[:-2], *options, "data.batch_size=2")["train/c/samples"] == 2


def test_fsdp_trains_as_one_process_does_and_logs_the_balance(entries, alone, tmp_path):
    on_ranks(
        *entries,
        *CPU,
        "trainer=fsdp",
        "trainer.devices=2",
        "data.batch_size=2",
        "trainer.max_steps=20",
        f"run_dir={tmp_path}",
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["test/prime/loss"] == pytest.approx(
        alone[1]["test/prime/loss"], rel=1e-3
    )
    assert {name: value.shape for name, value in weights(tmp_path).items()} == {
        name: value.shape for name, value in weights(alone[0]).items()
    }
    with open(next(tmp_path.rglob("metrics.csv"))) as file:
        row = next(row for row in csv.DictReader(file) if row["speed/tokens_per_s"])
    assert 1 <= float(row["balance/heaviest_over_mean_tokens"]) < 2 and 0 < float(row["speed/padding_share"]) < 1


def test_fsdp_resumes_where_the_stream_was(entries, tmp_path):
    options = *entries[:-2], *CPU, "model.final_lr_ratio=1", "model.warmup=0", "data.steps_per_epoch=2"
    train(tmp_path / "whole", *options, "data.batch_size=4", "trainer.max_epochs=2")
    sharded = (
        *options,
        "trainer=fsdp",
        "trainer.devices=2",
        "data.batch_size=2",
        f"run_dir={tmp_path / 'run'}",
    )
    on_ranks(*sharded, "trainer.max_epochs=1")
    on_ranks(*sharded, "trainer.max_epochs=2", f"ckpt={tmp_path / 'run/checkpoints/last.ckpt'}")
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["MultimodalDataModule"]["stream"]["batches"] == 4
    torch.testing.assert_close(
        *(weights(tmp_path / name)["model.lm_head.weight"] for name in ("run", "whole")), atol=2e-4, rtol=0
    )


@warm_starts()
def spawned(folder, *overrides, **variables):
    """A run in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "train.py", *overrides, *CPU, f"run_dir={folder}"],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def started(folder, *overrides, **variables):
    """Such a run, once it has saved a checkpoint."""
    run = spawned(folder, *overrides, **variables)
    wait_for(lambda: (folder / "checkpoints/last.ckpt").exists() or run.poll() is not None)
    return run


def finished(run):
    try:
        return run.communicate(timeout=120)[0]
    except subprocess.TimeoutExpired:
        os.killpg(run.pid, signal.SIGKILL)
        raise


def slurm_task(number, of):
    values = {"JOB_ID": 7, "STEP_ID": 0, "NNODES": 1, "NODEID": 0, "NTASKS": of, "PROCID": number, "LOCALID": number}
    return {f"SLURM_{name}": value for name, value in values.items()}


def test_ctrl_c_to_every_process_saves_a_checkpoint_that_resumes_exactly_on_fewer_ranks(entries, tmp_path):
    """SLURM's variables are those of a job with one task, which must not cost the run its second rank."""
    options = [
        *entries[:-2],
        "trainer.max_steps=60",
        "data.steps_per_epoch=25",
        "data.packing=true",
        "data.max_length=96",
        "data.batch_size=1",
        "trainer.accumulate_grad_batches=2",
    ]
    ddp = "trainer=ddp", "trainer.devices=2", "data.num_workers=1"
    run = started(tmp_path / "run", *options, *ddp, **slurm_task(0, of=1))
    os.killpg(run.pid, signal.SIGINT)
    said = finished(run)
    assert "Stopped by SIGINT after step" in said and "Traceback" not in said and run.returncode == 130, said
    last = tmp_path / "run/checkpoints/last.ckpt"
    assert said.count("Got SIGINT") == 1, said
    assert said.count("To resume:") == 1 and "trainer=ddp" in said.partition("To resume:")[2], said
    assert 25 <= torch.load(last)["global_step"] < 60
    resumed = train(tmp_path / "run", *options, "data.batch_size=2", f"ckpt={last}")
    assert resumed["train/c/samples"] == train(tmp_path / "whole", *options, "data.batch_size=2")["train/c/samples"]
    assert (
        torch.load(last)["MultimodalDataModule"]
        == torch.load(tmp_path / "whole/checkpoints/last.ckpt")["MultimodalDataModule"]
    )
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=2e-3, rtol=0)


@pytest.mark.parametrize("victim", ["worker", "rank"])
def test_a_killed_worker_or_rank_ends_the_run_with_a_message(entries, tmp_path, victim):
    extra = ["data.num_workers=1"] if victim == "worker" else ["trainer=ddp", "trainer.devices=2"]
    run = started(tmp_path, *entries[:-2], *extra, "trainer.max_steps=100000")
    max(descendants(run.pid), key=lambda process: process.create_time()).kill()
    assert ("killed by signal" if victim == "worker" else "ended with exit code") in finished(run) and run.returncode


class Stall(Callback):
    """The second rank hangs or is frozen. Or the first writes a checkpoint slowly, during which a signal comes."""

    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank == 1 and self.kind != "saves":
            time.sleep(600) if self.kind == "hangs" else os.kill(os.getpid(), signal.SIGSTOP)

    def on_save_checkpoint(self, trainer, *_):
        if trainer.global_step == 2 and trainer.is_global_zero and self.kind == "saves":
            signal.raise_signal(signal.SIGTERM)
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(3)


@pytest.mark.parametrize(("kind", "named"), [("hangs", "test_distributed.py:"), ("frozen", "rank 1 (")])
def test_a_rank_that_stalls_is_named_and_a_signal_then_ends_the_job(entries, tmp_path, kind, named):
    ddp = "trainer=ddp", "trainer.devices=2", "trainer.max_steps=9", "checkpoint.every_n_steps=2"
    stall = f"+callbacks.stall._target_={__name__}.Stall", f"+callbacks.stall.kind={kind}"
    run = started(tmp_path, *entries[:-2], *ddp, *stall, LIT_MM_STALL_SECONDS=1)
    warning = next(line for line in run.stdout if "have waited" in line and named in line)
    family = descendants(run.pid)
    run.terminate()
    said = finished(run)
    assert "for rank 1 (" in warning and "SIGTERM ends the run without saving" in said and run.returncode == 143, said
    wait_for(lambda: have_ended(family))
    assert torch.load(tmp_path / "checkpoints/last.ckpt")["global_step"] == 2


def test_a_rank_that_saves_slowly_is_left_to_finish(entries, tmp_path):
    ddp = "trainer=ddp", "trainer.devices=2", "trainer.max_steps=9", "checkpoint.every_n_steps=2"
    stall = f"+callbacks.stall._target_={__name__}.Stall", "+callbacks.stall.kind=saves"
    said = finished(spawned(tmp_path, *entries[:-2], *ddp, *stall, LIT_MM_STALL_SECONDS=2))
    assert "Stopped by SIGTERM after step 3" in said, said


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_kill_9_of_the_launcher_ends_the_ranks_and_their_workers(entries, tmp_path):
    ddp = "trainer=ddp", "trainer.devices=2", "data.num_workers=1", "trainer.max_steps=100000"
    run = started(tmp_path, *entries[:-2], *ddp)
    family = descendants(run.pid)
    run.kill()
    finished(run)
    assert len(family) >= 4
    wait_for(lambda: have_ended(family))


def test_the_tasks_of_srun_move_an_earlier_run_once_and_all_stop_when_it_diverges(entries, alone, tmp_path):
    folder, port = shutil.copytree(alone[0], tmp_path / "run"), free_port()
    options = *entries[:-2], "trainer=ddp", "trainer.devices=2", "trainer.max_steps=50", "model.lr=1e9"
    start = f"init_from={folder / 'checkpoints/last.ckpt'}"
    tasks = [spawned(folder, *options, start, MASTER_PORT=port, **slurm_task(number, of=2)) for number in (0, 1)]
    said = [finished(task) for task in tasks]
    assert [task.returncode for task in tasks] == [1, 1] and not any("Traceback" in text for text in said), said
    first, second = (next(line for line in text.splitlines() if line.startswith("error: ")) for text in said)
    assert first == second and "not finite, on the samples c/" in first
    assert os.listdir(folder / "earlier_runs") == ["1"]
    torch.testing.assert_close(weights(folder / "earlier_runs/1"), weights(alone[0]), atol=0, rtol=0)


def _train_in_a_group(folder, options, pause_at):
    os.setsid()
    torch.set_num_threads(1)  # The parent's threads did not come along.
    os.environ["PAUSE_AT"], os.environ["PAUSED"] = pause_at, str(folder.with_name("paused"))
    train(folder, *options)


class Pause(Callback):
    """Waits for a signal at the step or the save that PAUSE_AT names, and says so with the file PAUSED."""

    def _pause(self, moment, until=signals.received):
        if moment in os.environ.get("PAUSE_AT", "").split(", "):
            Path(os.environ["PAUSED"]).touch()
            wait_for(until)

    def on_train_batch_start(self, trainer, *_):
        self._pause(f"step {trainer.global_step}")

    def on_test_batch_start(self, *_):
        self._pause("test")

    def on_save_checkpoint(self, trainer, *_):
        if (moment := f"save {trainer.global_step}") in os.environ.get("PAUSE_AT", "").split(", "):
            os.replace = lambda *_: self._pause(moment, until=lambda: False)  # The draft has been written.


def interrupted(folder, options, moment, *numbers):
    """The exit code of a run whose process group gets these signals. A fork spares it the imports."""
    run = multiprocessing.get_context("fork").Process(target=_train_in_a_group, args=(folder, options, moment))
    run.start()
    paused = folder.with_name("paused")
    for number in numbers:
        wait_for(lambda: paused.exists() or not run.is_alive())
        family = descendants(run.pid)
        paused.unlink()
        os.killpg(run.pid, number)
    run.join(120)
    wait_for(lambda: have_ended(family))
    return run.exitcode


def test_the_same_command_killed_five_times_ends_with_the_weights_of_an_unbroken_run(entries, tmp_path):
    options = *entries[:-1], "data.num_workers=1", "trainer.max_steps=14", "checkpoint.every_n_steps=4"
    options += (
        "data.steps_per_epoch=6",
        "+data.test.prime.max_new_tokens=2",
        f"+callbacks.p._target_={__name__}.Pause",
    )
    whole, folder, saved = train(tmp_path / "whole", *options), tmp_path / "run", []
    term, kill = (signal.SIGTERM, 143), (signal.SIGKILL, -9)
    for moment, (number, code) in {
        "step 1": term,
        "step 5": kill,
        "save 8": kill,
        "step 10": term,
        "test": kill,
    }.items():
        assert interrupted(folder, options, moment, number) == code
        saved.append(torch.load(folder / "checkpoints/last.ckpt")["global_step"])
    assert saved == [2, 4, 6, 11, 14]
    assert train(folder, *options) | {"train/loss": 0} == whole | {"train/loss": 0}
    torch.testing.assert_close(weights(folder), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert os.listdir(folder / "checkpoints") == ["last.ckpt"] and not (folder / "earlier_runs").exists()


def test_a_second_ctrl_c_ends_a_run_that_is_still_saving(entries, tmp_path):
    options = *entries[:-2], "data.num_workers=1", "trainer.max_steps=9", f"+callbacks.p._target_={__name__}.Pause"
    assert interrupted(tmp_path / "run", options, "step 0, save 1", signal.SIGINT, signal.SIGINT) == -signal.SIGINT
    assert not (tmp_path / "run/checkpoints/last.ckpt").exists()


def test_two_nodes_in_network_namespaces_train_together_under_torchrun(entries, alone, tmp_path):
    spaces = [f"litmm{os.getpid()}{letter}" for letter in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", spaces[0]], capture_output=True).returncode:
        unavailable("network namespaces need iproute2 and root")
    nodes = []
    try:
        setup = [
            f"netns add {spaces[1]}",
            f"link add wire netns {spaces[0]} type veth peer name wire netns {spaces[1]}",
        ]
        for number, space in enumerate(spaces, 1):
            setup += [
                f"-n {space} {line}"
                for line in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for line in setup:
            subprocess.run(["ip", *line.split()], check=True)
        for number, space in enumerate(spaces):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {number} --master-addr 10.77.0.1"
            torchrun += f" --local-addr 10.77.0.{number + 1}"
            overrides = (
                *entries,
                *CPU,
                "trainer=ddp",
                "trainer.devices=1",
                "trainer.num_nodes=2",
                "data.batch_size=2",
                "trainer.max_steps=20",
            )
            command = [
                "ip",
                "netns",
                "exec",
                space,
                sys.executable,
                *torchrun.split(),
                "train.py",
                *overrides,
                f"run_dir={tmp_path / 'run'}",
            ]
            own = {**os.environ, "GLOO_SOCKET_IFNAME": "wire", "LIT_MM_CACHE": str(tmp_path / space)}
            nodes.append(
                subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=own,
                    start_new_session=True,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        outputs = list(map(finished, nodes))
    finally:
        for node in nodes:
            node.terminate()
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space])
    assert [node.returncode for node in nodes] == [0, 0], outputs[0][-3000:]
    results = json.loads((tmp_path / "run/metrics.json").read_text())
    assert results["train/c/samples"] == 80 and results["test/prime/loss"] == pytest.approx(
        alone[1]["test/prime/loss"], rel=1e-3
    )


def test_the_tasks_of_srun_agree_to_skip_a_sweeps_finished_job(entries, tmp_path):
    options = "-m", *entries[:-1], "trainer=ddp", "trainer.devices=2", "mode=test", "+data.test.prime.metrics=[]"
    port = free_port()
    tasks = [spawned(tmp_path, *options, "seed=0,0", MASTER_PORT=port, **slurm_task(number, of=2)) for number in (0, 1)]
    said = [finished(task) for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0] and "has finished with these settings" in said[0], said
    assert [file.parent.name for file in tmp_path.rglob("metrics.json")] == ["0"]
