"""Every key of the config, beside a checkpoint: what is typed takes effect or is refused, and the rest is inherited."""

import warnings
from dataclasses import fields

import pytest
import torch
import yaml
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping

from lit_mm.cli.compose import compose
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.models.recipes import RECIPES
from lit_mm.training.config.resolving import resolve, resolve_all_stages
from lit_mm.training.config.settings import leaves
from tests.families.zoo import saved
from tests.released.cases import as_override
from tests.support import captions, command, refusal, train, write_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")]

OTHER = {
    "seed": 5,
    "threads": 2,
    "default_epochs": 3,
    "validate_first": True,
    "early_stopping": 7,
    "checkpoint.monitor": "val/c/loss",
    "checkpoint.every_n_steps": 2,
    "checkpoint.all_weights": True,
    "data.batch_size": 3,
    "data.eval_batch_size": 3,
    "data.num_workers": 1,
    "data.max_length": 192,
    "data.truncate": True,
    "data.image_tokens": 100,
    "data.own_prompts": False,
    "data.packing": True,
    "data.seed": 6,
    "data.family": "generic",
    "data.template": "mistral",
    "data.codec": "pixels",
    "data.prompts": "prompts.json",
    "data.max_tiles": 2,
    "data.max_row_tiles": 9,
    "data.video": "native",
    "data.exact_pixels": True,
    "data.pad_pages": True,
    "data.resize_on_device": True,
    "data.pad_to": 16,
    "data.group_by_length": False,
    "data.temperature": 2.0,
    "data.steps_per_epoch": 4,
    "data.min_steps_per_epoch": 7,
    "data.on_error": "raise",
    "data.error_budget": 0.5,
    "data.allow_changed_data": True,
    "data.pin_memory": False,
    "data.prefetch_factor": 3,
    "data.multiprocessing_context": "fork",
    "model.kind": "composed",
    "model.image_size": 24,
    "model.patch_size": 12,
    "model.width": 32,
    "model.vision_layers": 2,
    "model.language_layers": 1,
    "model.fit": "stretch",
    "model.thumbnail": False,
    "model.lr": 0.003,
    "model.vision_lr": 0.004,
    "model.projector_lr": 0.005,
    "model.freeze": ["projector"],
    "model.weight_decay": 0.2,
    "model.warmup": 1,
    "model.final_lr_ratio": 0.5,
    "model.gradient_checkpointing": True,
    "model.compile": False,
    "model.lora_rank": 4,
    "model.lora_alpha": 3,
    "model.lora_dropout": 0.25,
    "model.dtype": "bfloat16",
    "model.quantize": "nf4",
    "model.feature_cache_gb": 2,
    "model.dpo_beta": 0.3,
    "model.dpo_sft_weight": 0.5,
    "model.dpo_reference": "stored",
    "optimizer.name": "adamw",
    "optimizer._target_": "torch.optim.Adam",
    "optimizer.betas": [0.5, 0.6],
    "optimizer.eps": 0.001,
    "optimizer.fused": False,
    "schedule.name": "linear",
    "schedule._target_": "torch.optim.lr_scheduler.ConstantLR",
    "logger.csv._target_": "lightning.pytorch.loggers.csv_logs.CSVLogger",
    "logger.csv.name": "other",
    "trainer.accelerator": "cpu",
    "trainer.strategy": "ddp",
    "trainer.devices": 2,
    "trainer.num_nodes": 2,
    "trainer.precision": "bf16-mixed",
    "trainer.max_steps": 4,
    "trainer.max_epochs": 9,
    "trainer.accumulate_grad_batches": 2,
    "trainer.gradient_clip_val": 0.5,
    "trainer.val_check_interval": 2,
    "trainer.check_val_every_n_epoch": None,
    "trainer.limit_val_batches": 1,
    "trainer.limit_test_batches": 1,
    "trainer.num_sanity_val_steps": 1,
    "trainer.log_every_n_steps": 2,
    "trainer.enable_progress_bar": False,
    "trainer.enable_model_summary": True,
}
"""For each key, a value that the first run did not have."""
OWN_TESTS = {
    *("mode", "ckpt", "init_from", "run_dir", "callbacks", "data.fewshot"),
    *(f"data.{stage}" for stage in ("train", "val", "test", "predict")),
}
"""What kind of run it is, and the sections without fixed keys: see test_settings.py and test_fewshot_study.py."""

