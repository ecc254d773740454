"""Whole DPO runs: their reference, on one rank and on two, and after a resume."""

import csv
import json
import math
import re

import pytest
import torch
from transformers import AutoModelForImageTextToText

from lit_mm import Pipeline, PipelineTrainer
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.training.losses.dpo import SCORES
from tests.support import command, jsonl, terminal, train, write_json
from tests.training.pairs import pair_file, pair_records
from tests.training.pretrained import LORA, assert_same_training, on, saved_base
from tests.training.test_sharded_strategy import on_two_ranks

pytestmark = pytest.mark.slow

QUIETLY = "trainer.enable_progress_bar=false", "trainer.accelerator=cpu", "data.num_workers=0"
STEADY = "optimizer=sgd", "schedule=constant", "model.warmup=0", "model.lr=0.05", "trainer.log_every_n_steps=1"
KINDS = {"stored": ("model.dpo_sft_weight=0.2",), "adapters_off": (*LORA, "model.lora_alpha=16")}


def last(folder):
    return folder / "checkpoints/last.ckpt"


def stored(folder):
    return torch.load(last(folder))["lit_mm_reference"]


def logged(folder, name):
    (file,) = folder.rglob("metrics.csv")
    return [float(row[name]) for row in csv.DictReader(file.read_text().splitlines()) if row[name]]


def refused(capsys, *overrides):
    """The message with which the run ends. A bar of loading weights comes before it."""
    with pytest.raises(SystemExit):
        command("train", *QUIETLY, *overrides)
    return capsys.readouterr().err.partition("error: ")[2]


def results(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("dpo")


@pytest.fixture(scope="module")
def common(home):
    """Each visit draws a prompt and a crop, but for one pair that is only text. Three test pairs leave the second of
    two ranks a filler.
    """
    records = [{key: value for key, value in each.items() if key != "prompt"} for each in pair_records(home, 5)]
    records.append({"prompt": "What is there?", "chosen": "a red box", "rejected": "the blue circle"})
    files = {"train": write_json(home / "pairs/pairs.jsonl", records), "test": pair_file(home, 3, "held")}
    entries = [f"+data.{stage}.p={{path: '{path}', task: preference}}" for stage, path in files.items()]
    data = "data=custom", *entries, "+data.train.p.augment=true", "data.eval_batch_size=1", "data.max_tiles=1"
    return (
        *on(saved_base(home / "base", "llava", dtype=torch.float32)),
        *data,
        *STEADY,
        "data.batch_size=4",
        "trainer.max_steps=3",
    )


@pytest.fixture(scope="module")
def alone(home, common):
    for kind, options in KINDS.items():
        train(home / kind, *common, *options)
    return home


@pytest.fixture(scope="module")
def on_two(alone, common):
    """With two accumulated batches of one pair on each rank."""
    two = "trainer.devices=2", "data.batch_size=1", "trainer.accumulate_grad_batches=2"
    on_two_ranks(
        [
            (*common, *options, *two, f"trainer={strategy}", f"run_dir={alone / strategy / kind}")
            for strategy in ("ddp", "fsdp")
            for kind, options in KINDS.items()
        ]
    )
    return alone


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_starts_at_its_reference_and_learns_the_preference(alone, kind):
    margins = logged(alone / kind, "train/p/reward_margin")
    assert margins[0] == pytest.approx(0, abs=1e-5) and margins[-1] > 1e-3
    assert (stored(alone / kind)["version"], stored(alone / kind)["kind"]) == (1, kind)


def test_each_drawn_view_of_a_pair_has_its_own_stored_values(alone):
    """Three steps of four pairs, among which the text comes once, and three test pairs."""
    assert stored(alone / "stored")["log_probs"].shape == (3 * 4 + 3, 2)


def test_the_predictions_hold_each_pairs_scores_and_the_results_their_means(alone):
    lines, found = jsonl(alone / "adapters_off/predictions/p.jsonl"), results(alone / "adapters_off")
    assert len(lines) == found["test/p/samples"] == 3
    for name in SCORES:
        assert found[f"test/p/{name}"] == pytest.approx(
            sum(line["scores"][name] for line in lines) / 3, rel=1e-5, abs=1e-6
        )
    losses = [math.log1p(math.exp(-line["scores"]["reward_margin"])) for line in lines]
    assert found["test/p/loss"] == pytest.approx(sum(losses) / 3, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_that_accumulate_equal_one(on_two, strategy, kind):
    one, two = on_two / kind, on_two / strategy / kind
    weights = [torch.load(last(folder))["state_dict"] for folder in (one, two)]
    torch.testing.assert_close(*weights, atol=2e-6, rtol=0)
    assert results(two) == pytest.approx(results(one), abs=2e-5, rel=1e-5)
    assert logged(two, "train/p/reward_margin") == pytest.approx(logged(one, "train/p/reward_margin"), abs=2e-5)
    assert stored(one).get("checksum") == stored(two).get("checksum")


def test_a_resume_is_exact_also_beyond_the_steps_that_were_stored(alone, common, tmp_path):
    with terminal() as screen:
        train(tmp_path / "first", *common, *KINDS["stored"], "trainer.max_steps=1")
    assert all(re.search(f"DPO's reference: {stage}.*100%", screen.getvalue()) for stage in ("train", "test"))
    train(tmp_path / "rest", f"ckpt={last(tmp_path / 'first')}", "trainer.max_steps=3")
    assert_same_run(tmp_path / "rest", alone / "stored")


def assert_same_run(first, second):
    assert_same_training(last(first), last(second))
    assert jsonl(first / "predictions/p.jsonl") == jsonl(second / "predictions/p.jsonl")


def log_probs_of(folder, reference=False):
    scores = [line["scores"] for line in jsonl(folder / "predictions/p.jsonl")]
    return [own["chosen_log_prob"] - reference * own["chosen_reward"] / 0.1 for own in scores]


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_of_init_from_are_the_reference_also_after_a_resume(alone, common, tmp_path, capsys, kind):
    start = f"init_from={last(alone / 'adapters_off')}"
    saving = "+callbacks.early={_target_: lightning.pytorch.callbacks.ModelCheckpoint, save_top_k: -1}"
    early = "+callbacks.early.every_n_train_steps=1", f"+callbacks.early.dirpath={tmp_path}", saving
    train(tmp_path / "whole", *common, *KINDS[kind], start, *early[::-1])
    train(tmp_path / "rest", f"ckpt='{tmp_path}/epoch=0-step=1.ckpt'")
    assert_same_run(tmp_path / "rest", tmp_path / "whole")
    expected = log_probs_of(alone / "adapters_off")
    assert log_probs_of(tmp_path / "rest", reference=True) == pytest.approx(expected, abs=2e-3)
    assert log_probs_of(alone / "adapters_off", reference=True) != pytest.approx(expected, abs=1e-2)
    if kind == "stored":
        longer = f"ckpt={last(tmp_path / 'whole')}", "trainer.max_steps=4", f"run_dir={tmp_path / 'longer'}"
        assert "are not at hand" in refused(capsys, *longer)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (("model.feature_cache_gb=1", "model.gradient_checkpointing=true", "data.packing=true"), 1e-4),
        (("model.quantize=nf4", "model.dtype=bfloat16"), 0.005),
    ],
    ids=["feature cache and packing", "4 bits"],
)
def test_the_two_references_agree(common, tmp_path, options, tolerance):
    margins = []
    for kind in KINDS:
        own = *KINDS["adapters_off"], f"model.dpo_reference={kind}", "data.train.p.augment=false", "data.max_length=256"
        train(tmp_path / kind, *common, *own, *options)
        margins.append(logged(tmp_path / kind, "train/p/reward_margin"))
    assert margins[0] == pytest.approx(margins[1], abs=tolerance) and margins[0][-1] > 2 * tolerance


