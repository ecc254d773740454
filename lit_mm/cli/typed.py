"""Which of a composed config's keys the user wrote, and which of those nothing reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast, get_type_hints

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf
from typing_extensions import is_typeddict

from lit_mm.errors import nearest, warn
from lit_mm.training.config.settings import Key, Settings, Typed, leaves, overlap

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)")


class _File(NamedTuple):
    group: str
    """Empty for the primary config."""
    keys: list[Key]
    chooses: list[str]
    """The groups in its defaults list."""
    ours: bool


def as_written(overrides: list[str]) -> list[str]:
    """Hydra keeps them in its config, which would resolve their interpolations."""
    return cast(list[str], OmegaConf.to_container(overrides))


def _files(state: HydraConf, conf: Path) -> Iterator[_File]:
    """Those that Hydra merged. It keeps no record of them, and a launcher's job has no loader, so one is made."""
    search = ConfigSearchPathImpl()
    for source in state.runtime.config_sources:
        search.append(source.provider, f"{source.schema}://{source.path}")
    loader = ConfigLoaderImpl(search)
    overrides = as_written(state.overrides.hydra) + as_written(state.overrides.task)
    for default in loader.compute_defaults_list(state.job.config_name, overrides, RunMode.RUN).defaults:
        name, package = default.config_path or "", tuple(filter(None, (default.package or "").split(".")))
        if name.startswith("hydra/") or (file := loader.repository.load_config(name)) is None:
            continue
        scheme, _, folder = file.path.partition("://")
        yield _File(
            group=name.rpartition("/")[0].partition("/")[0],
            keys=[key for key, _ in leaves(OmegaConf.to_container(file.config), package) if key],
            chooses=[getattr(item, "group", "").lstrip("/") for item in file.defaults_list or ()],
            ours=name == "defaults_from_code" or (scheme == "file" and Path(folder).resolve() == conf.resolve()),
        )


def typed_in(config: Mapping[str, object], state: HydraConf, conf: Path) -> Typed:
    """`config` still has its interpolations, and `conf` is the package's own config folder."""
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
    return {"keys": keys, "presets": presets, "groups": sorted(groups)}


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
    section: object = Settings
    for depth, name in enumerate(key, 1):
        if not is_typeddict(section):
            break
        known = get_type_hints(section)
        if name not in known:
            return key[:depth], [other for other in known if other not in ("typed", "choices")]
        section = known[name]
    return None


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
