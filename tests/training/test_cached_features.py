"""Whole runs of the tiny model with the feature cache, against the same runs without it."""

import json
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback

from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.families.family import Family
from lit_mm.models.recipes import Tiny
from lit_mm.training.sharded_strategy import ShardedStrategy
from lit_mm.training.speed.cached_features import CachedFeatures
from tests.support import captions, jsonl, refusal, train

pytestmark = pytest.mark.slow

FROZEN, CACHED = "model.freeze=[vision]", "model.feature_cache_gb=1"


class Tiles(Callback):
    """Counts the tiles that go into the tower."""

    count = 0

    def setup(self, trainer, module, stage):
        self.hook = module.model.model.vision_tower.embeddings.register_forward_hook(self.add)

    def teardown(self, trainer, module, stage):
        self.hook.remove()

    def add(self, module, inputs, output):
        Tiles.count += len(output)


@pytest.fixture
def common(tmp_path, monkeypatch):
    """Two epochs on four images. Validation and the test have those, with the same pixels, and two more."""
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path / "cache"))
    few, more = captions(tmp_path / "few", 4)["path"], captions(tmp_path / "more", 6)["path"]
    entries = f"+data.train.c.path={few}", f"+data.val.c.path={more}", f"+data.test.c.path={more}"
    entries += "+data.train.c.overlap=keep", "data.exact_pixels=false"
    lengths = "+data.test.c.max_new_tokens=2", "+data.val.c.metrics=[]", "trainer.max_steps=4"
    return "data=custom", *entries, *lengths, "data.batch_size=2", "data.max_tiles=1", "optimizer=sgd", "model.lr=0.1"


@pytest.fixture
def tiles_of(common, tmp_path):
    def run(name, *overrides):
        Tiles.count = 0
        train(tmp_path / name, *common, f"+callbacks.tiles._target_={__name__}.Tiles", *overrides)
        return Tiles.count

    return run


def last(folder):
    return folder / "checkpoints/last.ckpt"


def loss_of(folder):
    return json.loads((folder / "metrics.json").read_text())["test/c/loss"]


def test_a_tile_runs_once_over_epochs_stages_and_jobs_and_the_results_stay(tiles_of, tmp_path):
    assert tiles_of("plain", FROZEN) == 2 * 4 + 2 * 6 + 6, "two epochs, two validations and the test"
    assert (tiles_of("cold", FROZEN, CACHED), tiles_of("warm", FROZEN, CACHED)) == (6, 0)
    plain, cold, warm = (torch.load(last(tmp_path / name))["state_dict"] for name in ("plain", "cold", "warm"))
    torch.testing.assert_close(cold, plain)
    torch.testing.assert_close(warm, cold, rtol=0, atol=0)
    assert loss_of(tmp_path / "warm") == pytest.approx(loss_of(tmp_path / "plain"), rel=1e-5)
    answers = [
        [line["prediction"] for line in jsonl(tmp_path / name / "predictions/c.jsonl")] for name in ("plain", "warm")
    ]
    assert answers[0] == answers[1] and len(answers[0]) == 6


def test_the_key_is_that_of_the_weights_which_a_checkpoint_brings(tiles_of, tmp_path):
    assert tiles_of("built", CACHED, "mode=test") == 6
    tiles_of("trained", "model.vision_lr=0.5", "trainer.max_steps=2")
    checkpoint = tmp_path / "trained/checkpoints/best.ckpt"
    assert tiles_of("started", CACHED, "mode=test", f"init_from={checkpoint}") == 6
    with pytest.warns(LitMMWarning, match="can have no effect"):
        assert tiles_of("loaded", CACHED, "mode=test", f"ckpt={checkpoint}") == 0
    for name in ("started", "loaded"):
        assert loss_of(tmp_path / name) == pytest.approx(loss_of(tmp_path / "trained"), rel=1e-5)


def test_random_augmentation_is_named_and_stores_nothing_while_flips_are_cached(tiles_of, tmp_path):
    with pytest.warns(LitMMWarning, match="samples of c do not use the feature cache"):
        assert tiles_of("cropped", FROZEN, CACHED, "+data.train.c.augment=[{name:crop,scale:[0.5,0.9]}]") == 8 + 6
    assert len(list((tmp_path / "cache/features").iterdir())) == 6
    assert 0 < tiles_of("flipped", FROZEN, CACHED, "+data.train.c.augment=[flip]") <= 4


def test_a_tower_that_trains_a_bad_limit_and_fsdp_are_refused(common, tmp_path, capsys):
    run = "train", *common, f"run_dir={tmp_path / 'run'}"
    assert "Set model.freeze=[vision], or model.feature_cache_gb=0" in refusal(capsys, *run, CACHED)
    assert "feature_cache_gb must be a number of at least 0, not True" in refusal(
        capsys, *run, "model.feature_cache_gb=true"
    )
    with pytest.raises(ConfigError, match="under FSDP"):
        CachedFeatures(Tiny().build(), Family.weight_parts, 1).start("fit", SimpleNamespace(strategy=ShardedStrategy()))
