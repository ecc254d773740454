"""An entry's settings, checked before any file is opened."""

import inspect
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge

from lit_mm.errors import ConfigError, check_choice, located, unknown
from lit_mm.pipeline.exclusions import Exclude
from lit_mm.runtime import components
from lit_mm.runtime.components import Spec
from lit_mm.runtime.validation import Count, Flag, Number, Positive, Share, Text, Whole, check, checked
from lit_mm.sources.formats import FORMATS
from lit_mm.sources.formats.hf import HfDataset
from lit_mm.sources.parsing.box_formats import BoxFormatSpec
from lit_mm.tasks import TASKS

STAGES = ("train", "val", "test", "predict")
_GENERATION = {
    "do_sample": Flag,
    "temperature": Positive,
    "top_k": Whole,
    "top_p": Share,
    "min_p": Share,
    "num_beams": Count,
    "length_penalty": Number,
    "repetition_penalty": Positive,
    "no_repeat_ngram_size": Whole,
    "min_new_tokens": Whole,
}
"""The options of transformers' `generate` that a user may set."""
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
@checked
class Entry:
    """One dataset with its task. A dict with these keys does as well, and may hold the task's options beside them.

    Entry("data/cells", split="train", task="detection", holdout=0.1)
    """

    path: str | os.PathLike[str] | HfDataset | Mapping[str, HfDataset]
    """An annotation file, a folder, a zip file, a glob, an fsspec URL, `hf://datasets/OWNER/NAME`, a
    `datasets.Dataset`, or a `DatasetDict`."""
    _: KW_ONLY
    format: Spec | None = None
    """The format's name. Default: detected, when the files leave no doubt. In a folder of several formats, the task
    decides."""
    images: Text | os.PathLike[str] | None = None
    """The folder of the images. Default: beside the annotations or one level up, also in `images/` and in a folder
    named for the split, such as `val2017/`. It may be a web server. Records may name files there, also where they
    may not name others."""
    split: str | None = None
    """The part to read, such as `train`. It chooses files or folders by name, VOC's and YOLO's lists, or records by
    their `split` field. `all` reads them as one. Default: the one for the entry's stage; a train entry's other splits
    then become val and test entries of the same name, for a stage that has none."""
    config: str | None = None
    """Which of a Hub dataset's configs to read. Default: its only or default one."""
    task: Spec | None = None
    """What to ask of each sample: a name, or `{name: ocr, style: document}`. Default: the format's natural task."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Which field of a JSON, CSV or Parquet record fills which role, as in `{image: file, caption: alt}`."""
    ignore: str | Sequence[str] | None = None
    """Fields and files to pass over in silence, by name or glob pattern."""
    box_format: BoxFormatSpec | None = None
    """How the records write boxes, where the format leaves that open: `xywh`, `cxcywh fractions`."""
    encoding: Text | None = None
    """The encoding of its text files, such as `cp1252`, `gbk` or `shift_jis`. A file with a byte order mark follows
    that. Default: UTF-8."""
    where: Mapping[str, object] = field(default_factory=dict)
    """Keep the records whose fields have these values, or one of a list of them, as in `{organ: chest}`."""
    unlabelled: Literal["empty", "skip"] | None = None
    """Whether images without a label file show none of the categories, or are left out. Default: they are left out, and
    more than a few stop the run. In a predict entry, `empty` also adds the images that the records leave out."""
    levels: Sequence[Number] | None = None
    """The two values that become black and white in images of over 8 bits. Default: found in the training images."""
    balance_by: Text | None = None
    """Draw each value of this field equally often in training. `label` also stands for the objects' categories."""
    weight: Positive | None = None
    """The entry's relative share of the training samples. Give it to all train entries, or to none."""
    repeat: Positive | None = None
    """Without weights, an entry's share follows its size, and this multiplies that size."""
    holdout: Positive | None = None
    """A share of the images (below 1), or a count of samples, that moves to a val entry of the same name."""
    group_by: str | None = None
    """The field whose values `holdout` keeps together. Default: an image stays with its copies and siblings, and a
    prompt without an image with its repeats."""
    overlap: Literal["drop", "keep"] | None = None
    """Whether training samples that are also in a val or test entry leave training, or stay and flatter the scores.
    Either entry may say it. Default: they leave, but over a tenth of a train entry stops the run."""
    augment: Spec | None = None
    """`true` for the task's own preset, a preset's name, or lists of steps. Only training is augmented."""
    slices: Annotated[int, Ge(32)] | Literal[0] | None = None
    """Cut larger images into overlapping windows of this side in pixels, and merge their predictions. It is for the
    tasks `boxes` and `detection`. 0 keeps images whole. Default: outside training, that of the train entries."""
    limit: Count | None = None
    """Use a fixed subset of this many samples, taken after `holdout`. Neither depends on the run's seed."""
    exclude: Exclude | None = None
    """Samples to leave out: a list of keys, or a file of them such as `lit-mm review`'s page saves. It comes after
    `holdout` and `limit`, so no other sample moves. An unknown key is an error."""
    metrics: Sequence[Spec] | None = None
    """The scores of a val or test entry. Default: the task's own."""
    report_by: str | Sequence[str] | None = None
    """Also give the scores for each value of this field, or of each of these fields."""
    max_new_tokens: Count | None = None
    """The most tokens that a generated answer may have. Default: a quarter more than the entry's longest answer, and
    at least 128 for a pretrained model, or 256 for a predict entry."""
    generation: Mapping[str, object] = field(default_factory=dict)
    """How answers are decoded, as in `{"num_beams": 3}`. Default: greedily, whatever the model's own config says."""
    template: str | None = None
    """The chat template of this entry, in place of the DataModule's."""
    max_tiles: Count | None = None
    """The most tiles for an image of this entry, in place of the DataModule's."""
    prompt: Text | None = None
    """The one prompt to use, or the question for images that come without one."""
    phases: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """Keys that differ in a few-shot phase, as in `{"novel": {"path": "shots.json"}}`."""
    task_options: Mapping[str, object] = field(default_factory=dict)
    """Only for `Entry` in Python: options of the task. In a config or a dict they stand beside the other keys."""

    def __post_init__(self) -> None:
        for name, value in (("group_by", self.group_by), *(("report_by", item) for item in self.reported_fields)):
            if isinstance(value, Collection):  # A number may name a field.
                check(name, value, Text)
        for name, registry in (("format", FORMATS), ("task", TASKS)):
            if getattr(self, name):
                components.check_spec(name, getattr(self, name), registry)
        if not isinstance(self.task_options, Mapping):
            raise ConfigError(f"task_options must map the task's options to values, not {self.task_options!r}.")
        if not isinstance(self.where, Mapping):
            raise ConfigError(f"where must map fields to values, as in {{organ: chest}}, not {self.where!r}.")
        if self.holdout is not None and self.holdout >= 1:
            check("holdout, unless it is a share below 1,", self.holdout, Count)
        if not isinstance(self.exclude, str | os.PathLike | list | tuple | None):
            raise ConfigError(f"`exclude` is a list of keys, as in [KEY], or a file of them, not {self.exclude!r}.")
        check_generation(self.generation)
        if self.weight is not None and self.repeat is not None:
            raise ConfigError("`repeat` has no effect beside `weight`. Remove one.")
        if self.metrics is not None and not isinstance(self.metrics, list | tuple):
            object.__setattr__(self, "metrics", [self.metrics])
        if self.config is not None and not isinstance(self.path, str | os.PathLike):
            raise ConfigError("`config` has no effect on a dataset that is loaded already. Remove it.")
        if self.format is not None:
            components.factory_of(self.format, FORMATS, "format")

    @property
    def says_what_it_is(self) -> bool:
        """Whether it names its format or its task, which lifts the refusal of a guess."""
        return self.format is not None or self.task is not None

    @property
    def options_of_task(self) -> dict[str, object]:
        return {**self.task_options, **components.options_of(self.task)}

    @property
    def reported_fields(self) -> tuple[str, ...]:
        given = self.report_by or ()
        return tuple(given) if isinstance(given, list | tuple) else (str(given),)

    @property
    def fields_read(self) -> tuple[str | None, ...]:
        """The fields of the records that the entry reads, beside those that its format does."""
        within = self.options_of_task.get("within")
        return (
            self.group_by,
            self.balance_by,
            *self.where,
            *self.reported_fields,
            within if isinstance(within, str) else None,
        )

    def as_mapping(self) -> dict[str, object]:
        """The entry as it would be written in YAML, without the keys that are at their defaults."""
        own = {name: value for name, value in vars(self).items() if name in _KEYS}
        given = {name: value for name, value in own.items() if value is not None and value != {}}
        return {**self.task_options, **given}


