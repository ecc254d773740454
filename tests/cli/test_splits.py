"""Runs over a dataset's own splits, over val data that changes, and over evaluation data that is mostly bad."""

import shutil

import pytest
import torch

from tests.support import captions, jsonl, on_ranks, picture, refusal, train, write_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")]
QUICK = "data.metrics=[]", "data.max_new_tokens=1", "data.max_tiles=1"


def described(folder, name, numbers, caption="a box"):
    records = [{"id": n, "image": picture(folder / f"{n}.png", seed=n).name, "caption": caption} for n in numbers]
    return write_json(folder / f"{name}.jsonl", records)


def test_a_checkpoint_is_scored_on_the_samples_that_its_run_kept_out(tmp_path):
    described(tmp_path / "set", "train", range(14))
    described(tmp_path / "set", "test", [0, 14, 15])
    metrics = train(tmp_path / "run", tmp_path / "set", "data.holdout=2", "trainer.max_steps=1", *QUICK)
    assert (metrics["val/set/samples"], metrics["test/set/samples"]) == (2, 3)
    assert metrics["train/set/left_for_evaluation"] == 1
    for mode, stage in (("validate", "val"), ("test", "test")):
        again = train(tmp_path / mode, f"mode={mode}", f"ckpt={tmp_path}/run/checkpoints/last.ckpt")
        assert again[f"{stage}/set/loss"] == pytest.approx(metrics[f"{stage}/set/loss"])


def test_val_rows_that_are_added_before_a_resume_choose_the_best_anew(tmp_path):
    run, val = tmp_path / "run", described(tmp_path, "val", [8])
    given = described(tmp_path, "a", range(4)), f"data.val={val}", "model.lr=0.01", "early_stopping=1", *QUICK
    before = train(run, *given, "trainer.max_steps=3")
    described(tmp_path, "hard", range(9, 12), "zq xj vk")
    write_json(val, jsonl(val) + jsonl(tmp_path / "hard.jsonl"))
    with pytest.warns(UserWarning, match="the samples of val.val have changed"):
        after = train(run, f"ckpt={run}/checkpoints/last.ckpt", "trainer.max_steps=4")
    steps = {path.stem: torch.load(path)["global_step"] for path in (run / "checkpoints").glob("best*")}
    assert after["val/loss"] > before["val/loss"] and steps == {"best": 4, "best-before-4": 3}


def test_a_resume_in_another_folder_keeps_a_best_that_it_does_not_beat(tmp_path):
    given = described(tmp_path, "a", range(4)), f"data.val={described(tmp_path, 'val', [8])}", *QUICK
    train(tmp_path / "first", *given, "trainer.max_steps=1")
    stored = torch.load(last := tmp_path / "first/checkpoints/last.ckpt")
    best = next(state for state in stored["callbacks"].values() if "best_model_score" in state)
    best["best_model_score"] = torch.tensor(0.0)
    torch.save(stored, last)
    train(tmp_path / "second", f"ckpt={last}", "trainer.max_steps=2")
    steps = {path.stem: torch.load(path)["global_step"] for path in (tmp_path / "second/checkpoints").glob("*.ckpt")}
    assert steps == {"best": 1, "last": 2}


def test_a_validation_beyond_the_error_budget_saves_the_run_and_stops_it(tmp_path, capsys):
    run, val = tmp_path / "run", described(tmp_path / "v", "val", range(10, 20))
    for n in range(11, 20):
        (tmp_path / f"v/{n}.png").unlink()
    given = captions(tmp_path, 4)["path"], f"data.val={val}", "trainer.max_steps=1", "data.num_workers=0", *QUICK
    assert "beyond the budget of 1.0% of 10" in refusal(capsys, "train", *given, f"run_dir={run}")
    assert torch.load(run / "checkpoints/last.ckpt")["global_step"] == 1 and not (run / "metrics.json").exists()
    shutil.rmtree(tmp_path / "v")
    described(tmp_path / "v", "val", range(10, 20))
    assert train(run, f"ckpt={run}/checkpoints/last.ckpt")["val/val/samples"] == 10


def test_bad_test_samples_are_added_up_over_the_ranks(tmp_path, capfd):
    test = described(tmp_path, "t", range(6))
    for n in (4, 5):  # One for each rank, which alone would be within the budget.
        (tmp_path / f"{n}.png").unlink()
    ranks = "trainer.accelerator=cpu", "trainer.devices=2", "data.batch_size=1", "data.num_workers=0"
    with pytest.raises(SystemExit, match="1"):
        on_ranks(test, "mode=test", f"run_dir={tmp_path / 'run'}", *ranks, *QUICK)
    assert "test.t: 2 bad samples" in capfd.readouterr().err and not (tmp_path / "run/metrics.json").exists()
