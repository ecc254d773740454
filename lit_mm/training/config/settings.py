"""A run's settings, as plain values: what conf/config.yaml describes and RUN/config.yaml records."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict

from typing_extensions import NotRequired

Keywords = dict[str, Any]
"""The arguments of a class, which checks them itself."""
Key = tuple[str, ...]
"""The path to a setting, such as `("data", "batch_size")`."""
STAGE_OF_MODE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class Typed(TypedDict):
    """What the user asked for, as against what is only a default. A checkpoint's settings rank between the two."""

    keys: list[Key]
    """Set or removed on the command line, in an experiment, a chosen data file or a file of the user's."""
    presets: list[Key]
    """Set by the file of ours that `model=` chose."""
    groups: list[str]
    """The config groups for which a file was chosen."""


class CheckpointSettings(TypedDict):
    monitor: str
    """The score that chooses `best.ckpt`, as `val/NAME/METRIC`. `val/loss` is the mean over the val entries."""
    every_n_steps: int | None
    """How often `last.ckpt` is saved. It is also saved after each epoch, and on a signal."""
    all_weights: NotRequired[bool]
    """Also keep the weights that the base model supplies."""


class Settings(TypedDict):
    """The keys that are not required are missing from the config.yaml of a run of release 0.1.0."""

    mode: Literal["fit", "validate", "test", "predict"]
    """What the run does: train and then test, score the val entries, score the test entries, or write answers for
    the predict entries."""
    ckpt: str | None
    """Under `fit`, the checkpoint to resume from. In the other modes, the weights to use; without it they use the
    model as it is built."""
    init_from: str | None
    """A checkpoint whose weights start a new run, with any adapters merged in."""
    seed: int
    """Seeds the model and, unless `data.seed` is set, the data."""
    run_dir: str
    """The run's folder, for its checkpoints, scores and logs."""
    threads: int | None
    """torch's CPU threads in each process. Default: they are left as they are."""
    default_epochs: int
    """The run's length when neither `trainer.max_steps` nor `trainer.max_epochs` is set."""
    validate_first: bool
    """Also validate before the first step, and report those scores as `before/NAME/METRIC`."""
    early_stopping: int | None
    """Stop after this many validations without a better value of `checkpoint.monitor`."""
    checkpoint: CheckpointSettings
    data: Keywords
    """Of `MultimodalDataModule`."""
    model: Keywords
    """`kind`, and those of that recipe and of `Tuning`."""
    trainer: Keywords
    """Of Lightning's `Trainer`."""
    logger: dict[str, Keywords]
    optimizer: NotRequired[Keywords]
    schedule: NotRequired[Keywords]
    callbacks: NotRequired[dict[str, Keywords | None]]
    choices: NotRequired[dict[str, str]]
    """The file that was chosen in each config group, such as `{"data": "demo"}`."""
    typed: NotRequired[Typed]
    """Until `full_settings` has used it. Without it, every key counts as typed."""


def leaves(value: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each setting with its key. A list or an empty mapping is one setting."""
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from leaves(item, (*key, str(name)))
    else:
        yield key, value


def overlap(first: Key, second: Key) -> bool:
    """Whether they are one key, or one lies within the other."""
    return first[: len(second)] == second[: len(first)]
