"""What a run takes from its checkpoint, by each setting's rule. That ranks above the defaults, and below all that the
user typed."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lit_mm.errors import ConfigError, nearest, unknown, warn
from lit_mm.families.registry import FAMILIES
from lit_mm.models.options import TUNING_KEYS, Choice
from lit_mm.models.recipes import RECIPES
from lit_mm.pipeline.entry import STAGES
from lit_mm.runtime import components
from lit_mm.runtime.setting_rules import Start
from lit_mm.training.checkpoint.bases import short_kind
from lit_mm.training.checkpoint.record import Checkpoint, check_named_class
from lit_mm.training.config.settings import RULES, SHAPE, Key, Keywords, Request, Settings, leaves, rule_of

_SECTIONS = ("data", "model", "trainer", "checkpoint")
"""Each key in these is inherited by itself."""
_LENGTH = (("trainer", "max_steps"), ("trainer", "max_epochs"))
_BASE_KEYS = ("name", "vision", "language")
"""Of a recipe: where its published weights are."""
_ABSENT: Any = object()


@dataclass(frozen=True)
class Inheritance:
    request: Request
    checkpoint: Checkpoint

    def settings(self) -> Settings:
        """The run's. A typed value that the checkpoint cannot take is refused."""
        self._check_model()
        values = self._merged()
        data, stored = values["data"], self.checkpoint.settings
        data["family"] = data.get("family") or stored["data"]["family"]  # Null leaves the choice to us.
        check_named_class(data["family"], FAMILIES, self.request.is_typed("data", "family"), "data.family=ITS_PATH")
        if not self._is_same_kind and not self.request.is_typed("threads"):
            values["threads"] = None  # The default model, the tiny one, had set it.
        self._refuse_changes(values)
        settings = replace(Settings.of(values), origin=self.checkpoint)
        if self._start == Start.RESUME:
            self._check_optimization(settings)
            self._warn_of_unknown_length(settings)
        elif self._start == Start.SCORING:
            self._warn_of_training_settings()
        self._warn_of_presets(values)
        self._warn_of_unknown_entries()
        return settings

    @property
    def _start(self) -> Start:
        given = self.request.settings
        if given.ckpt:
            return Start.RESUME if given.trains else Start.SCORING
        return Start.NEW_RUN if given.trains else Start.NEW_SCORING

    @cached_property
    def _given(self) -> Keywords:
        return self.request.settings.values()

    @property
    def _is_same_kind(self) -> bool:
        return short_kind(self.checkpoint.model["kind"]) == short_kind(self._given["model"]["kind"])

    def _merged(self) -> Keywords:
        """The given values, with the checkpoint's wherever this start takes them."""
        given = self._given
        values = given | {name: dict(given[name]) for name in _SECTIONS}
        # The options of the default model mean nothing to the checkpoint's.
        for name in given["model"].keys() - TUNING_KEYS:
            if not self.request.is_typed("model", name):
                del values["model"][name]
        for key, stored in self._offered().items():
            section = values[key[0]] if len(key) == 2 else values
            section[key[-1]] = self._overlaid(stored, _at(given, key), key)
            if section[key[-1]] is _ABSENT:
                del section[key[-1]]
        if self._start in Start.WITH_CKPT:
            kept = {"data", "model", "optimizer", "schedule", "experiment"} - set(self.request.groups)
            choices = self.checkpoint.settings.get("choices", {})
            values["choices"] = given["choices"] | {group: name for group, name in choices.items() if group in kept}
        return values

    def _offered(self) -> dict[Key, Any]:
        """The stored settings that this start takes, unless they are typed."""
        stored: dict[Key, Any] = {}
        for name, value in self.checkpoint.settings.items():
            stored |= {(name, key): item for key, item in value.items()} if name in _SECTIONS else {(name,): value}
        replaced: list[Key] = [*_LENGTH] if self._has_new_length() else []
        if "data" in self.request.groups:
            replaced += [("data", stage) for stage in STAGES]
        return {
            key: value for key, value in stored.items() if self._start in rule_of(key).taken and key not in replaced
        }

    def _has_new_length(self) -> bool:
        """Whether the user typed a length. The stored limit in steps must then not cut short one in epochs."""
        other_epochs = self._given["default_epochs"] != self.checkpoint.settings.get("default_epochs")
        has_limit = any(self.request.is_typed(*key) for key in _LENGTH)
        return has_limit or (self.request.is_typed("default_epochs") and other_epochs)

    def _overlaid(self, stored: Any, given: Any, key: Key) -> Any:
        """A stored value, with what the user has typed within it."""
        if key in self.request.typed or self._names_another_class(stored, given, key):
            return given
        if given is _ABSENT or not self.request.is_typed(*key):
            return stored
        if not isinstance(given, Mapping):
            return given
        stored = stored if isinstance(stored, Mapping) else {}
        merged = {
            name: self._overlaid(stored.get(name, _ABSENT), given.get(name, _ABSENT), (*key, str(name)))
            for name in {**stored, **given}  # The stored order of the entries decides the stream.
            if name in stored or self.request.is_typed(*key, str(name))
        }
        return {name: value for name, value in merged.items() if value is not _ABSENT}

    def _names_another_class(self, stored: object, given: object, key: Key) -> bool:
        """Whether the user named another class here, to which the stored options do not belong."""
        if not (isinstance(stored, Mapping) and isinstance(given, Mapping)):
            return False
        by_group = len(key) == 1 and key[0] in self.request.groups
        named = by_group or any((*key, name) in self.request.typed for name in ("name", "_target_"))
        return named and components.name_of(stored) != components.name_of(given)

    def _check_model(self) -> None:
        """Refuse another kind of model, and a typed option that would give the weights another shape."""
        stored, given = self.checkpoint.model, self._given["model"]
        kind = short_kind(stored["kind"])
        check_named_class(stored["kind"], RECIPES, self._is_same_kind, f"model.kind={kind}")
        is_chosen = self.request.is_typed("model", "kind") or "model" in self.request.groups
        # A new run's rates and frozen parts come from its config, which must not be another model's.
        if not self._is_same_kind and (is_chosen or self._start == Start.NEW_RUN):
            group = {"pretrained": "hf, or the preset that it was trained with"}.get(kind, kind)
            raise ConfigError(
                f"{self.checkpoint.path} holds a {kind} model, and this run is set up for a {given['kind']} one. "
                f"Pass model={group}."
            )
        parameters = inspect.signature(RECIPES[kind]).parameters if kind in RECIPES else {}
        for name, value in given.items():
            if name == "kind" or rule_of(("model", name)) != SHAPE or not self.request.is_typed("model", name):
                continue
            if parameters and name not in parameters:
                raise unknown(f"{kind} model option", name, [*parameters, *TUNING_KEYS])
            earlier = stored.get(name, parameters[name].default if parameters else None)
            if not _same(value, earlier) and not (name in _BASE_KEYS and self._base_may_move(earlier)):
                raise self._refusal(("model", name), value, earlier, "Its weights need that. Remove this setting.")

    def _base_may_move(self, earlier: object) -> bool:
        """Another folder may stand for the base if its files will be checked by their hash, or its own is gone."""
        is_gone = isinstance(earlier, str) and os.path.isabs(earlier) and not os.path.exists(earlier)
        return is_gone or bool(self.checkpoint.base)

    def _refuse_changes(self, values: Keywords) -> None:
        """Refuse a value that differs from a fixed one. The model and the optimizer have checks of their own."""
        for key, rule in RULES.items():
            if self._start not in rule.fixed or key in (("model",), ("optimizer",)):
                continue
            value, earlier = _at(values, key), _at(self.checkpoint.settings, key)
            if _ABSENT not in (value, earlier) and not _same(value, earlier):
                fix = "Remove this setting, or start a new run with init_from in place of ckpt."
                raise self._refusal(key, value, earlier, fix)

    def _refusal(self, key: Key, value: object, earlier: object, fix: str) -> ConfigError:
        return ConfigError(
            f"{'.'.join(key)} is {_shown(value)} in this run, and was {_shown(earlier)} for {self.checkpoint.path}. "
            f"{fix}"
        )

    def _check_optimization(self, settings: Settings) -> None:
        """The stored state fits only its own optimizer, and would replace any new options."""
        path, groups = self.checkpoint.path, ("optimizer", "schedule")
        for group, choice, given in zip(groups, settings.optimization, self.request.settings.optimization, strict=True):
            if "." in choice.name:
                check_named_class(choice.name, {}, choice.name == given.name, f"{group}._target_={choice.name}")
        optimizer, schedule = settings.optimization
        stored_optimizer, stored_schedule = (Choice.of(group, self.checkpoint.settings[group]) for group in groups)
        if optimizer != stored_optimizer:
            key = "optimizer._target_" if "." in stored_optimizer.name else "optimizer"
            raise ConfigError(
                f"{path} was trained with the optimizer {stored_optimizer}, and this run has {optimizer}. "
                f"To resume, pass {key}={stored_optimizer.name} with the same options; "
                "to change it, use init_from in place of ckpt."
            )
        if schedule != stored_schedule:
            warn(f"{path} was trained with the schedule {stored_schedule}, and goes on with {schedule}.")

    def _warn_of_unknown_length(self, settings: Settings) -> None:
        if "default_epochs" not in self.checkpoint.settings and not self._has_new_length():
            warn(
                f"{self.checkpoint.path} is too old to hold its run's length, so this run ends after epoch "
                f"{settings.default_epochs}. Pass trainer.max_steps or trainer.max_epochs, as at the start."
            )

    def _warn_of_training_settings(self) -> None:
        """Name typed settings that only training reads. To repeat the checkpoint's own values is no mistake."""
        idle = []
        for key, value in leaves(self._given):
            earlier = _at(self.checkpoint.settings, key)
            is_changed = earlier is not _ABSENT and not _same(value, earlier)
            if key in self.request.typed and rule_of(key).only_in_training and is_changed:
                idle.append(".".join(key))
        if idle:
            warn(f"mode={self._given['mode']} does not train, so {', '.join(idle)} can have no effect.")

    def _warn_of_unknown_entries(self) -> None:
        """With a misspelt name in `data.test.NAME=null`, the entry that was meant would stay."""
        if self._start not in Start.WITH_CKPT or "data" in self.request.groups:
            return
        for key in self.request.typed:
            is_left_out = len(key) == 3 and key[0] == "data" and key[1] in STAGES and _at(self._given, key) is None
            if is_left_out and key[2] not in (known := self.checkpoint.data[key[1]]):
                warn(f"{self.checkpoint.path} has no {key[1]} entry {key[2]!r} to leave out.{nearest(key[2], known)}")

    def _warn_of_presets(self, values: Keywords) -> None:
        kept = [
            f"{'.'.join(key)}={_shown(_at(values, key))}"
            for key in self.request.presets
            if key != ("model", "kind") and not _same(_at(values, key), _at(self._given, key))
        ]
        if kept:
            warn(f"{self.checkpoint.path} keeps {', '.join(kept)}, in place of what the `model=` file sets.")


def _at(values: object, key: Key) -> Any:
    for name in key:
        values = values.get(name, _ABSENT) if isinstance(values, Mapping) else _ABSENT
    return values


def _same(first: object, second: object) -> bool:
    """Whether they spell one value: `bins` and `{name: bins}`, a list in another order, a relative path."""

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
