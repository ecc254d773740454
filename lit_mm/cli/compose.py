"""Where the Hydra configs are, ours and the user's, and how they and a command line become a request for a run."""

import argparse
import difflib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    GrammarParseError,
    InterpolationKeyError,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from lit_mm import migrations
from lit_mm.cli.short_form import Start, written_out
from lit_mm.cli.typed_keys import request_from
from lit_mm.cli.words import Word, WordReader
from lit_mm.demo import demo_folder
from lit_mm.errors import ConfigError, unknown, warn
from lit_mm.models.options import TuningOptions
from lit_mm.pipeline.options import Options
from lit_mm.training.config.settings import CONFIG_KEYS, STAGE_OF_MODE, Key, Request, Settings, leaves

_OPEN_SECTIONS = ("data", "model", "trainer", "optimizer", "schedule", "logger", "callbacks")
"""A new key needs no `+` here, because the class that takes the section refuses a wrong one."""
_BAD_REFERENCES = GrammarParseError, InterpolationKeyError, UnsupportedInterpolationType
_ESCAPE = r"`${NAME}` stands for another setting. To keep it as text, write `\${NAME}`."


def conf_folder() -> Path:
    """Inside the package when it is installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def store_defaults() -> None:
    """Give conf/config.yaml the defaults that the code has, so that each is written once."""
    data = asdict(Options())
    del data["run_dir"]  # The run's own.
    sections: dict[str, Any] = {name: {} for name in _OPEN_SECTIONS}
    sections |= {"data": data, "model": asdict(TuningOptions())}
    run = Settings().values()
    del run["choices"]  # Hydra tells them.
    defaults = OmegaConf.create(run | sections)
    for name in _OPEN_SECTIONS:
        OmegaConf.set_struct(defaults[name], False)
    ConfigStore.instance().store("defaults_from_code", defaults)


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", help="your own config files; default: conf/ in the working folder"
    )


def users_folder(config_dir: str | None) -> Path | None:
    """The folder to search after ours, if there is one."""
    folder = Path(config_dir or "conf").expanduser().absolute()
    if config_dir is not None and not folder.is_dir():
        raise ConfigError(f"--config-dir: {folder} is not a folder.")
    return folder if folder.is_dir() and not folder.samefile(conf_folder()) else None


def overrides_of(
    words: Sequence[str], own: Path | None, multirun: bool = False, config_name: str | None = None
) -> list[str]:
    """Hydra's overrides for a command line. The files that they choose must be in just one folder, ours or `own`."""
    searches_on = any(word.lstrip("+").startswith("hydra.searchpath=") for word in words)
    reader = WordReader(None if searches_on else list(filter(None, (conf_folder(), own))), multirun)
    overrides = written_out(words, reader, lambda read: _start(read, own, config_name))
    hidden = _hidden_files(own) if own else []
    for group, name in _chosen_files(overrides):
        _check_chosen(group, name, own, hidden)
    for file in hidden:
        fix = "Move its settings to experiment/NAME.yaml." if file.parent == own else "Rename it to use it."
        warn(f"{file} is not read, as lit_mm has a file of that name. {fix}")
    return overrides


def _start(words: Sequence[Word], own: Path | None, config_name: str | None) -> Start:
    """Of a sweep over files, the first one decides."""
    overrides = [str(word) for word in words if word.key == ("hydra", "searchpath")]
    for word in words:
        is_group = any((folder / word.key[0]).is_dir() for folder in (conf_folder(), own) if folder)
        if is_group and len(word.key) == 1 and not word.key[0].startswith("hydra"):
            first = [f"{word.prefix}{group}={name}" for group, name in _chosen_files([str(word)])][:1]
            overrides += first if word.sweeps else [str(word)]
    for chosen in _chosen_files(overrides):
        _check_chosen(*chosen, own, [])
    with _composed(overrides, own, config_name) as config:
        data = config.hydra.runtime.choices.get("data")
        is_demo = data in ("demo", "demo_fewshot", "demo_novel") and all(word.key != ("data",) for word in words)
        values = cast(dict[str, Any], OmegaConf.to_container(config))
        return Start(values.get("mode", "fit"), _entries_in(values), data if is_demo else None)


