"""Which setting wins, what a checkpoint supplies, and what is said of a key that has no effect."""

import json
import shutil
import warnings

import pytest
import torch
import yaml
from torchmetrics import Metric

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.metrics.answers import ExactMatch
from lit_mm.tasks.caption import Caption
from lit_mm.tasks.fewshot_classification import FewshotClassification
from lit_mm.training.checkpoint.saving import direction_of
from lit_mm.training.config.resolving import resolve
from tests.cli.test_own_project import write
from tests.released import cases
from tests.support import captions, coco, command, module, refusal, train


class MyCaption(Caption):
    pass


class Lookalikes(FewshotClassification):
    pass


class Mistakes(ExactMatch):
    higher_is_better = False


class Silent(Metric):
    def update(self, predictions, targets):
        pass

    def compute(self):
        return torch.zeros(())


def last(folder):
    return folder / "checkpoints/last.ckpt"


def weights(folder):
    return torch.load(last(folder), weights_only=True)["state_dict"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its entries have names of the demo's, in another order."""
    folder = tmp_path_factory.mktemp("run")
    options = ["data=custom", "data.batch_size=2", "seed=3", "model.width=32", "optimizer=sgd", "schedule=constant"]
    options += [f"+data.train.{name}.path={captions(folder, 6, name)['path']}" for name in ("vqa", "captions")]
    options += ["+data.train.vqa.holdout=2", "+data.train.vqa.metrics=[]", "model.warmup=0", "data.template=mistral"]
    options += [f"+data.test.t.path={captions(folder, 3, 'fewshot_test')['path']}", "+data.test.t.max_new_tokens=2"]
    options += ["trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=0.1"]
    return folder / "run", options, train(folder / "run", *options, "trainer.max_steps=2")


@pytest.mark.parametrize(("mode", "stage"), [("test", "test/"), ("validate", "val/")])
def test_a_checkpoint_alone_is_scored_on_its_own_entries(run, tmp_path, mode, stage):
    results = train(tmp_path, f"mode={mode}", f"ckpt={last(run[0])}")
    assert results == pytest.approx({key: value for key, value in run[2].items() if key.startswith(stage)})
    assert len(results) > 3 and not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_a_checkpoint_alone_resumes_to_the_weights_of_an_unbroken_run(run, tmp_path):
    train(tmp_path / "whole", *run[1], "trainer.max_steps=5")
    train(tmp_path / "resumed", f"ckpt={last(run[0])}", "trainer.max_steps=5")
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_rate_that_is_typed_at_a_resume_moves_the_weights(run, tmp_path):
    moved = {}
    for rate in (0.01, 0.03):
        train(tmp_path / str(rate), f"ckpt={last(run[0])}", "trainer.max_steps=3", f"model.lr={rate}")
        moved[rate] = weights(tmp_path / str(rate))["model.lm_head.weight"] - weights(run[0])["model.lm_head.weight"]
    assert float(moved[0.03].norm() / moved[0.01].norm()) == pytest.approx(3, rel=1e-2)  # SGD's step is linear in it.


def test_a_length_in_epochs_replaces_the_checkpoints_in_steps(run):
    trainer = resolve(compose([f"ckpt={last(run[0])}", "trainer.max_epochs=5"])).trainer
    assert (trainer["max_steps"], trainer["max_epochs"], trainer["accumulate_grad_batches"]) == (-1, 5, 2)


def test_the_checkpoints_entries_can_be_changed_joined_removed_or_replaced(run):
    def entries(*overrides):
        return resolve(compose(["mode=test", f"ckpt={last(run[0])}", *overrides])).data["test"]

    (stored,) = entries().values()
    assert entries("+data.test.t.limit=2", "+data.test.u=u.csv") == {"t": {**stored, "limit": 2}, "u": "u.csv"}
    assert entries("+data.test.t=null", "+data.test.u=u.csv") == {"t": None, "u": "u.csv"}
    assert list(entries("data=demo")) == ["captions", "vqa"]


def test_an_experiment_and_a_users_file_count_as_typed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("conf/experiment/inner.yaml", "# @package _global_\ndata: {template: null}")
    write("conf/experiment/outer.yaml", "# @package _global_\ndefaults: [inner]")
    write("conf/data/mine.yaml", "template: chatml\ntrain: {c: c.csv}")
    write("conf/model/wide.yaml", "kind: tiny\nwidth: 64")
    start = f"init_from={last(run[0])}"
    for override, template in (("seed=0", "mistral"), ("experiment=outer", None), ("data=mine", "chatml")):
        assert resolve(compose([start, override])).data["template"] == template
    with pytest.raises(ConfigError, match=r"model\.width is 64 in this run, and was 32"):
        resolve(compose([start, "model=wide"]))


def test_a_test_in_a_form_that_needs_other_tokens_is_refused(run, tmp_path, capsys):
    line = refusal(capsys, "train", "mode=test", f"ckpt={last(run[0])}", "data.codec=bins", f"run_dir={tmp_path}")
    assert "with this data.codec the model would have other tokens" in line


@pytest.mark.slow
def test_a_released_checkpoint_alone_resumes_and_tests_as_it_did_with_its_settings(tmp_path):
    checkpoint = cases.unpack_checkpoint("packed", cases.copy_inputs(tmp_path))
    with pytest.warns(LitMMWarning, match="too old to hold its run's length"):
        assert resolve(compose([f"ckpt={checkpoint}"])).model["dtype"] == "float32"
    scores = train(tmp_path / "tested", "mode=test", f"ckpt={checkpoint}")
    released = cases.recorded("packed", "score")["scores"]
    assert {key: scores[key] for key in released} == pytest.approx(released, rel=2e-3)
    results = train(tmp_path / "resumed", f"ckpt={checkpoint}", f"trainer.max_steps={cases.LAST_STEP}")
    assert results["train/loss"] == pytest.approx(cases.recorded("packed", "resume")["loss"], rel=2e-3)


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        (("data", "train", "vqa", "task"), f"{__name__}.MyCaption", f"data.train.vqa.task={__name__}.MyCaption"),
        (("data", "codec"), "nowhere.Codec", "data.codec=nowhere.Codec"),
        (("optimizer",), {"_target_": "torch.optim.RMSprop"}, "optimizer._target_=torch.optim.RMSprop"),
        (("schedule",), {"name": "nowhere.Schedule"}, "schedule._target_=nowhere.Schedule"),
        (("model", "kind"), "nowhere.Recipe", "model.kind=nowhere.Recipe"),
    ],
)
def test_a_class_outside_the_package_must_be_named_again(run, tmp_path, key, value, fix):
    checkpoint = torch.load(last(run[0]), weights_only=True)
    section = checkpoint["lit_mm"]
    for name in key[:-1]:
        section = section[name]
    section[key[-1]] = value
    checkpoint["lit_mm"]["run"]["trainer"]["callbacks"] = [{"_target_": "nowhere.Callback"}]
    torch.save(checkpoint, tmp_path / "own.ckpt")
    with pytest.raises(ConfigError, match="would be imported") as error:
        resolve(compose([f"ckpt={tmp_path / 'own.ckpt'}"]))
    assert f"pass {fix}." in str(error.value)
    assert "callbacks" not in resolve(compose([f"ckpt={tmp_path / 'own.ckpt'}", fix])).trainer


