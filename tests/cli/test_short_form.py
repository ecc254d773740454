"""A dataset's path alone, the keys of its entry, and new keys without a `+`."""

import json
import random
import warnings

import pytest
import yaml

from lit_mm.cli.compose import compose, overrides_of
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.training.config.resolving import resolve
from tests.cli.test_own_project import write
from tests.support import captions, command, refusal, train

STAGES = ("train", "val", "test", "predict")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", "b.csv", "other/a.csv", "cells/x.xml", "data/split=train/0.json", "2017.v1/x.tar.gz"):
        write(name, "")


def entries(*words):
    data = compose(words).settings.data
    return {f"{stage}.{name}": entry for stage in STAGES for name, entry in data[stage].items()}


A, B, CELLS = {"path": "a.csv"}, {"path": "b.csv"}, {"path": "cells"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("data=a.csv", {"train.a": A}),
        ("data=cells", {"train.cells": CELLS}),
        ("data.path=a.csv data.val.path=b.csv", {"train.a": A, "val.b": B}),
        ("data.train.mine.path=a.csv data.holdout=2", {"train.mine": {**A, "holdout": 2}}),
        ("a.csv seed=1 other/a.csv", {"train.a": A, "train.a_2": {"path": "other/a.csv"}}),
        ("a.csv mode=test", {"test.a": A}),
        ("a.csv mode=test data.test=b.csv", {"train.a": A, "test.b": B}),
        ("a.csv mode=validate data.holdout=0.1", {"train.a": {**A, "holdout": 0.1}}),
        ("a.csv data.val=b.csv data.exclude=[7]", {"train.a": {**A, "exclude": [7]}, "val.b": B}),
        ("cells mode=predict data.limit=3 data.batch_size=2", {"predict.cells": {**CELLS, "limit": 3}}),
        (
            "a.csv b.csv data.val=cells data.train.b.limit=3 data.train.limit=2 data.limit=1 data.repeat=2",
            {
                "train.a": {**A, "limit": 2, "repeat": 2},
                "train.b": {**B, "limit": 3, "repeat": 2},
                "val.cells": {**CELLS, "limit": 1},
            },
        ),
        (
            "cells data.split=train data.val.split=val data.test=a.csv",
            {"train.cells": {**CELLS, "split": "train"}, "val.cells": {**CELLS, "split": "val"}, "test.a": A},
        ),
        (
            "a.csv data.task=ocr data.style=document data.columns.image=file",
            {"train.a": {**A, "task": "ocr", "style": "document", "columns": {"image": "file"}}},
        ),
        ("cells mode=test data.test.split=test", {"test.cells": {**CELLS, "split": "test"}}),
        ("a.csv data.val=b.csv mode=test", {"train.a": A, "val.b": B}),
        (
            "cells data.split=train data.val.split=val mode=test",
            {"train.cells": {**CELLS, "split": "train"}, "val.cells": {**CELLS, "split": "val"}},
        ),
        ("mode=test data.test.mine.path=a.csv", {"test.mine": A}),
        ("experiment=fewshot_base data.train.mine.path=a.csv ckpt=last.ckpt", {"train.mine": A}),
        ("data.train.mine=a.csv", {"train.mine": "a.csv"}),
        (
            "a.csv data.train.x=b.csv +data.val.y={path:cells,limit:1} data.test.z={path:cells} data.limit=2",
            {
                "train.a": {**A, "limit": 2},
                "train.x": {**B, "limit": 2},
                "val.y": {**CELLS, "limit": 1},
                "test.z": {**CELLS, "limit": 2},
            },
        ),
        ("a.csv data.images=2017", {"train.a": {**A, "images": "2017"}}),
        ("data.train={mine:{path:a.csv}}", {"train.mine": A}),
        ("data=custom +data.train.x=a.csv +data.train.images=b.csv", {"train.x": "a.csv", "train.images": "b.csv"}),
    ],
)
def test_a_short_line_gives_these_entries(line, expected):
    assert entries(*line.split()) == expected


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("cells/", "cells"),
        ("cells/*.xml", "cells"),
        ("shards/part-{00..09}.tar", "shards"),
        ("data/split=train/0.json", "data_0"),
        ("2017.v1", "data_2017_v1"),
        ("2017.v1/x.tar.gz", "x"),
        ("hf://datasets/owner/beans@main", "beans"),
        ("s3://bucket/my set.parquet?version=3", "my_set"),
    ],
)
def test_an_entry_is_named_after_its_file_or_folder(path, name):
    assert entries(path) == {f"train.{name}": {"path": path}}


def test_any_file_name_arrives_as_it_was_typed():
    rng = random.Random(0)
    for _ in range(4):
        path = "x" + "".join(rng.sample([*" ,='\"\\()[]{}#:é中~+@", "${seed}"], 20)) + ".csv"
        write(path, "")
        found = entries(path, f"data.val={path}")
        assert list(found.values()) == [{"path": path}] * 2


