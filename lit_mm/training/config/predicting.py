"""A predict entry is asked as the checkpoint was taught: with its task, prompts, categories, template and sizes."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from lit_mm.errors import ConfigError, LitMMWarning, located, warn
from lit_mm.pipeline.datasets import open_dataset
from lit_mm.pipeline.entry import entry_keys, parse_entry
from lit_mm.pipeline.producers import LEAST_NEW_TOKENS_IN_PREDICTION
from lit_mm.runtime import components
from lit_mm.training.checkpoint.record import Checkpoint
from lit_mm.training.config.settings import Keywords

_HOW_IT_IS_ASKED = ("prompt", "max_tiles", "max_new_tokens", "generation")
_OF_IMAGES_ALONE = ("caption", "detection", "ocr", "extract")
"""Data with one of these as its natural task brings no question of its own."""
_OF_QUESTIONS = ("vqa", "chat", "rec", "reg", "preference")


def as_taught(name: str, entry: Keywords, origin: Checkpoint) -> Keywords:
    """The entry, with the checkpoint's values for the keys that it does not set."""
    entry = {key: value for key, value in entry.items() if value is not None}
    options = components.options_of(entry.get("task"))
    if origin.classes:
        return entry if "categories" in options else {"categories": origin.classes, **entry}
    lessons = {taught: _keys_of(taught, origin) for taught, lesson in origin.lessons.items() if lesson.task}
    with located(f"predict.{name}"):
        task = components.name_of(entry.get("task") or _task_for(name, entry, lessons))
    if not (fitting := {taught: keys for taught, keys in lessons.items() if keys["task"] == task}):
        return entry
    own = {**entry, **options}
    if "prompt" in own or "prompts" in own:
        own |= {"prompt": None, "prompts": None}
    left = {taught: {key: keys[key] for key in keys.keys() - own.keys()} for taught, keys in fitting.items()}
    first = name if name in left else next(iter(left))
    if any(keys != left[first] for keys in left.values()):
        warn(f"predict.{name} is asked as train.{first} was. {', '.join(left)} differ: set their keys to choose.")
    longest = max(origin.lessons[taught].max_new_tokens for taught in fitting)
    return {"max_new_tokens": max(longest, LEAST_NEW_TOKENS_IN_PREDICTION), **left[first], **entry}


def _keys_of(name: str, origin: Checkpoint) -> Keywords:
    """Of a train entry. No class is imported, as the checkpoint may name one that the user does not trust."""
    lesson, stored = origin.lessons[name], origin.data["train"].get(name) or {}
    stored = {**stored, **(stored.get("phases") or {}).get((origin.data.get("fewshot") or {}).get("phase", "base"), {})}
    of_the_data = entry_keys(with_task_options=False) - set(_HOW_IT_IS_ASKED)
    keys = {key: value for key, value in stored.items() if key not in of_the_data}
    keys |= components.options_of(stored.get("task"))
    if lesson.task in ("detection", "fewshot_detection") and not keys.get("categories"):
        keys["categories"] = origin.trained_categories
    keys |= {"task": components.name_of(stored.get("task") or lesson.task)}
    keys |= {"template": stored.get("template") and lesson.template}
    return {key: value for key, value in keys.items() if value is not None}


def _task_for(name: str, entry: Keywords, lessons: Mapping[str, Keywords]) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)  # The run gives them, when it opens its data.
        config = replace(parse_entry(entry, "predict"), prompt=None)
        natural = components.name_of(open_dataset(name, "predict", config, strict=False).task)
    taught = list(dict.fromkeys(keys["task"] for keys in lessons.values()))
    unasked = {keys["task"] for keys in lessons.values() if keys["task"] not in _OF_QUESTIONS or "prompt" in keys}
    if not taught or natural not in _OF_IMAGES_ALONE:
        return natural
    if "prompt" in entry:
        return taught[0] if len(taught) == 1 and unasked else "vqa"
    if natural in taught:
        return natural
    if len(unasked) == 1:
        return unasked.pop()
    fix = f"Choose with data.task={' or '.join(sorted(unasked))}" if unasked else "Ask with \"data.prompt='QUESTION'\""
    raise ConfigError(f"the checkpoint has learnt {' and '.join(taught)}, and this data asks no question. {fix}.")
