"""Prompts by task: ours, replaced list by list with those of the user's file."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import yaml

from lit_mm.errors import ConfigError, located, unknown
from lit_mm.sources import storage
from lit_mm.sources.textfiles import read_text

_MEGATRON = {"caption": ("CaptioningPretraining", "llava"), "pretrain": ("Captioning", "raw"), "ocr": ("OCR", "raw")}


def as_prompts(value: object, slot: str | None = None) -> tuple[str, ...]:
    """One prompt or a list of them, each of which must hold `{slot}`."""
    prompts = [value] if isinstance(value, str) else value
    if not isinstance(prompts, Sequence) or not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ConfigError(f"prompts must be a list of texts, not {value!r}.")
    for prompt in prompts:
        if slot and f"{{{slot}}}" not in prompt:
            raise ConfigError(f"the prompt {prompt!r} must hold {{{slot}}}.")
    # Megatron's prompts place the image themselves; here the task does.
    return tuple(re.sub(r"\n?<image>\n?", "", prompt) for prompt in prompts)


class Prompted:
    """The base of a task with the option `prompts`, which it checks."""

    prompts: Sequence[str]
    slot: ClassVar[str | None] = None
    """What every prompt must have a place for, as `{slot}`."""

    def __post_init__(self) -> None:
        self.prompts = as_prompts(self.prompts, self.slot)


@lru_cache(maxsize=1)
def default_prompts() -> Mapping[str, tuple[str, ...]]:
    lists = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    return {name: tuple(prompts) for name, prompts in {**lists, "pretrain": lists["caption"]}.items()}


def load_prompts(path: str | os.PathLike[str] | None) -> Mapping[str, tuple[str, ...]]:
    if path is None:
        return default_prompts()
    text = read_text(storage.normalise(path))
    with located(str(path)):
        try:
            lists = (
                json.loads(text)
                if text.lstrip().startswith('{"') or storage.suffix(str(path)) == ".json"
                else yaml.safe_load(text)
            )
        except (yaml.YAMLError, ValueError) as error:
            raise ConfigError(f"not valid YAML or JSON: {' '.join(str(error).split())}") from None
        if not isinstance(lists, dict):
            raise ConfigError("a prompts file maps task names to lists of prompts.")
        megatron = {
            name: lists[group][kind]
            for name, (group, kind) in _MEGATRON.items()
            if isinstance(lists.get(group), dict) and kind in lists[group]
        }
        for name in () if megatron else lists:
            if name not in default_prompts():
                raise unknown("prompt list", name, default_prompts())
        return {**default_prompts(), **{name: as_prompts(value) for name, value in (megatron or lists).items()}}
