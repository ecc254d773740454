"""The short way to give datasets, written out as Hydra's overrides.

`data/cells data.holdout=0.1` becomes `data=custom ++data.train.cells.path=data/cells ++data.train.cells.holdout=0.1`.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from functools import cache

from lit_mm.cli import heavy_imports
from lit_mm.cli.words import Word, WordReader, check_exists, entry_name, may_be_path, quoted
from lit_mm.errors import ConfigError, unknown, warn
from lit_mm.pipeline.options import Options
from lit_mm.training.settings import STAGE_OF_MODE, Key

_STAGES = tuple(STAGE_OF_MODE.values())
_OF_THE_DATAMODULE = (*(item.name for item in fields(Options)), *_STAGES, "processor", "model_config", "fewshot")
_FOR_TRAINING = ("holdout", "weight", "repeat", "group_by", "augment", "exclude")


@dataclass(frozen=True)
class Start:
    """What the config files set, before the command line changes it."""

    mode: str = "fit"
    demo_entries: Collection[str] = ()
    """The names of the train entries, if the data is the demo."""


@dataclass(frozen=True)
class _Dataset:
    stage: str
    name: str
    path: str | None
    """As Hydra's value. None for an entry whose path the user wrote in full."""

    @property
    def key(self) -> Key:
        return "data", self.stage, self.name


def written_out(texts: Sequence[str], reader: WordReader, start_of: Callable[[Sequence[Word]], Start]) -> list[str]:
    """Overrides that are written in full stay as they are. `start_of` is called only for a line that needs it."""
    paths, words = _take_paths([reader.word(text) for text in texts], reader)
    words = [reader.quoted_if_needed(word) for word in words]
    start = cache(lambda: start_of(words))
    datasets = [_Dataset(word.key[1], word.key[2], None) for word in words if _is_full_path(word)]
    for stage, value in paths:
        choices = reader.paths(value)
        if not any(word.key[-1] == "config" for word in words):  # Beside that, OWNER/NAME is a Hub dataset.
            for path in choices:
                check_exists(path)
        stage = stage or _stage_of_bare_paths(words, paths, start)
        name = _unused_name(entry_name(choices[0]) if len(choices) == 1 else "data", stage, datasets)
        datasets.append(_Dataset(stage, name, ",".join(map(quoted, choices))))
    datasets += _other_splits(datasets, words)

    shared = [word for word in words if _is_shared_key(word, datasets)]
    written = [word for word in words if word not in shared]
    chosen = ["data=custom"] if _replaces_entries(bool(paths), written, start) else []
    made = [Word("++", (*dataset.key, "path"), dataset.path) for dataset in datasets if dataset.path]
    made += _for_each_entry(shared, datasets, written)
    # Entries are mixed in the order in which they are first named, and a later override wins.
    full_paths = [word for word in written if _is_full_path(word) and made]
    return [*chosen, *map(str, [*full_paths, *made, *(word for word in written if word not in full_paths)])]


def _take_paths(words: Sequence[Word], reader: WordReader) -> tuple[list[tuple[str | None, str]], list[Word]]:
    """Each path with its stage, if it names one, and the other words."""
    paths: list[tuple[str | None, str]] = []
    others = []
    for word in words:
        key, value = word.key, word.value or ""
        sets_text = word.prefix != "~" and may_be_path(value)
        in_place_of_a_file = key == ("data",) and not word.prefix and reader.names_a_dataset(value)
        if not key or in_place_of_a_file or (key == ("data", "path") and sets_text):
            paths.append((None, value))
        elif _stage_of(word) and key[2:] in ((), ("path",)) and sets_text:
            paths.append((key[1], value))
        else:
            others.append(word)
    return paths, others


def _stage_of(word: Word) -> str | None:
    return word.key[1] if len(word.key) > 1 and word.key[0] == "data" and word.key[1] in _STAGES else None


def _is_full_path(word: Word) -> bool:
    return bool(_stage_of(word)) and word.key[3:] == ("path",) and word.prefix != "~"


def _value_of(words: Sequence[Word], *key: str) -> str | None:
    value = next((word.value for word in reversed(words) if word.key == key and word.prefix != "~"), None)
    return None if value == "null" else value


def _stage_of_bare_paths(
    words: Sequence[Word], paths: Sequence[tuple[str | None, str]], start: Callable[[], Start]
) -> str:
    """The mode's, unless the line gives that stage in another way, as a training line that is repeated does."""
    mode = _value_of(words, "mode") or start().mode
    if mode not in STAGE_OF_MODE:
        if "," in mode:
            raise ConfigError("in a sweep over modes a path needs its stage, as in data.test=PATH.")
        raise unknown("mode", mode, STAGE_OF_MODE)
    stage = STAGE_OF_MODE[mode]
    has_path = stage in (named for named, _ in paths) or any(_is_full_path(w) and w.key[1] == stage for w in words)
    has_holdout = stage == "val" and any(word.key[-1] == "holdout" for word in words)
    return "train" if has_path or has_holdout or _value_of(words, "data", stage, "split") else stage


