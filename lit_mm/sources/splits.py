"""The names of a dataset's own splits, and the stage that each of them serves."""

import re
from collections.abc import Collection

from lit_mm.errors import ConfigError

ALL = "all"
"""The `split` that reads all of them as one."""
_SPLIT = re.compile(
    r"(?<![a-z])(train[_-]?val|test[_-]?(?:dev|mini)|devtest|minival|holdout|train|val|eval|test|dev)"
    r"(?:ing|id|idate|idation|uation)?(?:set|data)?(?![a-z])"
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SERVING = {
    "train": ("train", "trainval"),
    "val": ("val", "dev", "eval", "minival", "holdout"),
    "test": ("test", "testdev", "devtest", "testmini"),
}
"""For each stage, the splits that can serve it, the best first."""


class SeveralSplits(ConfigError):
    """One split was asked for and none was named, but the dataset has these."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(f"it has the splits {', '.join(sorted(names))}. Set `split` to one of them, or to {ALL}.")
        self.names = sorted(names)


def split_name(text: str) -> str | None:
    """The split that a name speaks of: `val` for `captions_val2017.json`, `validation` and `ValImages`."""
    found = _SPLIT.findall(_WORD_BREAK.sub(" ", text).lower())
    return re.sub("[_-]", "", found[-1]) if found else None


def is_split(name: str) -> bool:
    return _SPLIT.fullmatch(name.lower()) is not None


def folder_split(name: str) -> str | None:
    """Only for a folder that is named for its split and nothing else: `val2017`, `test_images`, but not `test_run`."""
    return split_name(name) if is_split(re.sub(r"[\d_-]|images?|imgs?|jpeg", "", name.lower())) else None


def path_split(path: str) -> str | None:
    """A folder named for a split outranks the names inside it: `val/train_007.jpg` is validation data."""
    named = [name for name in map(folder_split, path.split("/")[:-1]) if name]
    narrower = [name for name in named if name != "trainval"]
    return next(iter(narrower or named), None) or split_name(path)


def in_split(text: str, split: str) -> bool:
    if is_split(split):
        return path_split(text) == split_name(split)
    return re.search(rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z0-9])", text.lower()) is not None


def by_stage(names: Collection[str]) -> dict[str, str]:
    """For each stage that one of these splits serves, the `split` that reads it."""
    chosen = {}
    for stage, kinds in _SERVING.items():
        for kind in reversed(kinds):
            if alike := [name for name in names if split_name(name) == kind]:
                chosen[stage] = alike[0] if len(alike) == 1 else kind
    return chosen


def are_several(names: Collection[str]) -> bool:
    """Whether the names divide a dataset between stages. Those of folds, or of the parts of one split, do not."""
    return len({split_name(name) or name for name in names}) > 1 and bool(by_stage(names))


def named_by(split: str, names: Collection[str]) -> list[str]:
    """Those of a list of splits that `split` means: itself, or else as `val` means `validation` and `val_easy`."""
    if split in names:
        return [split]
    return [name for name in names if is_split(split) and in_split(name, split)]