Entries = Mapping[str, Mapping[str, Any] | str | os.PathLike | Entry | None]
"""Entries by name. A path alone stands for an entry with only that, and None leaves the entry out."""

_KEYS = [item.name for item in fields(Entry) if item.name != "task_options"]


def check_generation(options: object) -> None:
    """Refuse a user's options for `generate` that are unknown, out of range or without effect."""
    if not isinstance(options, Mapping):
        raise ConfigError(f"generation must map options to values, as in {{num_beams: 3}}, not {options!r}.")
    for name, value in options.items():
        check_choice("generation option", name, _GENERATION)
        check(f"generation.{name}", value, _GENERATION[name])
        if name in _OF_SAMPLING and not options.get("do_sample"):
            raise ConfigError(f"generation.{name} has no effect on greedy decoding. Also set do_sample to true.")
    if "length_penalty" in options and options.get("num_beams", 1) == 1:
        raise ConfigError("generation.length_penalty has no effect on one beam. Also set num_beams.")


def _task_keys(task: Spec | None) -> set[str]:
    factories = TASKS.values() if task is None else [components.factory_of(task, TASKS, "task")]
    if task is not None and components.is_built(task):
        return set()
    return {name for factory in factories for name in inspect.signature(factory).parameters} - {"stage", "references"}