def _unused_name(name: str, stage: str, datasets: Sequence[_Dataset]) -> str:
    used = {dataset.name for dataset in datasets if dataset.stage == stage}
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in names if candidate not in used)


def _other_splits(datasets: Sequence[_Dataset], words: Sequence[Word]) -> list[_Dataset]:
    """`data.val.split=val` without a val path reads the train paths again."""
    train = [dataset for dataset in datasets if dataset.stage == "train"]
    without_path = [stage for stage in _STAGES if all(dataset.stage != stage for dataset in datasets)]
    others = []
    for stage, dataset in itertools.product(without_path, train):
        if not (split := _value_of(words, "data", stage, "split")):
            continue
        if not any(_value_of(words, *dataset.key[:depth], "split") for depth in (1, 2, 3)):
            raise ConfigError(
                f"train.{dataset.name} would read all splits, also {split!r}. Name its own, as in data.split=train."
            )
        others.append(_Dataset(stage, dataset.name, _reference((*dataset.key, "path"))))
    return others


def _reference(key: Key) -> str:
    return "${" + ".".join(key) + "}"


def _entry_keys(with_task_options: bool = True) -> set[str]:
    with heavy_imports():
        from lit_mm.pipeline.entry import entry_keys

    return entry_keys(with_task_options)


def _is_shared_key(word: Word, datasets: Sequence[_Dataset]) -> bool:
    """Whether it is `data.KEY` or `data.STAGE.KEY` with a key of an entry."""
    if word.key[0] != "data" or len(word.key) < 2 or word.prefix == "~":
        return False
    if not (stage := _stage_of(word)):
        return word.key[1] not in _OF_THE_DATAMODULE
    in_stage = [dataset for dataset in datasets if dataset.stage == stage]
    if len(word.key) < 3 or not in_stage or (len(word.key) > 3 and any(word.key[:3] == d.key for d in in_stage)):
        return False
    # `+data.train.images=PATH` has always added an entry of that name.
    may_add_entry = word.prefix and not any(dataset.path for dataset in in_stage)
    return not may_add_entry and word.key[2] in _entry_keys()


def _for_each_entry(shared: Sequence[Word], datasets: Sequence[_Dataset], written: Sequence[Word]) -> list[Word]:
    """A key for one entry outranks one for a stage, and that one for all."""
    has_own_task = any(word.key[-2:] == ("task", "_target_") or _is_own_task(word) for word in (*shared, *written))
    sources: dict[Key, Word] = {}
    for word in sorted(shared, key=lambda word: bool(_stage_of(word))):
        within = word.key[2:] if _stage_of(word) else word.key[1:]
        if within[0] not in _entry_keys() and not has_own_task:
            raise unknown("data option", within[0], {*_OF_THE_DATAMODULE, *_entry_keys(bool(datasets))})
        sources |= {(*dataset.key, *within): word for dataset in _reached(word, datasets)}
    made: list[Word] = []
    first_of: dict[Word, Key] = {}
    for key, word in sources.items():
        if all(other.key != key for other in written):
            # The other entries follow the first, or a sweep would try every combination of them.
            follows = word in first_of and word.sweeps
            made.append(Word("++", key, _reference(first_of[word]) if follows else word.value))
            first_of.setdefault(word, key)
    return made


def _is_own_task(word: Word) -> bool:
    return word.key[-1] == "task" and "." in (word.value or "")


def _reached(word: Word, datasets: Sequence[_Dataset]) -> list[_Dataset]:
    name = word.key[1]
    if not datasets:
        raise ConfigError(
            f"data.{name} is a key of an entry, and this command has no dataset's path. "
            f"Give one, or name the entry, as in data.train.NAME.{name}={word.value}."
        )
    stages: Collection[str | None] = _STAGES
    if _stage_of(word):
        stages = [name]
    elif name in _FOR_TRAINING:
        stages = ["train"]
    elif name == "split":  # A val entry must not silently read the train split.
        stages = [next(stage for stage in _STAGES if any(dataset.stage == stage for dataset in datasets))]
    if not (reached := [dataset for dataset in datasets if dataset.stage in stages]):
        raise ConfigError(f"data.{name} is for train entries, and this command has none. Remove it.")
    return reached


def _replaces_entries(has_paths: bool, written: Sequence[Word], start: Callable[[], Start]) -> bool:
    """Whether the line's datasets take the place of the demo, and so also of a checkpoint's entries."""
    names = [word.key[2] for word in written if _is_full_path(word) and word.key[1] == "train" and not word.prefix]
    if _value_of(written, "ckpt"):
        names = []  # That is how one of the checkpoint's entries is moved.
    if not (has_paths or names) or any(word.key == ("data",) for word in written) or not start().demo_entries:
        return False
    if has_paths or any(name not in start().demo_entries for name in names):
        return True
    warn(f"train.{names[0]} is an entry of the demo, whose other entries stay. To replace them, give the path alone.")
    return False
