"""A user's folder outside the checkout, with its own conf/."""

import csv
import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import yaml

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError, LitMMWarning
from tests.support import ROOT, captions, command, refusal, train, warm_python, write_json

SHORT = ["trainer.max_steps=1", "trainer.accelerator=cpu", "data.num_workers=0", "data.batch_size=2"]


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """first.yaml has its keys at the top, and second.yaml under `data`. Their paths are relative."""
    monkeypatch.chdir(tmp_path)
    for name, count in (("first", 3), ("second", 5)):
        path = os.path.relpath(captions(tmp_path, count, name)["path"])
        entries = {"train": {"c": {"path": path, "overlap": "keep"}}, "test": {"c": {"path": path, "metrics": []}}}
        entries["test"]["c"]["max_new_tokens"] = 2
        text = yaml.dump(entries) if name == "first" else "# @package _global_\n" + yaml.dump({"data": entries})
        write(f"conf/data/{name}.yaml", text)
    return tmp_path


def installed(*arguments):
    return warm_python(Path(sys.executable).with_name("lit-mm"), *arguments, cwd=Path.cwd()).stdout


def report_rows(folder):
    with open(Path(folder) / "report.csv") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_the_installed_command_sweeps_previews_checks_and_reports_two_dataset_files(project):
    installed("train", "-m", "data=first,second", "seed=0,1", *SHORT, "run_dir=sweep")
    scores = [json.loads((project / f"sweep/{job}/metrics.json").read_text()) for job in range(4)]
    assert [score["test/c/samples"] for score in scores] == [3, 3, 5, 5]
    installed("report", "sweep")
    losses = [score["test/c/loss"] for score in scores]
    assert [(row["data"], row["seeds"], float(row["mean"])) for row in report_rows("sweep")] == [
        ("first", "2", pytest.approx(sum(losses[:2]) / 2)),
        ("second", "2", pytest.approx(sum(losses[2:]) / 2)),
    ]
    assert "Checked 5 samples: 0 faults" in installed("check", "data=second", "~data.test.c")
    assert "with 2 samples" in installed("preview", "data=first", "data.batch_size=2", "step=0")


def test_config_dir_serves_every_command_that_takes_settings(project):
    shutil.move("conf", "my settings, é")
    flag = "--config-dir", "my settings, é"
    assert "Checked 3 samples" in command("check", "data=first", *flag, "~data.test.c")
    assert "with 2 samples" in command("preview", "data=second", *flag, "data.batch_size=2", "step=0")
    assert train(project / "run", "data=second", *flag, "trainer.max_steps=1")["test/c/samples"] == 5
    with pytest.warns(LitMMWarning, match="--config-dir has no effect on `report`"):
        assert "report.csv" in command("report", *flag, "run")


def test_a_users_experiment_model_optimizer_and_callback_files_are_found(project):
    write("conf/model/y.yaml", "kind: tiny\nwidth: 32")
    write("conf/optimizer/rms.yaml", "_target_: torch.optim.RMSprop\nalpha: 0.5")
    write("conf/callbacks/clock.yaml", "clock: {_target_: lightning.pytorch.callbacks.Timer}")
    write("conf/experiment/x.yaml", "# @package _global_\ndefaults: [{override /data: first}]\nseed: 7")
    settings = compose(["experiment=x", "model=y", "optimizer=rms", "callbacks=[clock,lr_monitor]"]).settings
    assert (settings.data["seed"], list(settings.data["train"]), settings.model["width"]) == (7, ["c"], 32)
    assert (settings.optimizer["alpha"], list(settings.callbacks)) == (0.5, ["clock", "lr_monitor"])


