"""The short way to give datasets, written out as Hydra's overrides.

`data/cells data.holdout=0.1` becomes `data=custom ++data.train.cells.path=data/cells ++data.train.cells.holdout=0.1`.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache

from lit_mm.cli import heavy_imports
from lit_mm.cli.words import Word, WordReader, check_path, entry_name, may_be_path, quoted
from lit_mm.errors import ConfigError, nearest, unknown, warn
from lit_mm.pipeline.options import Options
from lit_mm.training.config.settings import STAGE_OF_MODE, Key, leaves

_STAGES = tuple(STAGE_OF_MODE.values())
_OF_THE_DATAMODULE = (*(item.name for item in fields(Options)), *_STAGES, "processor", "model_config", "fewshot")
_FOR_TRAINING = ("holdout", "weight", "repeat", "balance_by", "group_by", "augment", "exclude")
_MANY_PATHS = 10
_OF_HOLDOUT = " An entry that comes of `holdout` or of a dataset's own splits has the keys of its train entry."


@dataclass(frozen=True)
class Start:
    """What the config files set, before the command line changes it."""

    mode: str = "fit"
    entries: Collection[Key] | None = None
    """Each as `("data", STAGE, NAME)`. None if they are not known."""
    demo: str | None = None
    """The name of the `data` file, if that is a demo and the line did not ask for it with `data=`."""

    def lacks(self, entry: Key) -> bool:
        return self.entries is not None and entry not in self.entries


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
    if (count := sum(stage is None for stage, _ in paths)) >= _MANY_PATHS:
        warn(f"these {count:,} paths are {count:,} datasets. If they are parts of one, quote the glob: 'shards/*.tar'.")
    words = [reader.quoted_if_needed(word) for word in words]
    start = cache(lambda: start_of(words))
    datasets = [_Dataset(word.key[1], word.key[2], None) for word in words if _is_full_path(word)]
    for stage, value in paths:
        choices = reader.paths(value)
        if not any(word.key[-1] == "config" for word in words):  # Beside that, OWNER/NAME is a Hub dataset.
            for path in choices:
                check_path(path, stage)
        stage = stage or _stage_of_bare_paths(words, paths, start)
        used = [*(dataset.key for dataset in datasets), *(() if start().demo else start().entries or ())]
        name = _unused_name(entry_name(choices[0]) if len(choices) == 1 else "data", stage, used)
        datasets.append(_Dataset(stage, name, ",".join(map(quoted, choices))))
    datasets += _other_splits(datasets, words)

    shared = [word for word in words if _is_shared_key(word, datasets, start)]
    written = [word for word in words if word not in shared]
    _check_names(written, datasets, start)
    chosen = ["data=custom"] if _replaces_entries(bool(paths), written, start) else []
    if shared:  # They also go to an entry that is given as one value.
        written = list(map(_with_path_as_key, written))
        given = [key for key in _given_datasets(written) if all(key != dataset.key for dataset in datasets)]
        datasets += [_Dataset(stage, name, None) for _, stage, name in given]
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
        elif _stage_of(word) and len(key) == 2 and isinstance(word.parsed, list):
            raise ConfigError(f"data.{key[1]} takes one path. Give each path its own data.{key[1]}=.")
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
    """The mode's, unless the line has other data to score, as a training line that is repeated does."""
    mode = _value_of(words, "mode") or start().mode
    if mode not in STAGE_OF_MODE:
        if "," in mode:
            raise ConfigError("in a sweep over modes a path needs its stage, as in data.test=PATH.")
        raise unknown("mode", mode, STAGE_OF_MODE)
    stage = STAGE_OF_MODE[mode]
    named = {named for named, _ in paths} | {word.key[1] for word in words if _is_full_path(word)}
    splits = [word for word in words if word.key[0] == "data" and word.key[-1] == "split"]
    # Without a train split, `data.test.split=test` only says which part of the paths to test.
    if any(_stage_of(word) in (None, "train") for word in splits):
        named |= {_stage_of(word) for word in splits if len(word.key) == 3}
    has_holdout = stage == "val" and any(word.key[-1] == "holdout" for word in words)
    return "train" if named - {None, "train"} or has_holdout else stage


