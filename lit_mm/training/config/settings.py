"""A run's settings as one typed record, which RUN/config.yaml holds, and the rule of each beside a checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, cast

import yaml
from omegaconf import OmegaConf

from lit_mm.errors import located
from lit_mm.models.options import Choice, TuningOptions
from lit_mm.pipeline.options import Options
from lit_mm.runtime.setting_rules import (
    FORM,
    INCIDENTAL,
    NOT_STORED,
    SCORED_AS_TRAINED,
    SPEED,
    Rule,
    Start,
    rules_of,
    setting,
)
from lit_mm.runtime.validation import Flag, Integer, Whole, checked
from lit_mm.training.checkpoint.record import Checkpoint

Keywords = dict[str, Any]
"""The arguments of a class, which checks them itself."""
Key = tuple[str, ...]
"""The path to a setting, such as `("data", "batch_size")`."""
STAGE_OF_MODE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}

_RESUMED = Rule(Start.RESUME)
_COURSE = Rule(Start.RESUME, only_in_training=True)
"""How a training run proceeds."""
_FIXED_COURSE = replace(_COURSE, fixed=Start.RESUME)
SHAPE = Rule(Start.ALWAYS, fixed=Start.ALWAYS)
"""What the weights need in order to fit."""


@dataclass(frozen=True)
@checked
class CheckpointSettings:
    monitor: str = setting("val/loss", _COURSE)
    """The score that chooses `best.ckpt`, as `val/NAME/METRIC`. `val/loss` is the mean over the val entries."""
    every_n_steps: Whole | None = setting(1000, replace(_COURSE, decides_result=False))
    """How often `last.ckpt` is saved. It is also saved after each epoch, and on a signal."""
    all_weights: Flag | None = setting(False, _COURSE)
    """Also keep the weights that the base model supplies."""


@dataclass(frozen=True)
@checked
class Settings:
    mode: Literal["fit", "validate", "test", "predict"] = setting("fit", NOT_STORED)
    """What the run does: train and then test, score the val entries, score the test entries, or write answers for
    the predict entries."""
    ckpt: str | None = setting(None, NOT_STORED)
    """Under `fit`, the checkpoint to resume from. In the other modes, the weights to use; without it they use the
    model as it is built."""
    init_from: str | None = setting(None, NOT_STORED)
    """A checkpoint whose weights start a new run, with any adapters merged in."""
    seed: Integer = 0
    """Seeds the model and, unless `data.seed` is set, the data."""
    run_dir: str = setting("runs/${now:%Y-%m-%d_%H-%M-%S}", INCIDENTAL)
    """The run's folder, for its checkpoints, scores and logs."""
    threads: Whole | None = setting(None, INCIDENTAL)
    """torch's CPU threads in each process. Default: they are left as they are."""
    default_epochs: int = setting(1, _COURSE)
    """The run's length when neither `trainer.max_steps` nor `trainer.max_epochs` is set."""
    validate_first: Flag | None = setting(False, _FIXED_COURSE)
    """Also validate before the first step, and report those scores as `before/NAME/METRIC`."""
    early_stopping: Whole | None = setting(None, _COURSE)
    """Stop after this many validations without a better value of `checkpoint.monitor`."""
    checkpoint: CheckpointSettings = setting(CheckpointSettings(), _COURSE)
    data: Keywords = setting({}, Rule())
    """Of `MultimodalDataModule`."""
    model: Keywords = setting({}, SHAPE)
    """`kind`, and those of that recipe and of `Tuning`."""
    trainer: Keywords = setting({}, NOT_STORED)
    """Of Lightning's `Trainer`."""
    optimizer: Keywords | None = setting(None, _FIXED_COURSE)
    schedule: Keywords | None = setting(None, _COURSE)
    logger: dict[str, Keywords] = setting({}, INCIDENTAL)
    callbacks: dict[str, Keywords | None] = setting({}, NOT_STORED)
    choices: dict[str, str] = setting({}, Rule(decides_result=False))
    """The file that was chosen in each config group, such as `{"data": "demo"}`."""
    own_keys: Keywords = setting({}, INCIDENTAL)
    """The user's keys at the top of the config, such as `root`. They count only through what refers to them."""
    origin: Checkpoint | None = setting(None, INCIDENTAL)
    """The checkpoint that `ckpt` or `init_from` names, once the settings are resolved."""
    data_defaults: Sequence[str] = setting((), INCIDENTAL)
    """What resolving has chosen for the run's data, in words."""

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Settings":
        """From the values of a config."""
        known = {name: value for name, value in values.items() if name in CONFIG_KEYS}
        saving = {key: value for key, value in known.pop("checkpoint", {}).items() if ("checkpoint", key) in RULES}
        own_keys = {name: value for name, value in values.items() if name not in CONFIG_KEYS}
        with located("checkpoint"):
            checkpoint = CheckpointSettings(**saving)
        return Settings(**known, checkpoint=checkpoint, own_keys=own_keys)

    def values(self) -> Keywords:
        """As a config has them."""
        known = {name: getattr(self, name) for name in CONFIG_KEYS}
        return known | {"checkpoint": asdict(self.checkpoint)} | self.own_keys

    def as_yaml(self) -> str:
        """As a config that Hydra can read again."""
        return yaml.safe_dump(escaped(self.values()), sort_keys=False, allow_unicode=True)

    @staticmethod
    def from_yaml(text: str) -> "Settings":
        """Resolved settings, as another process of the run has written them."""
        settings = Settings.of(
            cast(Keywords, OmegaConf.to_container(OmegaConf.create(yaml.safe_load(text)), resolve=True))
        )
        path = settings.ckpt or settings.init_from
        return replace(settings, origin=Checkpoint.open(path)) if path else settings

    @property
    def trains(self) -> bool:
        return self.mode == "fit"

    @property
    def lightning_ckpt(self) -> str | None:
        """`ckpt`, unless it is a folder of TRL's, whose weights are loaded as those of `init_from` are."""
        return None if self.origin and self.origin.is_folder else self.ckpt

    @property
    def is_sharded(self) -> bool:
        strategy = self.trainer.get("strategy")
        return isinstance(strategy, Mapping) and "data_parallel_size" in strategy

    @property
    def has_detector(self) -> bool:
        return self.model.get("kind") == "detector"

    @property
    def optimization(self) -> tuple[Choice, Choice]:
        """The optimizer and the schedule. Nothing is imported."""
        return Choice.of("optimizer", self.optimizer), Choice.of("schedule", self.schedule)


