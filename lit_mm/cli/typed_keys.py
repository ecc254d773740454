"""Which of a composed config's keys the user wrote, and which of those nothing reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from lit_mm.errors import nearest, warn
from lit_mm.training.config.settings import CONFIG_KEYS, CheckpointSettings, Key, Request, Settings, leaves, overlap

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)")


class _File(NamedTuple):
    group: str
    """Empty for the primary config."""
    keys: list[Key]
    chooses: list[str]
    """The groups in its defaults list."""
    ours: bool


def as_written(part: object) -> Any:
    """A part of Hydra's own config as lists and dicts. Reading it in place would resolve a `${` in a word or a path."""
    return OmegaConf.to_container(part)


def _files(state: HydraConf, conf: Path) -> Iterator[_File]:
    """The files that Hydra merged. A composed config does not say which of them gave a value."""
    loader = GlobalHydra.instance().config_loader()
    # The loader's own sources lack those that `hydra.searchpath` adds.
    kinds = {source.scheme(): type(source) for source in loader.get_sources()}
    places = as_written(state.runtime.config_sources)
    sources = [kinds[item["schema"]](item["provider"], f"{item['schema']}://{item['path']}") for item in places]
    overrides = as_written(state.overrides.hydra) + as_written(state.overrides.task)
    for default in loader.compute_defaults_list(state.job.config_name, overrides, RunMode.RUN).defaults:
        name, package = default.config_path or "", tuple(filter(None, (default.package or "").split(".")))
        if name.startswith("hydra/") or name == "defaults_from_code":
            continue
        source = next(source for source in sources if source.is_config(name))
        content = cast(dict, OmegaConf.to_container(source.load_config(name).config))
        includes = content.pop("defaults", ())  # Each is a file's name, or as in `override /data: custom`.
        yield _File(
            group=name.rpartition("/")[0].partition("/")[0],
            keys=[key for key, _ in leaves(content, package) if key],
            chooses=[_group_in(next(iter(item))) if isinstance(item, dict) else "" for item in includes],
            ours=source.scheme() == "file" and Path(source.path).resolve() == conf.resolve(),
        )


def _group_in(default: str) -> str:
    """`data`, for `override /data@package`."""
    return default.split()[-1].partition("@")[0].lstrip("/")


def request_from(settings: Settings, config: Mapping[str, object], state: HydraConf, conf: Path) -> Request:
    """Find what the user typed of the `settings`.

    `config` still has their interpolations, and `conf` is the package's own config folder.
    """
    files = list(_files(state, conf))
    written = [file for file in files if not file.ours or file.group == "experiment"]
    groups = {group for file in written for group in file.chooses}
    groups |= {key[0] for file in written if not file.group and not file.chooses for key in file.keys}
    on_the_line: list[Key] = []
    for override in OverridesParser.create().parse_overrides(as_written(state.overrides.task)):
        name, value = override.key_or_group, None if override.is_delete() else override.value()
        is_group = name in state.runtime.choices or (conf / name).is_dir()
        if is_group and not isinstance(value, dict):
            groups.add(name)
        else:
            on_the_line += [key for key, _ in leaves(value, _split(name))]
    # The record of a demo run still holds the keys that the demo's files share among them.
    in_files = [key for file in files if not file.ours for key in file.keys if not key[0].startswith("demo_")]
    _warn_of_unread([*on_the_line, *in_files], {**config, "hydra": OmegaConf.to_container(state)})

    chosen = [file for file in files if file.ours and file.group in groups]
    written += [file for file in chosen if file.group == "data"]
    keys = [*on_the_line, *(key for file in written for key in file.keys)]
    aliases = {"${" + ".".join(key) + "}" for key in keys}
    keys += [key for key, value in leaves(config) if isinstance(value, str) and value in aliases]
    presets = [key for file in chosen if file.group == "model" for key in file.keys]
    return Request(settings, keys, presets, sorted(groups))


def _split(dotted: str) -> Key:
    return tuple(filter(None, re.split(r"[.\[\]]", dotted)))


def _references(value: object, key: Key = ()) -> Iterator[Key]:
    """The keys that the interpolations in `value` refer to."""
    if isinstance(value, str):
        for dots, name in _REFERENCE.findall(value):
            yield (*(key[: -len(dots)] if dots else ()), *_split(name))
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references(item, (*key, str(name)))


def _unknown_part(key: Key) -> tuple[Key, list[str]] | None:
    """The start of a key that `Settings` lacks, and the names that it has there.

    Below a section of keywords, such as `data`, the class that takes them refuses what it does not know.
    """
    if key[0] not in CONFIG_KEYS:
        return key[:1], [name for name in CONFIG_KEYS if name != "choices"]
    saving = [item.name for item in fields(CheckpointSettings)]
    return (key[:2], saving) if key[0] == "checkpoint" and key[-1] not in saving else None


def _warn_of_unread(keys: Sequence[Key], config: Mapping[str, object]) -> None:
    references = [("hydra",), *_references(config)]
    present = {key for key, _ in leaves(config)}
    unread: dict[Key, list[str]] = {}
    for key in keys:
        if key in present and (found := _unknown_part(key)) and not any(overlap(key, other) for other in references):
            start, known = found
            partly_read = any(overlap(start, other) for other in references)
            unread[key if partly_read else start] = [] if partly_read else known
    for key, known in unread.items():
        hint = nearest(key[-1], known) if known else ""
        warn(f"nothing reads `{'.'.join(key)}` or refers to it, so it has no effect.{hint}")