def entry_keys(with_task_options: bool) -> set[str]:
    """What an entry may hold, whichever of our tasks it has."""
    return {*_KEYS, *(_task_keys(None) if with_task_options else ())}


def parse_entry(values: object, stage: str, phase: str | None = None) -> Entry:
    """The entry as it is in the few-shot `phase`."""
    if isinstance(values, Entry):
        values = values.as_mapping()
    if isinstance(values, str | os.PathLike):
        values = {"path": values}
    if not isinstance(values, Mapping):
        raise ConfigError(f"an entry is a mapping with a `path`, not {values!r}.")
    values = {
        key: value if key == "path" else components.plain(value) for key, value in values.items() if value is not None
    }
    phases = values.pop("phases", {})
    if not isinstance(phases, dict) or not all(
        name in ("base", "novel") and isinstance(keys, dict) for name, keys in phases.items()
    ):
        raise ConfigError("`phases` maps base and novel to the keys that differ, as in {novel: {path: PATH}}.")
    values |= phases.get(phase, {})
    task_keys = _task_keys(values.get("task"))
    for key in values:
        if key not in _KEYS and key not in task_keys:
            raise unknown("key", key, [*_KEYS, *(task_keys if "task" in values else ())])
        if key in ("weight", "repeat", "holdout", "balance_by") and stage != "train":
            raise ConfigError(f"`{key}` belongs on train entries only. Remove it.")
    if "path" not in values:
        raise ConfigError("`path` is missing. Set it to an annotation file, a folder or a glob.")
    own = {key: value for key, value in values.items() if key in _KEYS}
    return Entry(**own, task_options={key: value for key, value in values.items() if key not in _KEYS})


def parse_entries(given: Mapping[str, Entries | None], phase: str | None = None) -> dict[str, dict[str, Entry]]:
    """The entries of each stage, by name. An entry set to null is left out."""
    parsed: dict[str, dict[str, Entry]] = {stage: {} for stage in STAGES}
    for stage, entries in given.items():
        if entries is not None and (
            not isinstance(entries, Mapping) or isinstance(entries.get("path"), str | os.PathLike)
        ):
            raise ConfigError(f"{stage} must map names to entries, as in {stage}: {{mine: {{path: ...}}}}.")
        for name, values in (entries or {}).items():
            with located(f"{stage}.{name}"):
                if not re.fullmatch(r"\w[\w.+ -]*", str(name)):
                    raise ConfigError("an entry's name becomes a file name: use letters, digits, `_`, `-` and `.`.")
                if values is not None:
                    parsed[stage][str(name)] = parse_entry(values, stage, phase)
    unweighted = [name for name, config in parsed["train"].items() if config.weight is None]
    if 0 < len(unweighted) < len(parsed["train"]):
        raise ConfigError(f"train.{unweighted[0]}: `weight` is missing. Give one to all train entries, or to none.")
    for name, config in parsed["train"].items():
        if config.holdout and name in parsed["val"]:
            raise ConfigError(f"train.{name}: `holdout` makes the entry val.{name}, which exists. Rename one.")
    return parsed