def test_a_prompt_and_a_path_need_only_the_shells_quotes():
    settings = compose(
        ["cells", "data.prompt=Say, in short (é): what?", "run_dir=a, b", "ckpt=epoch=1-step=2.ckpt"]
    ).settings
    assert settings.data["train"]["cells"]["prompt"] == "Say, in short (é): what?"
    assert (settings.run_dir, settings.ckpt) == ("a, b", "epoch=1-step=2.ckpt")


@pytest.mark.parametrize("prompt", ["2024", "[Image] What?", '"Stop" means what?', "{label}: find it"])
def test_a_prompt_is_text_however_it_starts(prompt):
    assert entries("cells", f"data.prompt={prompt}") == {"train.cells": {**CELLS, "prompt": prompt}}


def test_a_glob_that_the_shell_expanded_gets_a_warning():
    with pytest.warns(LitMMWarning, match="10 paths are 10 datasets.*quote the glob"):
        overrides_of(["a.csv"] * 10, None)


@pytest.mark.parametrize(
    "line",
    [
        "data=demo model=tiny ~data.test.vqa +root=here ++seed=1 hydra/launcher=basic data.val=null",
        "data=custom +data.train.task.path=a.csv +data.train.task.limit=2 data.test=${data.train} data.val={}",
        "+data.train.x={path:a.csv,weight:1} data.train.x.path=b.csv data.test.vqa=null",
        "data=demo,custom +data.train.x.path=a.csv,b.csv seed=1",
    ],
)
def test_a_line_that_is_written_in_full_reaches_hydra_unchanged(line):
    write("seed=1/config.yaml", "")  # As a sweep's folder may be called.
    assert overrides_of(line.split(), None, multirun=True) == line.split()


def test_a_path_joins_the_entries_of_the_users_own_files():
    write("conf/data/mine.yaml", "train: {b: {path: b.csv}}")
    write("conf/experiment/own.yaml", "# @package _global_\ndefaults: [{override /data: mine}]\nmode: test")
    write("conf/experiment/rates.yaml", "# @package _global_\nmodel: {lr: 1}")
    assert entries("a.csv", "data=mine") == {"train.b": B, "train.a": A}
    assert entries("a.csv", "experiment=own") == {"train.b": B, "test.a": A}
    assert entries("a.csv", "experiment=rates") == {"train.a": A}
    write("conf/experiment/scored.yaml", "# @package _global_\ndata: {val: {b: {path: b.csv}}}")
    assert entries("a.csv", "experiment=scored", "data.val.b.limit=2") == {"train.a": A, "val.b": {**B, "limit": 2}}


def test_a_path_or_a_key_is_not_mistaken_for_an_entry_of_the_users_file():
    write("conf/data/mine.yaml", "train: {a: {path: b.csv}, images: {path: b.csv}}")
    assert entries("a.csv", "data=mine", "data.train.images.limit=2") == {
        "train.a": B,
        "train.images": {**B, "limit": 2},
        "train.a_2": A,
    }


def test_the_entries_of_the_users_own_primary_config_stay():
    write("conf/data/mine.yaml", "train: {a: {path: a.csv}, b: {path: b.csv}}")
    write("conf/main.yaml", "defaults: [config, _self_, {override data: mine}]")
    shown = command("train", "--config-name", "main", "data.train.a.path=cells", "--cfg", "job")
    assert yaml.safe_load(shown)["data"]["train"] == {"a": CELLS, "b": B}


