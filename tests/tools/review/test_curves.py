import math

from lit_mm.tools.review.curves import curves
from lit_mm.training import step_log
from lit_mm.training.step_log import LoggedScores, LoggedStep


def points(folder, *records):
    if records:
        step_log.begin(folder, 0)
        step_log.append(folder, records)
    return {curve.name: dict(zip(curve.steps, curve.values, strict=True)) for curve in curves(folder)}


def step(number, loss, terms=1):
    return LoggedStep(number, range(number - 1, number), [["a/1"]], [loss], [terms])


def test_a_steps_loss_weighs_every_token_alike(tmp_path):
    mixed = LoggedStep(1, range(1), [["a/1", "b/1"], ["a/2"]], [1, 5, 4], [4, 2, 2])
    assert points(tmp_path, mixed) == {"train/loss": {1: 2.75}, "train/a/loss": {1: 2}, "train/b/loss": {1: 5}}


def test_counts_and_values_that_are_not_finite_are_left_out_and_a_repeated_validation_counts_once(tmp_path):
    scores = [LoggedScores(2, {"val/a/cer": cer, "val/a/samples": 9, "val/a/samples/x": 4}) for cer in (0.5, 0.25)]
    assert points(tmp_path, step(1, math.nan), step(2, 3), *scores) == {"train/loss": {2: 3}, "val/a/cer": {2: 0.25}}


def test_a_long_curve_has_true_values_with_every_peak_and_the_last_step(tmp_path):
    losses = {n: 9 if n % 101 == 0 else n * 37 % 11 / 8 for n in range(1, 9001)}
    found = points(tmp_path, *(step(n, loss) for n, loss in losses.items()))["train/loss"]
    assert found.items() <= losses.items() and {1, *range(101, 9001, 101), 9000} <= set(found) and len(found) < 4003


def test_the_steps_from_before_there_was_a_step_log_come_from_the_csv_logs_of_each_start(tmp_path):
    starts = {
        9: "0,,7,\n0,6,,0.1\n9,5,,\n9,,4.5,\n19,4,,\n19,,3.9,\n29,3.1,,\n",
        10: "19,3.5,,\n29,3,,\n39,2,,\n,",  # Resumed from step 10.
        11: "0,,1,\n",  # mode=validate
    }
    for version, rows in starts.items():
        (folder := tmp_path / f"logs/version_{version}").mkdir(parents=True)
        (folder / "metrics.csv").write_text("step,train/loss,val/loss,lr/vision\n" + rows)
    earlier = {1: 6, 10: 5, 20: 3.5, 30: 3}
    assert points(tmp_path) == {"train/loss": {**earlier, 40: 2}, "val/loss": {0: 7, 10: 4.5}}
    assert points(tmp_path, step(31, 2.5))["train/loss"] == {**earlier, 31: 2.5}


def test_a_run_without_any_log_has_no_curve(tmp_path):
    assert curves(tmp_path) == ()
