"""What a run takes from its checkpoint. That ranks above the defaults, and below all that the user typed."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from lit_mm.errors import ConfigError, nearest, unknown, warn
from lit_mm.families.registry import AS_RELEASED, FAMILIES
from lit_mm.models.options import TUNING_KEYS, TuningOptions
from lit_mm.models.recipes import RECIPES
from lit_mm.pipeline.entry import STAGES
from lit_mm.pipeline.hyperparameters import storable
from lit_mm.pipeline.options import Options
from lit_mm.runtime import components
from lit_mm.training.checkpoint.bases import with_absolute_names
from lit_mm.training.checkpoint.files import check_named_class, stored_family
from lit_mm.training.config.optimization import Optimization
from lit_mm.training.config.settings import Key, Keywords, Settings, Typed, leaves, overlap

FORM_KEYS = ("template", "codec", "processor", "model_config", "family", "video")
"""Of `data`: the form in which the weights have learnt to read and to answer."""
_RUN_KEYS = ("seed", "default_epochs", "validate_first", "early_stopping", "checkpoint", "choices")
_LENGTH_KEYS = ("max_steps", "max_epochs")
_TRAINER_KEYS = (
    *_LENGTH_KEYS,
    *("min_steps", "min_epochs", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("val_check_interval", "check_val_every_n_epoch", "limit_train_batches", "limit_val_batches"),
    *("limit_test_batches", "overfit_batches", "precision", "deterministic", "log_every_n_steps"),
)
"""Those that decide the result. The others describe the machine, or name code."""
_BASE_KEYS = ("name", "vision", "language")
"""Of a recipe: where its published weights are."""
_FREE_RECIPE_KEYS = ("attention", "fit", "thumbnail")
"""They change no weight's shape."""
_ADAPTER_KEYS = ("lora_rank", "lora_alpha")
_FOR_TRAINING = {
    (): ("default_epochs", "validate_first", "early_stopping", "checkpoint", "optimizer", "schedule"),
    ("model",): (
        *("lr", "vision_lr", "projector_lr", "weight_decay", "warmup", "final_lr_ratio", "lora_dropout"),
        *("gradient_checkpointing", "compile"),
    ),
    ("data",): ("packing", "max_row_tiles", "group_by_length", "temperature", "steps_per_epoch"),
    ("trainer",): (*_LENGTH_KEYS, "accumulate_grad_batches", "gradient_clip_val", "val_check_interval"),
}
"""By section, the settings that no other mode reads."""
_USE_INIT_FROM = "Remove this setting, or start a new run with init_from in place of ckpt."
_ABSENT: Any = object()


def settings_to_store(settings: Settings) -> Keywords:
    """For a checkpoint, which may be used from another folder."""
    run: Keywords = {key: value for key, value in settings.items() if key in _RUN_KEYS}
    run["trainer"] = {key: value for key, value in settings["trainer"].items() if key in _TRAINER_KEYS}
    optimization = Optimization.of(settings).config()
    return {
        "model": with_absolute_names(settings["model"]),
        "data": storable(settings["data"]),
        "run": run,
        **optimization,
    }


def is_stored(key: str) -> bool:
    """Whether a checkpoint holds the setting with this dotted key."""
    section, name, *_ = (*key.split("."), "")
    if section == "trainer":
        return name in _TRAINER_KEYS
    return section in (*_RUN_KEYS, "model", "data", "optimizer", "schedule")


def short_kind(kind: components.Spec) -> str:
    """Our own recipes have a dotted path too."""
    name = components.name_of(kind)
    return next((short for short, recipe in RECIPES.items() if components.is_ours(name, {short: recipe})), name)


def _at(values: object, key: Key) -> Any:
    for name in key:
        values = values.get(name, _ABSENT) if isinstance(values, Mapping) else _ABSENT
    return values