def test_training_data_is_read_for_the_tasks_that_show_references_whatever_their_names(run, tmp_path):
    assert "fewshot_test" in str(run[1])
    assert resolve(compose(["mode=test", f"ckpt={last(run[0])}"])).data["train"] == {}
    images = {key: [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20])] for key in range(2)}
    entries = [f"+data.{stage}.e.path={coco(tmp_path, images, stage)['path']}" for stage in ("train", "test")]
    task = f"+data.test.e.task={__name__}.Lookalikes"
    assert train(tmp_path / "run", "mode=test", "data=custom", *entries, task)["test/e/samples"] == 4


@pytest.mark.slow
def test_a_runs_record_writes_to_its_run_dir(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(run[0], tmp_path / "hydra.run")
    record = yaml.safe_load((folder / "config.yaml").read_text()) | {"run_dir": "own"}
    write(folder / "config.yaml", yaml.dump(record, sort_keys=False))
    for more, written in (([], tmp_path / "own"), ([f"run_dir={folder}"], folder)):
        (written / "metrics.json").unlink(missing_ok=True)
        command("train", "--config-path", folder, "--config-name", "config", *more)
        assert json.loads((written / "metrics.json").read_text())["test/t/loss"] == run[2]["test/t/loss"]
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["+early_stoping=3"], "`early_stoping` or refers to it, so it has no effect. Did you mean 'early_stopping'"),
        (["+checkpoint.every_n_step=3"], "`checkpoint.every_n_step` .* Did you mean 'every_n_steps'"),
        (["+mine={a:{b:1,c:2}}", "seed=${mine.a.b}"], "`mine.a.c`"),
        (["+mine={a:1,b:2}"], "`mine`"),
    ],
)
def test_a_key_that_nothing_reads_is_named(overrides, expected):
    with pytest.warns(LitMMWarning, match=f"nothing reads {expected}") as caught:
        compose(overrides)
    assert len([item for item in caught if item.category is LitMMWarning]) == 1


def test_a_key_that_is_referred_to_is_not_named():
    with warnings.catch_warnings():
        warnings.simplefilter("error", LitMMWarning)
        compose(["experiment=finetune", "root=here", "+name=a", "hydra.run.dir=${name}"])
        compose(["+mine.a=1", "+mine.b=${.a}", "seed=${oc.select:mine.b,0}", "+all.x=1", "+trainer.x=${all}"])


def test_settings_that_need_a_val_entry_are_named_without_one(tmp_path):
    options = "data=custom", f"+data.train.c.path={captions(tmp_path, 2)['path']}", "early_stopping=2"
    with pytest.warns(LitMMWarning, match="without a val entry, early_stopping can have no effect"):
        train(tmp_path / "run", *options, f"+logger.csv.save_dir={tmp_path / 'elsewhere'}")
    assert list((tmp_path / "elsewhere").rglob("metrics.csv"))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("sed=1", "Did you mean seed? To add a key of your own, write +sed="),
        ("+seed=1", "already at 'seed'"),
        ("checkpoint=null", "`checkpoint` is a section"),
        ("checkpoint.every_n_steps=2.5", "checkpoint: every_n_steps must be a whole number"),
        ("seed=(", "cannot read `seed=(`"),
        ("seed=1,2", "--multirun"),
        ("run_dir=${nothing}", "nothing"),
        ("hydra/launcher=none", "hydra/launcher/none"),
    ],
)
def test_hydras_own_errors_are_one_line(override, expected, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = refusal(capsys, "train", override)
    assert line.startswith("error: ") and expected in line


def test_the_metric_says_which_way_is_better(tmp_path):
    metrics = ["cer", "rouge_l", f"{__name__}.Mistakes", f"{__name__}.Silent"]
    data = module(val={"e": {**captions(tmp_path, 2), "metrics": metrics}})
    expected = {"loss/novel": "min", "cer/base": "min", "rouge_l/loss": "max", "Mistakes": "min"}
    assert {score: direction_of(f"val/e/{score}", data) for score in expected} == expected
    with pytest.warns(LitMMWarning, match="does not say which way is better, so higher is taken"):
        assert direction_of("val/e/Silent", data) == "max"