def _entries_in(config: dict[str, Any]) -> set[Key]:
    keys = (key[:3] for key, _ in leaves(config.get("data"), ("data",)))
    return {key for key in keys if len(key) == 3 and key[1] in STAGE_OF_MODE.values()}


def _hidden_files(folder: Path) -> list[Path]:
    """The user's files that Hydra passes over for ours. An exact copy loses nothing."""
    pairs = ((file, folder / file.relative_to(conf_folder())) for file in sorted(conf_folder().rglob("*.yaml")))
    return [theirs for ours, theirs in pairs if theirs.is_file() and theirs.read_bytes() != ours.read_bytes()]


def _chosen_files(overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The group and the name of each file that the overrides ask for, also in a list or a sweep."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except HydraException:
        return  # Hydra reports it when it composes.
    if any(override.key_or_group == "hydra.searchpath" for override in parsed):
        return  # The files may be anywhere.
    for override in parsed:
        group = override.key_or_group
        if override.is_delete() or group.startswith("hydra") or not (conf_folder() / group).is_dir():
            continue
        value: Any = override.value()
        for choice in value.list if override.is_choice_sweep() and hasattr(value, "list") else [value]:
            names = choice if isinstance(choice, list) else [choice]
            yield from ((group, name.removesuffix(".yaml")) for name in names if isinstance(name, str))


def _check_chosen(group: str, name: str, own: Path | None, hidden: Sequence[Path]) -> None:
    folders = [folder / group for folder in (conf_folder(), own) if folder]
    files = [folder / f"{name}.yaml" for folder in folders]
    if files[-1] in hidden:
        raise ConfigError(f"{group}={name} could mean {files[-1]} or lit_mm's own file of that name. Rename yours.")
    if any(file.is_file() for file in files):
        return
    if (misnamed := files[-1].with_suffix(".yml")).is_file():
        raise ConfigError(f"{misnamed}: Hydra reads only files that end in .yaml. Rename it.")
    if group == "model" and "/" in name and not files[-1].parent.is_dir():
        raise ConfigError(f"model= names a file of settings. For a Hub model or a folder: model=hf model.name={name}.")
    raise unknown(group, name, {file.stem for folder in folders for file in folder.glob("*.yaml")})


@contextmanager
def _composed(overrides: Sequence[str], own: Path | None, config_name: str | None = None) -> Iterator[DictConfig]:
    store_defaults()
    name = (config_name or "config").removesuffix(".yaml")
    # `hydra.compose` looks for the primary config only in the first folder.
    first, second = (own, conf_folder()) if own and name != "config" else (conf_folder(), own)
    search = [f"hydra.searchpath={json.dumps([f'file://{second.as_posix()}'], ensure_ascii=False)}"] if second else []
    with as_config_errors(), hydra.initialize_config_dir(str(first), version_base="1.3"):
        yield hydra.compose(name, [*overrides, *search], return_hydra_config=True)


def compose(words: Sequence[str], config_dir: str | None = None) -> Request:
    """What `lit-mm train` would be asked for with these paths and overrides."""
    own = users_folder(config_dir)
    with _composed(overrides_of(words, own), own) as config:
        state = config.hydra
        with open_dict(config):
            del config["hydra"]
        return request_of(config, state)


def _about_unknown_key(name: str) -> str:
    """For a key without a section. Hydra would only advise a `+`, which adds a key that nothing reads."""
    from lit_mm.pipeline.entry import entry_keys

    sections = {
        "trainer.": yaml.safe_load((conf_folder() / "trainer/auto.yaml").read_text(encoding="utf-8")),
        "model.": asdict(TuningOptions()),
        "data.": {*asdict(Options()), *STAGE_OF_MODE.values(), *entry_keys(with_task_options=False)},
        "": {*CONFIG_KEYS, "experiment"} - {"choices"},
    }
    in_full = {key: section + key for section, keys in sections.items() for key in keys}
    if in_full.get(name, name) != name:
        return f"`{name}` needs its section. Write {in_full[name]}=VALUE."
    near = " or ".join(in_full[key] for key in difflib.get_close_matches(name, in_full.keys() - {name}))
    hint = f" Did you mean {near}?" if near else ""
    return f"unknown setting `{name}`.{hint} To add a key of your own, write +{name}=VALUE."


@contextmanager
def as_config_errors() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and YAML into one line of ours."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        text = str(error).split("Config search path")[0].split("See https://hydra.cc")[0]
        cause = error.__cause__
        if isinstance(error, OverrideParseException):
            text = f"cannot read `{error.override}`. Write KEY=VALUE, and quote odd characters: \"KEY='a b'\"."
        elif isinstance(cause, ConfigAttributeError | ConfigKeyError) and (cause.full_key or "").isidentifier():
            text = _about_unknown_key(str(cause.full_key))
        elif isinstance(cause, OmegaConfBaseException) and "To append" not in text:
            text += f": {str(cause).splitlines()[0]}"
        if isinstance(error, _BAD_REFERENCES) or isinstance(cause, _BAD_REFERENCES):
            text += f". {_ESCAPE}"
        raise ConfigError(" ".join(text.split()).removeprefix(": ")) from None


def overrides_for_file(words: Sequence[str], file: Path, multirun: bool) -> list[str]:
    """For another primary config than ours. A run's config.yaml lacks the `hydra` section that reads `run_dir`."""
    with as_config_errors():
        config = yaml.safe_load(file.read_text(encoding="utf-8")) if file.is_file() else None
    is_record = isinstance(config, dict) and "run_dir" in config and "hydra" not in config
    values = config if isinstance(config, dict) else {}
    start = Start(values.get("mode", "fit"), _entries_in(values) if is_record else None)
    overrides = written_out(words, WordReader([file.parent] if is_record else None, multirun), lambda _: start)
    if is_record:
        overrides = [f"++{item}" if item.partition(".")[0] in _OPEN_SECTIONS else item for item in overrides]
    keys = {item.lstrip("+").partition("=")[0] for item in overrides}
    if is_record or "run_dir" in keys:
        section = {"hydra.run.dir": "${run_dir}", "hydra.sweep.dir": "${run_dir}", "hydra.output_subdir": "null"}
        overrides += [f"{key}={value}" for key, value in section.items() if key not in keys]
    return overrides


def _demo_file(name: str) -> str:
    return str(demo_folder() / name)


def request_of(config: DictConfig, state: HydraConf) -> Request:
    """A composed config with its interpolations filled in. `state` is its `hydra` section."""
    OmegaConf.register_new_resolver("demo", _demo_file, replace=True)
    try:
        model, has_weights = config.get("model"), config.get("ckpt") or config.get("init_from")
        if has_weights and isinstance(model, DictConfig) and OmegaConf.is_missing(model, "name"):
            model.name = None  # `model=hf` asks for one, which the checkpoint has.
        values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        fix = _ESCAPE if isinstance(error, _BAD_REFERENCES) else "Set it on the command line."
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}. {fix}") from None
    _check_placement(values)
    values = migrations.settings(values)  # They may be those of a stored config.yaml.
    chosen = state.runtime.choices.items()
    choices = {group: name for group, name in chosen if isinstance(name, str) and not group.startswith("hydra/")}
    # A run's config.yaml has no groups, and keeps the choices of its run.
    settings = Settings.of(values | {"choices": choices} if choices else values)
    return request_from(settings, cast(dict[str, object], OmegaConf.to_container(config)), state, conf_folder())


def _check_placement(values: dict[str, Any]) -> None:
    """A file's first line decides where its keys land, and nothing reads those that land in the wrong place."""
    header = "`# @package _global_`"
    if isinstance(values.get("experiment"), dict):
        raise ConfigError(f"the experiment's file sets nothing. Make {header} its first line.")
    for group in ("data", "model", "trainer", "optimizer", "schedule"):
        if isinstance(values.get(group), dict) and isinstance(values[group].get(group), dict):
            raise ConfigError(f"the {group} file has its keys under `{group}:`, so make {header} its first line.")
    for section in ("data", "model", "trainer", "checkpoint"):
        if not isinstance(values.get(section, {}), dict):
            raise ConfigError(f"`{section}` is a section, and not a value. Set its keys, as in {section}.KEY=VALUE.")
    for stage in ("train", "val", "test", "predict"):
        if isinstance(values.get(stage), dict) and not values["data"].get(stage):
            raise ConfigError(
                f"`{stage}` is outside `data`. In a file that starts with {header}, put it under `data:`."
            )