def test_a_file_with_the_name_of_one_of_ours_is_never_passed_over_in_silence(project, capsys):
    write("conf/config.yaml", "seed: 3")
    with pytest.warns(LitMMWarning, match="conf/config.yaml is not read"):
        assert compose(["data=first"]).settings.seed == 0
    shutil.move("conf/data/first.yaml", "conf/data/demo.yaml")
    for arguments in (["train", "data=demo"], ["train", "-m", "data=second,demo"], ["check", "data=demo"]):
        assert "conf/data/demo.yaml or lit_mm's own file of that name. Rename" in refusal(capsys, *arguments)


def test_the_checkouts_conf_and_a_copy_of_it_raise_no_warning(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    for folder in (ROOT, tmp_path):
        monkeypatch.chdir(folder)
        with warnings.catch_warnings():
            warnings.simplefilter("error", LitMMWarning)
            assert compose(["data=custom"]).settings.data["train"] == {}


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("experiment/x.yaml", "seed: 1", "Make `# @package _global_` its first line"),
        ("data/x.yaml", "data: {train: {c: a.csv}}", "make `# @package _global_` its first line"),
        ("data/x.yaml", "# @package _global_\ntrain: {c: a.csv}", "put it under `data:`"),
        ("data/x.yml", "train: {}", "only files that end in .yaml"),
        ("data/x.yaml", "train: {", "conf/data/x.yaml"),
        ("data/x1.yaml", "train: {}", "unknown data 'x'. Did you mean 'x1'"),
    ],
)
def test_a_file_that_would_set_nothing_is_refused_with_the_fix(project, file, text, expected):
    write(f"conf/{file}", text)
    group = file.partition("/")[0]
    with pytest.raises(ConfigError, match=expected):
        compose([f"{group}=x", *["data=first"] * (group != "data")])


@pytest.mark.slow
def test_a_saved_config_without_the_newer_keys_runs_again(project):
    first = train(project / "run", "data=first", "trainer.max_steps=2")
    saved = yaml.safe_load((project / "run/config.yaml").read_text())
    for key in ("optimizer", "schedule", "callbacks", "choices"):
        del saved[key]
    write("old/config.yaml", yaml.dump(saved))
    command("train", "--config-path", "old", "--config-name", "config", "run_dir=again")
    assert json.loads((project / "again/metrics.json").read_text())["test/c/loss"] == first["test/c/loss"]


def labels(folder, configs):
    for job, config in enumerate(configs):
        write_json(folder / f"{job}/config.yaml", config)
        write_json(folder / f"{job}/metrics.json", {"val/e/loss": job})
    command("report", folder)
    rows = report_rows(folder)
    return [(*list(row.values())[: list(row).index("entry")], row["seeds"]) for row in rows]


def test_rows_are_labelled_by_the_shortest_end_of_the_path_that_tells_them_apart(tmp_path):
    paths = ["/d/a.json", "/d/a.json", "/d/x/b.json", "/d/y/b.json"]
    configs = [{"seed": seed, "data": {"train": {"e": {"path": path}}}} for seed, path in enumerate(paths)]
    assert labels(tmp_path / "new", [{**config, "choices": {"data": "custom"}} for config in configs]) == [
        ("train.e.path=a.json", "2"),
        ("train.e.path=x/b.json", "1"),
        ("train.e.path=y/b.json", "1"),
    ]
    assert labels(tmp_path / "released", configs)[0] == ("train.e.path=a.json", "2")


def test_jobs_that_differ_only_in_val_entries_are_not_seeds(tmp_path):
    configs = [{"data": {"val": {"e": {"limit": limit}}}} for limit in (1, 2)]
    assert labels(tmp_path, configs) == [("val.e.limit=1", "1"), ("val.e.limit=2", "1")]


def test_a_groups_file_stands_for_its_keys_but_not_for_one_that_is_swept_too(tmp_path):
    configs = [
        {"choices": {"model": name}, "model": {"width": width, "lr": lr}}
        for name, width in (("a", 32), ("b", 64))
        for lr in (1, 2)
    ]
    assert labels(tmp_path, configs) == [("a", "1", "1"), ("a", "2", "1"), ("b", "1", "1"), ("b", "2", "1")]
