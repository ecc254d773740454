"""Runs under FSDP against the same on one device. One pair of ranks makes all of them, as starting ranks is slow."""

import json
import os
import subprocess
import sys

import pytest
import torch

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError
from lit_mm.training.run.preparing import build_module
from lit_mm.training.sharded_strategy import ShardedStrategy
from tests.families.zoo import built
from tests.families.zoo.released import llava
from tests.support import ROOT, captions, command, free_port, train
from tests.training.test_placement import MEASURED, assert_estimate_is_right
from tests.warm import warm_starts

pytestmark = pytest.mark.slow

TWO = "trainer.devices=2", "data.batch_size=1"
FSDP = "trainer=fsdp", *TWO
LORA = "model.lora_rank=2", "model.dtype=bfloat16"


def last(folder, name):
    return folder / name / "checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The base is in bfloat16, its head is tied, and its vocabulary grows to an odd size."""
    folder = tmp_path_factory.mktemp("sharded")
    processor, config = llava()
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    config.text_config.vocab_size = len(processor.tokenizer)
    built(config).bfloat16().save_pretrained(folder / "base")
    processor.tokenizer.add_tokens([f"<new{n}>" for n in range(3 + len(processor.tokenizer) % 2)])
    processor.save_pretrained(folder / "base")
    common = (
        *("model=hf", f"model.name={folder / 'base'}", "model.lr=1e-3", "model.warmup=0", "model.final_lr_ratio=1"),
        *("data=custom", f"+data.train.c.path={captions(folder, 8)['path']}", "trainer.max_steps=4", "threads=1"),
    )
    tested = f"+data.test.c.path={captions(folder, 2, 't')['path']}", "+data.test.c.max_new_tokens=2"
    half = "trainer.max_steps=2"
    alone = {
        "half": (half,),
        "whole": (),
        "lora": (*LORA, *tested),
        "merged": (f"init_from={last(folder, 'lora')}", "model.dtype=float32"),
    }
    for name, overrides in alone.items():
        train(folder / name, *common, "data.batch_size=2", *overrides)
    together = {
        "fsdp_half": (*FSDP, half, MEASURED),
        "fsdp_whole": (*FSDP, f"ckpt={last(folder, 'half')}"),
        "fsdp_lora": (*FSDP, *alone["lora"], MEASURED, "model.gradient_checkpointing=true"),
        "fsdp_merged": (*FSDP, *alone["merged"]),
        "apart_half": (*FSDP, half, "trainer.strategy._target_=tests.training.test_sharded_strategy.NoSharedDisk"),
        "ddp_lora": ("trainer=ddp", *TWO, *alone["lora"]),
        "ddp_4_bits": ("trainer=ddp", *TWO, *alone["lora"], "model.quantize=nf4"),
    }
    on_two_ranks([(*common, f"run_dir={folder / name}", *overrides) for name, overrides in together.items()])
    train(folder / "back_whole", *common, "data.batch_size=2", f"ckpt={last(folder, 'fsdp_half')}")
    return folder


def on_two_ranks(runs):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TORCHELASTIC_RUN_ID": "test"}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    line = [sys.executable, "-m", "tests.training.test_sharded_strategy", json.dumps(runs)]
    with warm_starts():
        ranks = [
            subprocess.Popen(line, cwd=ROOT, env={**os.environ, **job, "RANK": rank, "LOCAL_RANK": rank})
            for rank in "01"
        ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


class NoSharedDisk(ShardedStrategy):
    """The second rank looks for the checkpoint's draft where there is none, as on a node with a disk of its own."""

    def broadcast(self, obj, src=0):
        value = super().broadcast(obj, src)
        return value.with_name("absent") if self.global_rank and str(value).endswith(".partial") else value


@pytest.mark.parametrize("name", ["fsdp_half", "fsdp_whole", "back_whole", "fsdp_merged", "apart_half"])
def test_a_sharded_run_writes_the_checkpoint_of_one_device_and_each_resumes_the_other(runs, name):
    ours, theirs = (torch.load(last(runs, each)) for each in (name, name.partition("_")[2]))
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], atol=5e-5, rtol=0)
    moments = (checkpoint["optimizer_states"][0]["state"] for checkpoint in (ours, theirs))
    torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)
    assert last(runs, name).stat().st_size < 1.02 * last(runs, name.partition("_")[2]).stat().st_size


@pytest.mark.parametrize("name", ["fsdp_lora", "ddp_lora", "ddp_4_bits"])
def test_adapters_on_frozen_weights_of_few_bits_train_on_two_ranks_as_on_one(runs, name):
    ours, theirs = (json.loads((runs / each / "metrics.json").read_text()) for each in (name, "lora"))
    assert ours["test/c/loss"] == pytest.approx(theirs["test/c/loss"], rel=2e-2 if "4_bits" in name else 2e-3)
    ours, theirs = (torch.load(last(runs, each))["state_dict"] for each in (name, "lora"))
    assert {key: value.dtype for key, value in ours.items()} == {key: value.dtype for key, value in theirs.items()}
    learnt = (torch.cat([state[key].flatten() for key in theirs if "lora_B" in key]) for state in (ours, theirs))
    assert torch.cosine_similarity(*learnt, dim=0) > (0.8 if "4_bits" in name else 0.98)


@pytest.mark.parametrize("name", ["fsdp_half", "fsdp_lora"])
def test_the_estimate_is_the_size_of_a_ranks_shards(runs, name):
    assert_estimate_is_right(runs / name)


def test_an_optimizer_that_cannot_be_sharded_is_refused_before_the_model_loads():
    with pytest.raises(ConfigError, match="Use optimizer=adamw"):
        build_module(compose(["data=custom", *FSDP, "optimizer=adafactor"]).settings, None, None, None)


if __name__ == "__main__":
    for overrides in json.loads(sys.argv[1]):
        command(
            "train", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "data.num_workers=0", *overrides
        )