def test_a_name_of_the_demos_keeps_the_demo_and_says_so():
    with pytest.warns(LitMMWarning, match="train.captions is an entry of the demo"):
        assert overrides_of(["data.train.captions.path=a.csv"], None) == ["data.train.captions.path=a.csv"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("c.csv", "'c.csv' does not exist. Give the path"),
        ("data=missing/c.csv", "'missing/c.csv' does not exist"),
        ("data/split=val/0.json", "does not exist"),
        ("owner/name", "hf://datasets/owner/name"),
        ("data=a.csv,b.csv", "add -m"),
        ("a.csv data.val=a.csv,b.csv", "Give each path its own data.val="),
        ("a.csv data.holdout=0.1 data.val.images=cells", "data.val.images is for the val paths"),
        ("mode=test data.limit=3", "data.test.NAME.limit=3"),
        ("data.train.captoins=null", "Did you mean 'captions'"),
        ("a.csv holdout=0.1", "Write data.holdout=VALUE"),
        ("a.csv max_steps=5", "Write trainer.max_steps=VALUE"),
        ("a.csv epochs=3", "Did you mean trainer.max_epochs"),
        ("a.csv experimnt=x", "Did you mean experiment"),
        ("a.csv model=owner/name", "model=hf model.name=owner/name"),
        ("run/last.ckpt mode=test", "Put ckpt= or init_from="),
        ("a.csv data.test=[a.csv,b.csv]", "Give each path its own data.test="),
        ("cells data.train.cell.limit=2", "Did you mean 'cells'? Choose from: cells."),
        ("a.csv data.holdout=2 data.val.a.limit=1", "has the keys of its train entry"),
        ("a.csv data.train.limt=2", "Did you mean 'limit'"),
        ("data=demmo", "Did you mean 'demo'"),
        ("data.holdout=0.1", "data.train.NAME.holdout=0.1"),
        ("a.csv data.holdot=0.1", "Did you mean 'holdout'"),
        ("a.csv data.batchsize=2", "Did you mean 'batch_size'"),
        ("a.csv mode=test data.holdout=0.1", "is for train entries"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(line, expected):
    with pytest.raises(ConfigError) as error:
        compose(line.split())
    assert expected in str(error.value)


@pytest.mark.parametrize(
    "word", ["model.lrr=1", "trainer.max_step=1", "optimizer.beta=1", "schedule.warm=1", "logger.csv.nam=x"]
)
def test_a_wrong_key_is_still_refused_without_its_plus(word, tmp_path, capsys):
    line = refusal(capsys, "train", captions(tmp_path, 2)["path"], word, "run_dir=run")
    assert word.partition("=")[0].rpartition(".")[2] in line and "+" not in line


def test_a_run_from_a_path_is_recorded_in_full_and_its_entry_can_be_changed(tmp_path):
    path = captions(tmp_path, 6, "my photos, v=2")["path"]
    train(tmp_path / "run", path, "data.holdout=2", "data.metrics=[]", "trainer.max_steps=1", "trainer.benchmark=false")
    entry = {"path": path, "holdout": 2, "metrics": []}
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"]["train"] == {"captions": entry}

    def resumed(*words):
        with warnings.catch_warnings():
            warnings.simplefilter("error", LitMMWarning)
            return resolve(compose(["ckpt=run/checkpoints/last.ckpt", *words])).data

    assert resumed()["train"] == {"captions": entry}
    assert resumed("data.train.captions.path=a.csv")["train"] == {"captions": {**entry, **A}}
    assert [resumed("a.csv", "mode=test")[stage] for stage in STAGES] == [{}, {}, {"a": A}, {}]
    with pytest.warns(LitMMWarning, match=r"val\.captions reads data that .* was trained on"):
        train(tmp_path / "again", path, "ckpt=run/checkpoints/last.ckpt", "mode=validate", "data.metrics=[]")
    with pytest.raises(LitMMWarning, match="has no train entry 'caption' to leave out"):
        resumed("data.train.caption=null")


def test_a_resume_of_a_repeated_run_stays_out_of_the_first_runs_folder(tmp_path, monkeypatch):
    folders = []
    monkeypatch.setattr(
        "lit_mm.training.run.launch.launch", lambda request, **_: folders.append(request.settings.run_dir)
    )
    record = command("train", "a.csv", "run_dir=first", "--cfg", "job")
    for name in ("first", "again"):
        write(f"{name}/config.yaml", record)
    command("train", "--config-path=first", "--config-name=config", "ckpt=again/checkpoints/last.ckpt")
    assert folders == [str(tmp_path / "again")]


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"])
def test_only_the_first_rank_gives_hints(variable, monkeypatch):
    monkeypatch.setattr("lit_mm.training.run.launch.launch", lambda settings, **_: None)
    monkeypatch.setenv(variable, "1")
    assert "model=smolvlm" not in command("train", "a.csv")
    monkeypatch.setenv(variable, "0")
    assert "model=smolvlm" in command("train", "a.csv")


@pytest.mark.slow
def test_a_sweep_over_paths_and_a_key_makes_one_job_for_each_pair(tmp_path):
    first, second, third = (captions(tmp_path, count, f"c{count}")["path"] for count in (3, 4, 5))
    words = f"data={first},{second}", "data.limit=1,2", "-m", third, "mode=test", "data.metrics=[]", "run_dir=sweep"
    command("train", *words, "data.num_workers=0")
    jobs = []
    for job in sorted((tmp_path / "sweep").glob("*/config.yaml")):
        scores = json.loads(job.with_name("metrics.json").read_text())
        path = yaml.safe_load(job.read_text())["data"]["test"]["data"]["path"]
        jobs.append((path, scores["test/data/samples"], scores["test/captions/samples"]))
    assert jobs == [(first, 1, 1), (first, 2, 2), (second, 1, 1), (second, 2, 2)]


def test_a_sweep_goes_on_after_a_job_has_failed_and_ends_with_one_line(tmp_path, capsys):
    words = "-m", captions(tmp_path, 2)["path"], "mode=test", "data.metrics=[]", "data.num_workers=0", "run_dir=sweep"
    with pytest.raises(SystemExit, match="1"):
        command("train", *words, "data.batch_size=0,2")
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"error: the job in {tmp_path / 'sweep/0'} failed")
    assert (tmp_path / "sweep/0/error.txt").is_file() and (tmp_path / "sweep/1/metrics.json").is_file()
