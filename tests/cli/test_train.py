import csv
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest
import torch
import yaml
from lightning import Callback

from tests.families.zoo import saved
from tests.support import ROOT, captions, chat, command, jsonl, on_ranks, picture, python, refusal, train, write_json


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    entries = [f"+data.{stage}.c.path={captions(folder, 6, stage)['path']}" for stage in ("train", "val", "test")]
    overrides = ["data=custom", *entries, "data.batch_size=2", "data.template=mistral", "model.width=32"]
    return folder, entries, train(folder / "run", *overrides, "trainer.max_steps=5")


@pytest.mark.slow
def test_a_run_folder_holds_config_checkpoints_logs_metrics_and_predictions(run):
    folder, results = run[0] / "run", run[2]
    assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["seed"] == 0
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 5
    assert (results["test/c/samples"], results["train/c/samples"]) == (6, 10)
    lines = jsonl(folder / "predictions/c.jsonl")
    assert [line["key"] for line in lines] == [f"c/{n}" for n in range(6)]
    assert {"image", "prompt", "prediction"} <= set(lines[0])
    with open(next(folder.rglob("metrics.csv"))) as file:
        assert {"train/c/loss", "val/c/loss", "lr/vision"} <= set(next(csv.reader(file)))


def test_testing_takes_model_and_template_from_a_moved_checkpoint(run, tmp_path):
    moved = shutil.copy(run[0] / "run/checkpoints/best.ckpt", tmp_path)
    results = train(tmp_path / "test", "mode=test", f"ckpt={moved}", "data=custom", run[1][2])
    assert results["test/c/loss"] == pytest.approx(run[2]["test/c/loss"], rel=1e-5)


def test_predicting_needs_only_images_and_a_prompt(run, tmp_path):
    picture(tmp_path / "photos/a.png")
    entry = (
        f"+data.predict.p.path={tmp_path / 'photos'}",
        "+data.predict.p.prompt=Colour",
        "+data.predict.p.max_new_tokens=3",
    )
    train(tmp_path / "out", "mode=predict", f"ckpt={run[0] / 'run/checkpoints/last.ckpt'}", "data=custom", *entry)
    (line,) = jsonl(tmp_path / "out/predictions/p.jsonl")
    assert (line["key"], line["prompt"], line["image"]) == ("p/a", "Colour", str(tmp_path / "photos/a.png"))


@pytest.mark.slow
def test_early_stopping_ends_a_run_that_no_longer_improves(run, tmp_path):
    train(
        tmp_path,
        "data=custom",
        *run[1][:2],
        "model.lr=1e-30",
        "model.vision_lr=null",
        "early_stopping=2",
        "trainer.max_epochs=50",
    )
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 3


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("++data.train.c.path=nowhere", "nowhere does not exist. Set `path`"),
        ("+data.train.c.wieght=2", "unknown key 'wieght'. Did you mean 'weight'"),
        ("+data.train.c.task=captoin", "unknown task 'captoin'. Did you mean 'caption'"),
        (
            "+data.train.c.task=vqa",
            "needs answers, and this captions data has none. Set `task` to one of: caption, pretrain",
        ),
        ("+data.train.c.task={name:caption,split:1}", "Did you mean 'split_lines'"),
    ],
)
def test_a_mistake_in_an_entry_is_one_line_before_the_model_loads(run, tmp_path, capsys, override, expected):
    unloadable = "model=smolvlm", f"model.name={tmp_path / 'no model'}"
    line = refusal(capsys, "train", f"run_dir={tmp_path}", *unloadable, "data=custom", run[1][0], override)
    assert line.startswith("error: train.c: ") and expected in line


@pytest.mark.slow
def test_ddp_survives_a_rank_that_has_only_text(tmp_path):
    picture(tmp_path / "a.png")
    path = write_json(tmp_path / "c.json", [chat("<image>What?", "a box", image="a.png"), chat("Hi", "Hello")])
    options = (
        "data=custom",
        f"+data.train.c.path={path}",
        f"+data.test.c.path={path}",
        "+data.test.c.overlap=keep",
        "trainer.max_steps=4",
        "data.num_workers=0",
    )
    on_ranks(
        *options,
        "data.batch_size=1",
        "trainer=ddp",
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        f"run_dir={tmp_path / 'ddp'}",
    )
    alone = train(tmp_path / "alone", *options, "data.batch_size=2")
    results = yaml.safe_load((tmp_path / "ddp/metrics.json").read_text())
    assert results["test/c/loss"] == pytest.approx(alone["test/c/loss"], rel=1e-3)