SHAPE = {f"model.{key}" for key in ("kind", "image_size", "patch_size", "width", "vision_layers", "language_layers")}
ADAPTERS = {"model.lora_rank", "model.lora_alpha"}
FORM = {f"data.{key}" for key in ("template", "codec", "family", "video", "own_prompts", "pad_pages")}
OPTIMIZER = {f"optimizer.{key}" for key in ("_target_", "betas", "eps", "fused")}
GLOBAL_BATCH = {"data.batch_size", "trainer.accumulate_grad_batches"}
REFUSED = {
    "resume": SHAPE | ADAPTERS | FORM | OPTIMIZER | GLOBAL_BATCH | {"model.freeze", "validate_first"},
    "test": SHAPE | ADAPTERS,
    "init_from": SHAPE,
}
NOT_RUN = {"trainer.strategy", "trainer.devices", "trainer.num_nodes", "model.quantize", "data.family", "data.video"}
NOT_RUN |= {"schedule._target_", "model.feature_cache_gb", "data.resize_on_device"}
"""Only the completed settings are looked at: they need more processes, an extra, another model, a frozen tower, no
final rate, or no exact pixels."""


class Spy(Callback):
    """The values that the running objects hold, by key."""

    seen = None

    def on_train_batch_start(self, trainer, module, *_):
        self.look(trainer, module)
        for group in trainer.optimizers[0].param_groups:
            rate = "lr" if group["part"] == "language" else f"{group['part']}_lr"
            Spy.seen |= {f"model.{rate}": group["initial_lr"], "optimizer.eps": group["eps"]}
        Spy.seen["model.weight_decay"] = max(group["weight_decay"] for group in trainer.optimizers[0].param_groups)
        Spy.seen["data.steps_per_epoch"] = trainer.datamodule.state_dict()["stream"]["steps_per_epoch"]
        Spy.seen["early_stopping"] = next(c.patience for c in trainer.callbacks if isinstance(c, EarlyStopping))
        Spy.seen["checkpoint.monitor"] = trainer.checkpoint_callback.monitor

    def on_test_start(self, trainer, module):
        if Spy.seen is None:
            self.look(trainer, module)

    def look(self, trainer, module):
        data, spec = trainer.datamodule.options, trainer.datamodule.pipeline.chat_format.family
        Spy.seen = {
            **{f"data.{key}": value for key, value in vars(data).items()},
            **{f"model.{key}": value for key, value in vars(module.tuning).items()},
            **{key: getattr(trainer, key[8:]) for key in OTHER if key[:8] == "trainer." and hasattr(trainer, key[8:])},
            "trainer.accelerator": trainer.strategy.root_device.type,
            "model.fit": spec.fit,
            "model.thumbnail": spec.thumbnail,
            "logger.csv.name": trainer.logger.name,
            "threads": torch.get_num_threads(),
        }


class Attention(Callback):
    def on_test_start(self, trainer, module):
        Spy.seen = module.model.config.text_config._attn_implementation


def flat(settings):
    values = settings if isinstance(settings, dict) else settings.values()
    return {".".join(key): value for key, value in leaves(values)}


def typed(values):
    return [f"{key}={as_override(value)}" for key, value in values.items()]


def start(kind, checkpoint):
    key = "init_from" if kind == "init_from" else "ckpt"
    return [f"{key}={checkpoint}", f"mode={'test' if kind == 'test' else 'fit'}"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    entries = ["data=custom"]
    for stage in ("train", "val", "test"):
        keys = {"path": captions(folder, 6, stage)["path"], "metrics": [], "max_new_tokens": 2}
        entries.append(f"+data.{stage}.c={as_override(keys)}")
    write_json(folder / "prompts.json", {"caption": ["Say."]})
    train(folder / "run", *entries, "data.batch_size=2", "trainer.max_steps=1", "early_stopping=2")
    return folder, entries, folder / "run/checkpoints/last.ckpt"


@pytest.fixture(autouse=True)
def beside_the_prompts(first, monkeypatch):
    monkeypatch.chdir(first[0])
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_no_key_of_the_config_is_left_out_here():
    settings = compose(["data=custom"]).settings.values()
    del settings["choices"]
    assert set(flat(settings)) == set(OTHER) | OWN_TESTS


@pytest.mark.parametrize("kind", REFUSED)
def test_each_key_that_is_not_refused_takes_effect(first, kind, tmp_path):
    _, entries, checkpoint = first
    allowed = {key: value for key, value in OTHER.items() if key not in REFUSED[kind]}
    completed = flat(resolve_all_stages(compose([*entries, *start(kind, checkpoint), *typed(allowed)])))
    assert {key: completed[key] for key in allowed} == allowed

    ran, Spy.seen = {key: value for key, value in allowed.items() if key not in NOT_RUN}, None
    spy = f"+callbacks.spy._target_={__name__}.Spy"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LitMMWarning)
        command("train", *entries, *start(kind, checkpoint), *typed(ran), spy, f"run_dir={tmp_path}")
    if kind == "resume":  # The one key that neither takes effect nor is refused, as in release 0.1.0.
        assert "steps_per_epoch stays 3" in " ".join(str(item.message) for item in caught)
        ran["data.steps_per_epoch"] = 3
    recorded = flat(yaml.safe_load((tmp_path / "config.yaml").read_text()))
    assert {key: Spy.seen.get(key, recorded[key]) for key in ran} == ran
    assert {key for key in ran if key.startswith(("data.", "model."))} <= set(Spy.seen)


