import csv
import json
import shutil

import pytest
import torch
import yaml

from lit_mm.tools.report import t_quantile
from tests.support import coco, command, on_ranks, refusal, train, warm_python, write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*has only")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    images = {key: [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20]), ("ant", [0, 25, 20, 45])] for key in range(8)}
    entries = ["data=custom", "data.batch_size=4"]
    for stage in ("train", "test"):
        entries += [
            f"+data.{stage}.e.path={coco(folder, images, stage)['path']}",
            f"+data.{stage}.e.task=fewshot_classification",
        ]
    train(folder / "base", "experiment=fewshot_base", *entries, "data.fewshot.novel=[dog]", "trainer.max_steps=2")
    return folder, [
        "experiment=fewshot_novel",
        *entries,
        "data.fewshot.novel=[dog]",
        f"init_from={folder / 'base/checkpoints/last.ckpt'}",
        "trainer.max_steps=3",
    ]


def manifest(folder):
    return json.loads((folder / "novel_sample_dict.json").read_text())


@pytest.mark.slow
def test_a_moved_checkpoint_is_tested_with_its_own_shots(base, tmp_path, capsys):
    first = train(tmp_path / "novel", *base[1], "data.fewshot.k_shot=1", "data.fewshot.balanced=false")
    assert first["train/e/samples"] == 12 and {"test/e/accuracy/base", "test/e/accuracy/novel"} <= set(first)
    moved = shutil.move(tmp_path / "novel/checkpoints/last.ckpt", tmp_path)
    options = [item for item in base[1] if not item.startswith(("init_from", "+data.train"))]
    shown = command(
        "train",
        *options,
        "mode=test",
        f"ckpt={moved}",
        "data.fewshot.seed=7",
        "++data.fewshot.near_copy_seconds=0",
        f"run_dir={tmp_path / 'test'}",
        "data.num_workers=0",
    )
    assert "Using the shots stored in the checkpoint (k_shot=1, seed=42)" in shown
    assert "near_copy_seconds: 0" in (tmp_path / "test/config.yaml").read_text()
    assert manifest(tmp_path / "test") == manifest(tmp_path / "novel")
    assert json.loads((tmp_path / "test/metrics.json").read_text())["test/e/loss"] == pytest.approx(
        first["test/e/loss"]
    )


def test_zero_shots_only_tests(base, tmp_path):
    assert train(tmp_path, *base[1], "data.fewshot.k_shot=0")["test/e/samples"] == 24
    assert not (tmp_path / "checkpoints").exists()


def test_weights_that_saw_a_novel_category_are_refused(base, tmp_path, capsys):
    line = refusal(capsys, "train", *base[1], "data.fewshot.novel=[dog,cat]", f"run_dir={tmp_path}")
    assert "has trained on cat, which this run calls novel" in line


@pytest.mark.slow
def test_a_sweep_of_ddp_jobs_gives_each_its_own_folder_and_config(base, tmp_path):
    ddp = "trainer=ddp", "trainer.devices=2", "trainer.accelerator=cpu", "data.num_workers=0"
    on_ranks("-m", *base[1], *ddp, "data.fewshot.k_shot=1,2", f"run_dir={tmp_path}")
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["0", "1"]
    for folder, k in ((tmp_path / "0", 1), (tmp_path / "1", 2)):
        assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["fewshot"]["k_shot"] == k
        assert (
            len(manifest(folder)["dog"]) == k
            and json.loads((folder / "metrics.json").read_text())["train/e/samples"] == 24
        )
        assert torch.load(folder / "checkpoints/last.ckpt")["MultimodalDataModule"]["stream"]["global_batch"] == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=parallel"], ["hydra/launcher=submitit_local"]], ids=["joblib", "submitit"]
)
def test_a_launcher_runs_the_other_jobs_when_one_fails_and_the_report_names_it(base, tmp_path, launcher):
    done = warm_python(
        "train.py",
        "-m",
        *launcher,
        *base[1],
        "data.num_workers=0",
        "data.fewshot.k_shot=-1,1",
        f"run_dir={tmp_path}",
        check=False,
    )
    shown = command("report", tmp_path)
    assert done.returncode and f"Failed, and left out: {tmp_path / '0'}: fewshot: k_shot must be" in shown, done.stderr
    assert "novel" in shown and (tmp_path / "report.png").stat().st_size > 5000


def test_the_report_gives_means_and_intervals_and_no_formula(tmp_path):
    for job, (k, seed, score) in enumerate([(1, 0, 0.2), (1, 1, 0.4), (1, 2, 0.6), (10, 0, 0.9), (5, 0, 0.7)]):
        write_json(tmp_path / f"{job}/config.yaml", {"run_dir": job, "data": {"fewshot": {"k_shot": k, "seed": seed}}})
        write_json(tmp_path / f"{job}/metrics.json", {"test/e/map/=1+1": score, "test/e/samples": 5, "val/loss": 1})
    command("report", tmp_path)
    with open(tmp_path / "report.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["k_shot"], row["part"], row["seeds"]) for row in rows] == [
        ("1", "'=1+1", "3"),
        ("5", "'=1+1", "1"),
        ("10", "'=1+1", "1"),
    ]
    assert (float(rows[0]["mean"]), float(rows[0]["ci95"]), rows[1]["ci95"]) == (
        pytest.approx(0.4),
        pytest.approx(0.4968, abs=1e-4),
        "",
    )


def test_t_quantiles_are_those_of_the_tables():
    assert [t_quantile(n) for n in (1, 2, 3, 4, 9, 30)] == pytest.approx(
        [12.706, 4.303, 3.182, 2.776, 2.262, 2.042], abs=1e-3
    )