def test_the_garbage_collector_rests_only_during_the_imports():
    script = """
import gc
from lit_mm.cli import heavy_imports
with heavy_imports():
    print(gc.isenabled())
print(gc.isenabled(), gc.get_freeze_count() > 0)
"""
    assert python("-c", script).stdout.split() == ["False", "True", "True"]


@pytest.mark.slow
def test_dump_and_help_start_without_torch(tmp_path):
    path = captions(tmp_path, 1)["path"]
    for arguments in (["dump", path], ["--help"], ["train", "--help"]):
        imported = python("-X", "importtime", "-m", "lit_mm", *arguments).stderr
        assert "lit_mm.cli" in imported and "| torch\n" not in imported.replace("  ", "").replace("|torch", "| torch")


@pytest.mark.slow
def test_the_wheel_trains_from_an_empty_folder(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", next(tmp_path.glob("*.whl"))
    )
    templates = [path for path in (ROOT / "lit_mm").rglob("*") if path.suffix in (".html", ".css", ".js")]
    assert templates and all((tmp_path / "site" / path.relative_to(ROOT)).is_file() for path in templates)
    (tmp_path / "empty").mkdir()
    # -S leaves out the .pth file of the editable install, so that only the wheel can serve.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    arguments = [
        "train",
        "trainer.max_steps=1",
        "trainer.limit_val_batches=1",
        "trainer.limit_test_batches=1",
        "run_dir=out",
    ]
    line = [sys.executable, "-S", tmp_path / "site/bin/lit-mm", *arguments]
    done = subprocess.run(
        line, cwd=tmp_path / "empty", env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Results" in done.stdout, done.stderr[-2000:]
    assert str(ROOT) + "/lit_mm" not in done.stderr and (tmp_path / "empty/out/metrics.json").is_file()


class Terminator(Callback):
    def on_validation_batch_start(self, *_):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_sigterm_in_validation_saves_at_once_and_the_resume_goes_on_in_that_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["data=custom", *run[1][:2], "data.batch_size=2", "trainer.max_epochs=3"]
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "cut", *options, f"+trainer.callbacks=[{{_target_:{__name__}.Terminator}}]")
    command("train", *options, "trainer.accelerator=cpu", "data.num_workers=0", "ckpt=cut/checkpoints/last.ckpt")
    train(tmp_path / "whole", *options)
    cut, whole = (torch.load(tmp_path / name / "checkpoints/last.ckpt") for name in ("cut", "whole"))
    assert cut["global_step"] == whole["global_step"] == 9
    torch.testing.assert_close(cut["state_dict"], whole["state_dict"], atol=0, rtol=0)


def test_testing_in_a_runs_folder_keeps_its_record(run, tmp_path):
    folder = shutil.copytree(run[0] / "run", tmp_path / "run")
    entry = run[1][2].replace(".c.", ".other.")
    results = train(folder, "mode=test", f"ckpt={folder / 'checkpoints/last.ckpt'}", "data=custom", entry)
    assert {"test/other/loss", *run[2]} <= set(results)
    assert (folder / "config.yaml").read_text() == (run[0] / "run/config.yaml").read_text()


def test_text_alone_trains_when_only_the_projector_does(tmp_path):
    path = write_json(tmp_path / "c.json", [chat("Hi", "Hello")])
    assert (
        train(tmp_path / "run", "data=custom", f"+data.train.c.path={path}", "model.freeze=[vision,language]")[
            "train/loss"
        ]
        > 0
    )


def test_a_wrong_monitor_or_model_group_is_refused_before_training(run, tmp_path, capsys):
    options = "train", f"run_dir={tmp_path}", "data=custom", *run[1]
    assert "Did you mean 'val/c/cider'" in refusal(capsys, *options, "checkpoint.monitor=val/c/cidre")
    assert "Pass model=tiny" in refusal(
        capsys, *options, "model=composed", f"init_from={run[0] / 'run/checkpoints/last.ckpt'}"
    )


@pytest.mark.slow
def test_a_tower_with_layers_that_never_run_trains_on_two_ranks_and_resumes_on_one(tmp_path):
    model = saved("llava_next", tmp_path / "model")
    options = "model=hf", f"model.name={model}", "model.freeze=[]", "data=custom", "data.num_workers=0"
    options += (f"+data.train.c.path={captions(tmp_path, 8)['path']}",)
    ddp = "trainer=ddp", "trainer.devices=2", "trainer.accelerator=cpu", "data.batch_size=1", "trainer.max_steps=3"
    on_ranks(*options, *ddp, f"run_dir={tmp_path / 'run'}")
    last = tmp_path / "run/checkpoints/last.ckpt"
    train(tmp_path / "run", *options, "data.batch_size=2", "trainer.max_steps=4", f"ckpt={last}")
    assert torch.load(last, weights_only=True)["global_step"] == 4