@pytest.mark.parametrize("key", sorted(REFUSED["resume"]))
def test_each_key_that_the_checkpoint_cannot_take_is_refused_by_name(first, key, tmp_path, capsys):
    _, entries, checkpoint = first
    override = typed({key: OTHER[key]})
    if key in GLOBAL_BATCH:
        line = refusal(capsys, "train", f"ckpt={checkpoint}", f"run_dir={tmp_path}", "trainer.max_steps=2", *override)
        assert "use batch_size=2 and accumulate_grad_batches=1" in line
        return
    given = compose([*entries, *override])
    runs = {"resume": {"ckpt": checkpoint}, "test": {"ckpt": checkpoint, "mode": "test"}}
    for kind in (kind for kind in REFUSED if key in REFUSED[kind]):
        named = "optimizer" if key in OPTIMIZER else "Pass model=tiny" if key == "model.kind" else f"{key} is "
        with pytest.raises(ConfigError, match=named):
            resolve(given.changed(**runs.get(kind, {"init_from": checkpoint})))


@pytest.fixture(scope="module")
def unusual(first, tmp_path_factory):
    """A checkpoint that has the other value of nearly every key."""
    folder = tmp_path_factory.mktemp("unusual")
    values = {key: value for key, value in OTHER.items() if key not in NOT_RUN | {"model.kind"}}
    values |= {"data.prompts": str(first[0] / "prompts.json"), "trainer.max_steps": 1, "data.num_workers": 0}
    values = {key: value for key, value in values.items() if not key.endswith("._target_")}
    command("train", *first[1], *typed(values), f"run_dir={folder}")
    return values, folder / "checkpoints/last.ckpt"


def test_a_resume_inherits_all_but_what_describes_the_machine(unusual):
    values, checkpoint = unusual
    completed = flat(resolve(compose([f"ckpt={checkpoint}"])))
    assert {key for key, value in values.items() if completed.get(key) != value} == {
        *("threads", "data.allow_changed_data", "logger.csv.name", "trainer.accelerator"),
        *("trainer.num_sanity_val_steps", "trainer.enable_progress_bar", "trainer.enable_model_summary"),
    }


@pytest.mark.parametrize("kind", REFUSED)
def test_a_typed_value_wins_also_where_it_is_the_default(first, unusual, kind):
    defaults = flat(compose(["data=custom"]).settings) | {"model.dtype": "float32"}  # Null asks for the checkpoint's.
    values = {key: defaults[key] for key in unusual[0] if key not in REFUSED[kind]}
    completed = flat(resolve(compose([*first[1], *start(kind, unusual[1]), *typed(values)])))
    assert {key: completed[key] for key in values} == values


def test_training_settings_in_a_test_are_named_unless_they_are_the_checkpoints(first):
    test = ["mode=test", f"ckpt={first[2]}"]
    with pytest.warns(LitMMWarning, match="does not train, so model.lr, trainer.max_steps can have no effect"):
        resolve(compose([*test, "model.lr=0.5", "trainer.max_steps=7"]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", LitMMWarning)
        resolve(compose([*test, "model.lr=2e-3", "trainer.max_steps=1"]))


def test_each_key_of_a_pretrained_model_takes_effect_or_is_refused(first, tmp_path, capsys):
    assert {item.name for item in fields(RECIPES["pretrained"])} == {"name", "attention", "tile_size"}
    options = *first[1], "model=llava", "data.max_tiles=1"
    train(tmp_path / "a", *options, f"model.name={saved('llava', tmp_path / 'llava')}", "trainer.max_steps=1")
    checkpoint, other = tmp_path / "a/checkpoints/last.ckpt", saved("llava_next", tmp_path / "other")
    for kind in REFUSED:
        run, Spy.seen = (*options, *start(kind, checkpoint), "trainer.max_steps=2"), None
        with pytest.warns(LitMMWarning, match="keeps model.name=.*llava, in place of what the `model=` file sets"):
            train(tmp_path / kind, *run, "model.attention=eager", f"+callbacks.a._target_={__name__}.Attention")
        assert Spy.seen == "eager"
        line = refusal(capsys, "train", *run, f"model.name={other}", f"run_dir={tmp_path / 'refused'}")
        assert "is not the file that it was trained on" in line
        assert "model.tile_size is 8" in refusal(
            capsys, "train", *run, "+model.tile_size=8", f"run_dir={tmp_path / 'no'}"
        )