def _unused_name(name: str, stage: str, used: Collection[Key]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in names if ("data", stage, candidate) not in used)


def _other_splits(datasets: Sequence[_Dataset], words: Sequence[Word]) -> list[_Dataset]:
    """`data.val.split=val` without a val path reads the train paths again."""
    train = [dataset for dataset in datasets if dataset.stage == "train"]
    without_path = [stage for stage in _STAGES if all(dataset.stage != stage for dataset in datasets)]
    others = []
    for stage, dataset in itertools.product(without_path, train):
        if _value_of(words, "data", stage, "split"):
            others.append(_Dataset(stage, dataset.name, _reference((*dataset.key, "path"))))
    return others


def _reference(key: Key) -> str:
    return "${" + ".".join(key) + "}"


def _entry_keys(with_task_options: bool = True) -> set[str]:
    with heavy_imports():
        from lit_mm.pipeline.entry import entry_keys

    return entry_keys(with_task_options)


def _is_shared_key(word: Word, datasets: Sequence[_Dataset], start: Callable[[], Start]) -> bool:
    """Whether it is `data.KEY` or `data.STAGE.KEY` with a key of an entry."""
    if word.key[0] != "data" or len(word.key) < 2 or word.prefix == "~":
        return False
    if not (stage := _stage_of(word)):
        return word.key[1] not in _OF_THE_DATAMODULE
    in_stage = [dataset for dataset in datasets if dataset.stage == stage]
    if len(word.key) < 3 or (len(word.key) > 3 and any(word.key[:3] == d.key for d in in_stage)):
        return False
    if not in_stage and (len(word.key) > 3 or word.value == "null" or start().entries is None):
        return False  # It may name an entry that we cannot see, such as a checkpoint's.
    if in_stage and len(word.key) == 3 and isinstance(word.parsed, int | float | list):
        return True  # No entry has such a value, so this is a key, if perhaps a misspelt one.
    # `+data.train.images=PATH` adds an entry of that name, as a `+` does in Hydra.
    may_add_entry = word.prefix and not any(dataset.path for dataset in in_stage)
    return not may_add_entry and word.key[2] in _entry_keys() and word.key[:3] not in (start().entries or ())


def _added(words: Sequence[Word]) -> set[Key]:
    return {key[:3] for word in words if word.prefix.startswith("+") for key, _ in leaves(word.parsed, word.key)}


def _check_names(words: Sequence[Word], datasets: Sequence[_Dataset], start: Callable[[], Start]) -> None:
    """A misspelt name in `data.test.NAME=null` would keep the entry, and in `data.test.NAME.KEY` make a new one."""
    if _value_of(words, "ckpt"):
        return  # The checkpoint's entries are not known yet.
    named = {*_given_datasets(words), *(dataset.key for dataset in datasets), *_added(words)}
    has_paths = any(dataset.path for dataset in datasets)
    for word in words:
        stage, entry = _stage_of(word), word.key[:3]
        leaves_out, changes = len(word.key) == 3 and word.value == "null", len(word.key) > 3 and has_paths
        if leaves_out and stage in ("val", "test") and ("data", "train", entry[2]) in named:
            continue  # It may be one of that entry's own splits.
        if stage and not word.prefix and (leaves_out or changes) and entry not in named and start().lacks(entry):
            in_files = () if has_paths and start().demo else start().entries or ()
            known = {key[2] for key in (*named, *in_files) if key[:-1] == entry[:2]}
            raise ConfigError(
                f"unknown {stage} entry {entry[2]!r}.{nearest(entry[2], known)}{_OF_HOLDOUT * (stage == 'val')}"
            )