def escaped(value: Any) -> Any:
    """The value with each `${` written so that OmegaConf takes it as text. Backslashes before one are doubled."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


CONFIG_KEYS = [item.name for item in fields(Settings) if item.name not in ("own_keys", "origin", "data_defaults")]

RULES: dict[Key, Rule] = {
    **rules_of(Settings),
    **rules_of(CheckpointSettings, "checkpoint"),
    **rules_of(Options, "data"),
    **rules_of(TuningOptions, "model"),
    # The rest have no field of ours: they are arguments of the DataModule, of any model's recipe, and of Lightning.
    ("data", "processor"): FORM,
    ("data", "model_config"): FORM,
    ("data", "fewshot"): SCORED_AS_TRAINED,
    ("data", "fewshot", "near_copy_seconds"): SPEED,
    **{("model", name): Rule(Start.ALWAYS) for name in ("attention", "fit", "thumbnail", "size")},
    ("trainer", "precision"): Rule(),
    **{
        ("trainer", name): _COURSE
        for name in ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val", "val_check_interval")
    },
    **{
        ("trainer", name): _RESUMED
        for name in (
            *("min_steps", "min_epochs", "gradient_clip_algorithm", "check_val_every_n_epoch", "deterministic"),
            *("limit_train_batches", "limit_val_batches", "limit_test_batches", "overfit_batches"),
        )
    },
    ("trainer", "log_every_n_steps"): Rule(Start.RESUME, decides_result=False),
    ("trainer", "enable_progress_bar"): INCIDENTAL,
    ("trainer", "enable_model_summary"): INCIDENTAL,
}


def rule_of(key: Key) -> Rule:
    """The rule of the key itself, or else that of the nearest key around it."""
    around = (key[:length] for length in range(len(key), 0, -1))
    return next((RULES[outer] for outer in around if outer in RULES), INCIDENTAL)


@dataclass(frozen=True)
class Request:
    """What a command asks for. A checkpoint's settings rank above its defaults, and below what the user typed."""

    settings: Settings
    typed: Collection[Key]
    """The keys that were set or removed on the command line, in an experiment, in a chosen data file or in a file of
    the user's."""
    presets: Collection[Key]
    """The keys that were set by the file of ours that `model=` chose."""
    groups: Collection[str]
    """The config groups for which the user chose a file."""

    def is_typed(self, *key: str) -> bool:
        return any(overlap(key, typed) for typed in self.typed)

    def changed(self, **values: Any) -> "Request":
        return replace(self, settings=replace(self.settings, **values))


def leaves(value: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each setting with its key. A list or an empty mapping is one setting."""
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from leaves(item, (*key, str(name)))
    else:
        yield key, value


def overlap(first: Key, second: Key) -> bool:
    """Whether they are one key, or one lies within the other."""
    return first[: len(second)] == second[: len(first)]