def test_the_best_checkpoint_can_go_by_a_score_of_pairs(home, common, tmp_path):
    val = (
        f"+data.val.v={{path: '{home / 'held/pairs.jsonl'}', task: preference, metrics: [rouge_l], max_new_tokens: 2}}"
    )
    found = train(tmp_path, *common, val, "validate_first=true", "checkpoint.monitor=val/v/reward_margin")
    assert found["before/v/loss"] == pytest.approx(math.log(2), abs=1e-5) and "val/v/rouge_l" in found
    assert found["test/p/reward_margin"] == pytest.approx(max(logged(tmp_path, "val/v/reward_margin")))


def test_an_export_holds_the_tuned_weights_and_the_prompts(alone, tmp_path):
    command("export", last(alone / "stored"), tmp_path / "out")
    head = AutoModelForImageTextToText.from_pretrained(tmp_path / "out").lm_head.weight
    assert torch.equal(head, torch.load(last(alone / "stored"))["state_dict"]["model.lm_head.weight"])
    assert "PROMPTS = {\n    'p': [" in (tmp_path / "out/README.md").read_text()


def test_a_run_without_pairs_names_dpos_settings_as_unused_and_cannot_go_on_as_dpo(tmp_path, capsys):
    entry = "data=custom", f"+data.train.p.path={pair_file(tmp_path, 2)}", "data.batch_size=2"
    with pytest.warns(LitMMWarning, match=r"model\.dpo_beta can have no effect"):
        train(tmp_path / "run", *entry, "trainer.max_steps=1", "model.dpo_beta=0.5")
    assert "lit_mm_reference" not in torch.load(checkpoint := last(tmp_path / "run"))
    as_pairs = "+data.train.p.task=preference", "++data.allow_changed_data=true", "trainer.max_steps=2"
    assert "as init_from" in refused(capsys, f"ckpt={checkpoint}", *as_pairs, f"run_dir={tmp_path / 'on'}")
    test = f"+data.test.t={{path: '{tmp_path}/pairs/pairs.jsonl', task: preference}}"
    with pytest.warns(LitMMWarning, match="compare it with its base model"):
        assert train(tmp_path / "test", f"ckpt={checkpoint}", "mode=test", test)["test/t/chosen_reward"] > 0


def test_transformers_trainer_sends_pairs_to_the_command(tmp_path):
    pipeline = Pipeline(train={"p": {"path": str(pair_file(tmp_path, 2)), "task": "preference"}}, processor="tiny")
    with pytest.raises(ConfigError, match="Use `lit-mm train`"):
        PipelineTrainer(pipeline=pipeline)