def _same(first: object, second: object) -> bool:
    """Also for two spellings of one value: `bins` and `{name: bins}`, a list in another order, a relative path."""

    def spelt(value: object) -> object:
        if isinstance(value, Mapping) and list(value) == ["name"]:
            value = value["name"]
        if isinstance(value, list | tuple):
            return sorted(map(str, value))
        return os.path.realpath(value) if isinstance(value, str) and os.path.isdir(value) else value

    return spelt(first) == spelt(second)


def _shown(value: object) -> str:
    text = " ".join(str("null" if value is None or value is _ABSENT else value).split())
    return text if len(text) <= 120 else f"{text[:120]}..."


@dataclass(frozen=True)
class Inheritance:
    given: Settings
    typed: Typed
    checkpoint: Mapping[str, Any]

    @property
    def path(self) -> str:
        return str(self.given["ckpt"] or self.given["init_from"])

    @property
    def resumes(self) -> bool:
        return bool(self.given["ckpt"]) and self.given["mode"] == "fit"

    def is_typed(self, *key: str) -> bool:
        return any(overlap(key, typed) for typed in self.typed["keys"])

    @cached_property
    def stored(self) -> Keywords:
        """In the shape of a run's settings. What a checkpoint is too old to name has the value that it had then."""
        stored = self.checkpoint["lit_mm"]
        data = {**vars(Options()), "processor": None, "model_config": None, **stored["data"]}
        data["family"] = stored_family(self.checkpoint)
        del data["run_dir"], data["allow_changed_data"]  # Each holds for one start only.
        for stage in STAGES:
            entries = (data.get(stage) or {}).items()
            data[stage] = {name: {"path": entry} if isinstance(entry, str) else entry for name, entry in entries}
        stream = self.checkpoint["MultimodalDataModule"]["stream"] or {}
        told_by_data = {"seed": data["seed"], "trainer": {"accumulate_grad_batches": stream.get("accumulation", 1)}}
        run = {key: value for key, value in stored.get("run", told_by_data).items() if key in (*_RUN_KEYS, "trainer")}
        run["trainer"] = {key: value for key, value in run["trainer"].items() if key in _TRAINER_KEYS}
        model = components.plain({**vars(TuningOptions()), "freeze": [], **stored["model"]})
        return {**run, "data": data, "model": model, **Optimization.of(stored).config()}

    def settings(self) -> Settings:
        """The run's. A typed value that the checkpoint cannot take is refused."""
        self._check_model()
        settings = self._merged(self._offered(), self.given)
        data, stored = settings["data"], self.stored
        data["family"] = data.get("family") or stored["data"]["family"]  # Null leaves the choice to us.
        if data["family"] != AS_RELEASED:
            check_named_class(data["family"], FAMILIES, self.is_typed("data", "family"), "data.family=ITS_PATH")
        if short_kind(self.given["model"]["kind"]) != short_kind(stored["model"]["kind"]):
            settings["threads"] = settings["threads"] if self.is_typed("threads") else None  # The tiny model's.
        if self.given["ckpt"]:
            self._refuse_changes(settings, [("model", name) for name in _ADAPTER_KEYS], _USE_INIT_FROM)
        if self.resumes:
            self._check_resume(settings)
        elif self.given["ckpt"]:
            self._warn_of_training_settings()
        self._warn_of_presets(settings)
        self._warn_of_unknown_entries()
        return cast(Settings, settings)

    def _offered(self) -> Keywords:
        """The stored settings that this kind of run takes, unless they are typed."""
        stored, given = self.stored, self.given
        model, data = stored["model"], dict(stored["data"])
        if not given["ckpt"]:
            form = FORM_KEYS if given["mode"] == "fit" else (*FORM_KEYS, "max_tiles", "fewshot")
            tuning = {key: value for key, value in given["model"].items() if key in TUNING_KEYS}
            recipe = {key: value for key, value in model.items() if key not in TUNING_KEYS}
            return {"model": recipe | tuning, "data": {key: data.get(key) for key in form}}
        if "data" in self.typed["groups"]:
            for key in STAGES if self.resumes else (*STAGES, "max_length"):  # Other samples may be longer.
                del data[key]
        choices = {
            group: name
            for group, name in stored.get("choices", {}).items()
            if group in ("data", "model", "optimizer", "schedule", "experiment") and group not in self.typed["groups"]
        }
        offered = {"model": model, "data": data, "seed": stored["seed"], "choices": choices}
        if not self.resumes:
            return {**offered, "trainer": {"precision": stored["trainer"].get("precision")}}
        trainer = {key: value for key, value in stored["trainer"].items() if key not in _LENGTH_KEYS}
        return {**stored, **offered, "trainer": trainer if self._has_new_length() else stored["trainer"]}

    def _has_new_length(self) -> bool:
        """The earlier limit in steps must not cut short a new one in epochs, nor the other way round."""
        other_epochs = self.given["default_epochs"] != self.stored.get("default_epochs")
        limits = any(self.is_typed("trainer", key) for key in _LENGTH_KEYS)
        return limits or (self.is_typed("default_epochs") and other_epochs)

    def _merged(self, stored: Any, given: Any, key: Key = ()) -> Any:
        """Sections keep the given keys that are not stored. Below them, only what is stored or typed is left."""
        if key in self.typed["keys"] or self._chooses_another(stored, given, key):
            return given
        is_section = len(key) < 2 and isinstance(given, Mapping)
        if not is_section and not self.is_typed(*key):
            return stored
        if not isinstance(given, Mapping):
            return stored if given is _ABSENT else given
        stored = stored if isinstance(stored, Mapping) else {}
        keeps_defaults = is_section and key not in (("model",), ("optimizer",), ("schedule",))
        merged = {}
        for name in {**stored, **given}:  # The order of the entries decides the stream.
            if name not in stored and keeps_defaults:
                merged[name] = given[name]
            elif name in stored or self.is_typed(*key, str(name)):
                merged[name] = self._merged(stored.get(name, _ABSENT), given.get(name, _ABSENT), (*key, str(name)))
        return {name: value for name, value in merged.items() if value is not _ABSENT}

    def _chooses_another(self, stored: object, given: object, key: Key) -> bool:
        """Whether the user named another class here, to which the stored options do not belong."""
        if key == ("model",) or not (key and isinstance(stored, Mapping) and isinstance(given, Mapping)):
            return False
        by_group = len(key) == 1 and key[0] in self.typed["groups"]
        named = by_group or any((*key, name) in self.typed["keys"] for name in ("name", "_target_"))
        return named and components.name_of(stored) != components.name_of(given)

    def _check_model(self) -> None:
        stored, given = self.stored["model"], self.given["model"]
        kind, same_kind = short_kind(stored["kind"]), short_kind(stored["kind"]) == short_kind(given["kind"])
        check_named_class(stored["kind"], RECIPES, same_kind, f"model.kind={kind}")
        # A new run's rates and frozen parts come from its config, which must not be another model's.
        is_new_run = self.given["mode"] == "fit" and not self.resumes
        if not same_kind and (is_new_run or self.is_typed("model", "kind") or "model" in self.typed["groups"]):
            group = {"pretrained": "smolvlm or model=llava"}.get(kind, kind)
            raise ConfigError(
                f"{self.path} holds a {kind} model, and this run is set up for a {given['kind']} one. "
                f"Pass model={group}."
            )
        parameters = inspect.signature(RECIPES[kind]).parameters if kind in RECIPES else {}
        for name, value in given.items():
            if name in ("kind", *TUNING_KEYS, *_FREE_RECIPE_KEYS) or not self.is_typed("model", name):
                continue
            if parameters and name not in parameters:
                raise unknown(f"{kind} model option", name, [*parameters, *TUNING_KEYS])
            earlier = stored.get(name, parameters[name].default if parameters else None)
            if not _same(value, earlier) and not (name in _BASE_KEYS and self._base_may_move(earlier)):
                raise self._refusal(("model", name), value, earlier, "Its weights need that. Remove this setting.")

    def _base_may_move(self, earlier: object) -> bool:
        """Where its weights will be checked by their hash, or where its folder is gone."""
        is_gone = isinstance(earlier, str) and os.path.isabs(earlier) and not os.path.exists(earlier)
        return is_gone or bool(self.checkpoint["lit_mm"].get("base"))

    def _check_resume(self, settings: Keywords) -> None:
        fixed = [("model", "freeze"), ("validate_first",), *(("data", name) for name in FORM_KEYS)]
        self._refuse_changes(settings, fixed, _USE_INIT_FROM)
        optimization = Optimization.of(settings)
        groups = ("optimizer", "schedule")
        for group, choice, given in zip(groups, optimization, Optimization.of(self.given), strict=True):
            if "." in choice.name:
                check_named_class(choice.name, {}, choice.name == given.name, f"{group}._target_={choice.name}")
        optimization.check_resumes(Optimization.of(self.stored), self.path)
        if "default_epochs" not in self.stored and not self._has_new_length():
            warn(
                f"{self.path} is too old to hold its run's length, so this run ends after epoch "
                f"{settings['default_epochs']}. Pass trainer.max_steps or trainer.max_epochs, as at the start."
            )

    def _refuse_changes(self, settings: Keywords, keys: Iterable[Key], fix: str) -> None:
        for key in keys:
            value, earlier = _at(settings, key), _at(self.stored, key)
            if _ABSENT not in (value, earlier) and not _same(value, earlier):
                raise self._refusal(key, value, earlier, fix)

    def _refusal(self, key: Key, value: object, earlier: object, fix: str) -> ConfigError:
        return ConfigError(
            f"{'.'.join(key)} is {_shown(value)} in this run, and was {_shown(earlier)} for {self.path}. {fix}"
        )

    def _warn_of_training_settings(self) -> None:
        """To repeat those that the checkpoint was trained with is no mistake."""
        starts = [(*section, name) for section, names in _FOR_TRAINING.items() for name in names]
        idle = [
            ".".join(key)
            for key, value in leaves(self.given)
            if key in self.typed["keys"] and any(overlap(key, start) for start in starts)
            if (earlier := _at(self.stored, key)) is not _ABSENT and not _same(value, earlier)
        ]
        if idle:
            warn(f"mode={self.given['mode']} does not train, so {', '.join(idle)} can have no effect.")

    def _warn_of_unknown_entries(self) -> None:
        """With a misspelt name in `data.test.NAME=null`, the entry that was meant would stay."""
        keeps_entries = self.given["ckpt"] and "data" not in self.typed["groups"]
        for key in self.typed["keys"] if keeps_entries else ():
            is_left_out = len(key) == 3 and key[0] == "data" and key[1] in STAGES and _at(self.given, key) is None
            if is_left_out and key[2] not in (known := self.stored["data"][key[1]]):
                warn(f"{self.path} has no {key[1]} entry {key[2]!r} to leave out.{nearest(key[2], known)}")

    def _warn_of_presets(self, settings: Keywords) -> None:
        kept = [
            f"{'.'.join(key)}={_shown(_at(settings, key))}"
            for key in self.typed["presets"]
            if key != ("model", "kind") and not _same(_at(settings, key), _at(self.given, key))
        ]
        if kept:
            warn(f"{self.path} keeps {', '.join(kept)}, in place of what the `model=` file sets.")


def all_typed(settings: Settings) -> Typed:
    """For settings that are complete already."""
    keys = [key for key, _ in leaves(settings)]
    return {"keys": keys, "presets": [], "groups": ["data", "model", "optimizer", "schedule"]}