def _for_each_entry(shared: Sequence[Word], datasets: Sequence[_Dataset], written: Sequence[Word]) -> list[Word]:
    """A key for one entry outranks one for a stage, and that one for all."""
    has_own_task = any(word.key[-2:] == ("task", "_target_") or _is_own_task(word) for word in (*shared, *written))
    sources: dict[Key, Word] = {}
    for word in sorted(shared, key=lambda word: bool(_stage_of(word))):
        within = word.key[2:] if _stage_of(word) else word.key[1:]
        if within[0] not in _entry_keys() and not has_own_task:
            if _stage_of(word):
                raise unknown("key of an entry", within[0], _entry_keys())
            raise unknown("data option", within[0], {*_OF_THE_DATAMODULE, *_entry_keys(bool(datasets))})
        sources |= {(*dataset.key, *within): word for dataset in _reached(word, datasets, written)}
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


def _reached(word: Word, datasets: Sequence[_Dataset], words: Sequence[Word]) -> list[_Dataset]:
    if stage := _stage_of(word):
        if reached := [dataset for dataset in datasets if dataset.stage == stage]:
            return reached
        of_holdout = _OF_HOLDOUT * (stage == "val")
        raise ConfigError(
            f"data.{stage}.{word.key[2]} is for the {stage} paths, and this command has none. Give one with "
            f"data.{stage}=PATH, or name an entry, as in data.{stage}.NAME.{word.key[2]}={word.value}.{of_holdout}"
        )
    name = word.key[1]
    if not datasets:
        mode = "fit" if name in _FOR_TRAINING else _value_of(words, "mode") or "fit"
        raise ConfigError(
            f"data.{name} is a key of an entry, and this command has no dataset's path. Give one, or name the entry, "
            f"as in data.{STAGE_OF_MODE.get(mode, 'train')}.NAME.{'.'.join(word.key[1:])}={word.value}."
        )
    stages: Collection[str] = _STAGES
    if name in _FOR_TRAINING:
        stages = ["train"]
    elif name == "split":  # A val entry must not silently read the train split.
        stages = [next(stage for stage in _STAGES if any(dataset.stage == stage for dataset in datasets))]
    if not (reached := [dataset for dataset in datasets if dataset.stage in stages]):
        raise ConfigError(f"data.{name} is for train entries, and this command has none. Remove it.")
    return reached


def _given_datasets(words: Sequence[Word]) -> Iterator[Key]:
    """The entries to which a word gives a path: in full, as their value, or within a mapping."""
    for word in words:
        if _stage_of(word) and word.prefix != "~":
            for key, value in leaves(word.parsed, word.key):
                if key[3:] == ("path",) or _is_path_as_value(key, value):
                    yield key[:3]


def _is_path_as_value(key: Key, value: object) -> bool:
    """As in `data.train.NAME=PATH`."""
    return len(key) == 3 and isinstance(value, str) and may_be_path(value)


def _with_path_as_key(word: Word) -> Word:
    is_value = _stage_of(word) and word.prefix != "~" and _is_path_as_value(word.key, word.parsed)
    return Word(word.prefix, (*word.key, "path"), word.value) if is_value else word


def _replaces_entries(has_paths: bool, written: Sequence[Word], start: Callable[[], Start]) -> bool:
    """Whether the line's datasets take the place of the demo, and so also of a checkpoint's entries."""
    if any(word.key == ("data",) for word in written):
        return False
    given = [entry for entry in _given_datasets(written) if entry not in _added(written)]
    if not (has_paths or given) or not start().demo:
        return False
    # The checkpoint's entries outrank the default demo, though not an experiment's. A path in full moves one of them.
    if not has_paths and _value_of(written, "ckpt") and start().demo == "demo":
        return False
    if has_paths or any(map(start().lacks, given)):
        return True
    if names := [name for _, stage, name in given if stage == "train"]:
        warn(
            f"train.{names[0]} is an entry of the demo, whose other entries stay. To replace them, give the path alone."
        )
    return False
