"""`${` in a prompt or a path, which OmegaConf would take for a reference to another setting."""

import random
from dataclasses import replace

import pytest
import torch

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError
from lit_mm.training.config.settings import Settings
from tests.support import captions, command


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """`d0` is what `d${seed}` would become."""
    monkeypatch.chdir(tmp_path)
    captions(tmp_path / "d${seed}", 4)
    captions(tmp_path / "d0", 2)


@pytest.mark.parametrize("prompt", ["Cost in ${USD}?", "In ${USD}, or not?", "Solve ${x + 1}$.", "${5", "${a:b}"])
def test_the_error_shows_an_escape_that_works(prompt):
    with pytest.raises(ConfigError, match=r"write `\\\$\{NAME\}`"):
        compose(["d0", f"data.prompt={prompt}"])
    settings = compose(["d0", "data.prompt=" + prompt.replace("${", "\\${")]).settings
    assert settings.data["train"]["d0"]["prompt"] == prompt


def test_a_path_that_exists_is_text_and_any_other_may_refer_to_a_setting():
    words = "data.train.x.path=d${seed}", "data.train.x.images=d${seed}", "data.train.x.exclude=e${seed}.json"
    assert compose(words).settings.data["train"]["x"] == {
        "path": "d${seed}",
        "images": "d${seed}",
        "exclude": "e0.json",
    }


def test_any_text_reaches_the_other_ranks_as_it_is():
    rng = random.Random(0)
    texts = ["".join(rng.choices(["${", "${seed}", "\\", "$", "}", "'", "\n", "a"], k=6)) for _ in range(300)]
    assert Settings.from_yaml(replace(Settings(), own_keys={"texts": texts}).as_yaml()).own_keys == {"texts": texts}


@pytest.mark.slow
def test_text_stays_text_when_a_run_is_repeated_and_resumed(tmp_path):
    def trained(folder):
        saved = torch.load(tmp_path / folder / "checkpoints/last.ckpt", weights_only=True)
        entry = saved["datamodule_hyper_parameters"]["train"]["d_seed"]
        return saved["global_step"], entry["path"], entry["prompt"]

    given = str(tmp_path / "d${seed}"), "Cost in ${USD}?"
    quick = "trainer.max_steps=1", "trainer.accelerator=cpu", "data.num_workers=0"
    command("train", "d${seed}", r"data.prompt=Cost in \${USD}?", r"run_dir=r\${seed}", *quick)
    assert trained("r${seed}") == (1, *given)
    assert not (tmp_path / "r0").exists() and list((tmp_path / "r${seed}").rglob("metrics.csv"))
    command("train", "--config-path", "r${seed}", "--config-name", "config", "run_dir=again")
    assert trained("again") == (1, *given)
    command("train", "ckpt=r${seed}/checkpoints/last.ckpt", *quick, "trainer.max_steps=2")
    assert trained("r${seed}") == (2, *given)
