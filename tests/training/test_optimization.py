import math
import signal

import pytest
import torch
from lightning import Callback

from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.models.options import Choice
from lit_mm.models.recipes import RECIPES
from lit_mm.models.tuning import Tuning
from lit_mm.training.checkpoint.record import check_named_class
from tests.support import captions, refusal, train

STEP_LR = "schedule._target_=torch.optim.lr_scheduler.StepLR"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = captions(tmp_path_factory.mktemp("data"), 6)["path"]
    return "data=custom", f"+data.train.c.path={path}", "data.batch_size=2", "model.width=32"


def last(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)


def test_the_defaults_are_the_released_adamw_and_cosine_to_the_bit():
    model = torch.nn.Linear(1, 1)
    released = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), foreach=True)
    ours = Tuning().optimizer(model)
    assert (type(ours), ours.defaults) == (type(released), released.defaults)
    factor = Tuning(warmup=7, final_lr_ratio=0.3).schedule(107)
    cosine = [0.3 + (1 - 0.3) * (1 + math.cos(math.pi * (step / 100))) / 2 for step in range(101)]
    assert [factor(step) for step in range(108)] == [(step + 1) / 7 for step in range(7)] + cosine


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (Choice("constant"), [1, 1, 1, 1]),
        (Choice("linear"), [1, 0.75, 0.5, 0.25]),
        (Choice("torch.optim.lr_scheduler.StepLR", {"step_size": 2, "gamma": 0.5}), [1, 1, 0.5, 0.5]),
        (Choice("torch.optim.lr_scheduler.CosineAnnealingLR", {"eta_min": 0.05}), [1, 0.92678, 0.75, 0.57322]),
        (Choice("transformers.get_linear_schedule_with_warmup", {"num_warmup_steps": 0}), [1, 0.75, 0.5, 0.25]),
    ],
)
def test_a_schedule_follows_the_warm_up_and_depends_on_the_step_alone(choice, expected):
    factor = Tuning(lr=0.1, warmup=2).schedule(6, choice)
    assert [factor(step) for step in reversed(range(6))][::-1] == pytest.approx([0.5, 1, *expected], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "state", "rate"),
    [
        (["optimizer=sgd", "schedule=constant", "callbacks=[lr_monitor]"], "momentum_buffer", 1),
        (["optimizer=adafactor", "schedule=linear", "model.final_lr_ratio=0.5"], "step", 0.5),
        (["+optimizer._target_=torch.optim.RMSprop", STEP_LR, "+schedule.step_size=2"], "square_avg", 0.01),
    ],
)
def test_any_optimizer_and_schedule_keep_the_parts_rates_and_resume_exactly(data, tmp_path, choice, state, rate):
    options = *data, *choice, "trainer.max_steps=6", "model.warmup=2"
    train(tmp_path / "whole", *options)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "cut", *options, f"+callbacks.stop._target_={__name__}.StopAt", "+callbacks.stop.step=4")
    assert last(tmp_path / "cut")["global_step"] == 4
    train(tmp_path / "cut", *options, f"ckpt={tmp_path / 'cut/checkpoints/last.ckpt'}")
    whole = last(tmp_path / "whole")
    torch.testing.assert_close(last(tmp_path / "cut")["state_dict"], whole["state_dict"], atol=0, rtol=0)
    (optimizer,) = whole["optimizer_states"]
    assert state in optimizer["state"][0] and "exp_avg" not in optimizer["state"][0]
    assert {group["part"]: group["lr"] for group in optimizer["param_groups"]} == pytest.approx(
        {"vision": 2e-4 * rate, "projector": 2e-3 * rate, "language": 2e-3 * rate}
    )
    assert {group["weight_decay"] for group in optimizer["param_groups"]} == {0, 0.05}


@pytest.mark.slow
def test_a_resume_keeps_the_checkpoints_optimizer_and_is_warned_of_another_schedule(data, tmp_path, capsys):
    train(tmp_path, *data, "optimizer=sgd", "trainer.max_steps=1")
    resume = *data, f"ckpt={tmp_path / 'checkpoints/last.ckpt'}", "trainer.max_steps=2"
    for other in (["optimizer=adamw"], ["optimizer=sgd", "optimizer.momentum=0.5"]):
        line = refusal(capsys, "train", f"run_dir={tmp_path}", *resume, *other)
        assert "sgd (momentum=0.9)" in line and "pass optimizer=sgd" in line and "init_from" in line
    with pytest.warns(LitMMWarning, match="schedule cosine, and goes on with constant"):
        train(tmp_path, *resume, "schedule=constant")


def test_the_short_named_callbacks_run(data, tmp_path):
    every = "callbacks=[lr_monitor,device_stats,model_summary]"
    train(tmp_path, *data, every, "trainer.max_steps=1", "trainer.log_every_n_steps=1")
    logged = next(tmp_path.rglob("metrics.csv")).read_text()
    assert "lr-AdamW/pg1" in logged and "DeviceStatsMonitor" in logged


class Unloadable:
    processor = "tiny"

    def build(self):
        raise AssertionError("the model was loaded")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optimizer=adam", "unknown optimizer 'adam'. Did you mean 'adamw'"),
        ("callbacks=[lr_moniter]", "Did you mean 'lr_monitor'"),
        ("optimizer=sgd +optimizer.momentun=1", "Did you mean 'momentum'"),
        ("optimizer=sgd optimizer.momentum=-1", "cannot build the sgd optimizer"),
        ("optimizer._target_=torch.optim.Nope", "cannot import the optimizer"),
        ("optimizer._target_=torch.nn.Identity", "does not give a torch optimizer"),
        ("+optimizer.lr=1", "Set model.lr"),
        ("optimizer._target_=torch.optim.Rprop model.weight_decay=0.1", "has no weight decay"),
        ("+schedule.gamma=1", "has no option 'gamma'"),
        ("schedule=constant model.final_lr_ratio=0.1", "does not use model.final_lr_ratio"),
        (STEP_LR, "step_size"),
        (f"{STEP_LR} +schedule.step_size=0", "fails after 0 steps"),
        ("schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "follows the step, and no score"),
        ("+callbacks.mine._target_=no.Such", "callbacks.mine: "),
        ("+callbacks.mine.patience=1", "names a Lightning callback"),
        ("+callbacks._target_=lightning.pytorch.callbacks.Timer", "under a name of its own"),
        ("trainer.val_check_interval=4", "longer than an epoch, which has 3 batches"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(data, tmp_path, capsys, overrides, expected):
    model = "~model", f"+model.kind={__name__}.Unloadable"
    assert expected in refusal(capsys, "train", f"run_dir={tmp_path}", *data[:3], *model, *overrides.split())


def test_only_a_class_outside_the_package_needs_trust():
    for ours in ("tiny", "lit_mm.models.recipes.Tiny"):
        check_named_class(ours, RECIPES, False, "--trust")
    for other in ("mine.Model", "lit_mm.models.recipes.torch.load"):
        with pytest.raises(ConfigError, match="pass --trust"):
            check_named_class(other, RECIPES, False, "--trust")
