"""docs/reference/options.md, from the dataclasses' docstrings and the files in conf/."""

import ast
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields

import yaml

from lit_mm.cli.compose import conf_folder
from lit_mm.fewshot.config import FewShot
from lit_mm.metrics import METRICS
from lit_mm.models.options import DTYPES, TuningOptions
from lit_mm.models.recipes import RECIPES
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.entry import Entry
from lit_mm.tasks import TASKS
from lit_mm.text.codecs import CODECS
from lit_mm.training.config.settings import CheckpointSettings, Settings
from lit_mm.vision.augmentation import PHOTOMETRIC
from lit_mm.vision.steps import STEPS
from manual.docstrings import Undocumented, doc_of, listed, members_of, split_arguments, table, without_limits

_HEADER = ("key", "type", "default", "meaning")
_HANDED_OVER = ("stage", "references", "known_tokens", "novel", "options")
"""Parameters of a task, codec or metric that lit_mm fills in."""
_PLAIN_TYPES = {
    r"(NotRequired|Literal)\[(.*?)\]": r"\2",
    r"(Mapping|dict)\[.*\]|Keywords|Entries": "dict",
    r"(Sequence|Collection|tuple)\[.*?\]": "list",
    r"(str \| )?(os\.PathLike(\[str\])?|Path)": "path",
    r"Part": "str",
    r"Dtype": ", ".join(map(repr, DTYPES)),
    r"BoxFormatSpec": "str | list",
    r"Exclude": "path | list",
    r"Spec": "name | dict",
    r"Range": "float | list",
    r"ProcessorArgument": "str | object",
    r"type\[Codec\]|Codec|FewShot|ModelConfig|HfDataset": "object",
    r"'(\w+)'": r"`\1`",
}
_RULES = {
    "format": "formats.md",
    "columns": "../formats.md#name-the-fields",
    "ignore": "../formats.md#every-field-and-file-is-accounted-for",
    "box_format": "../formats.md#box_format",
    "config": "../formats.md#hugging-face-hub",
    "task": "#tasks",
    "weight": "../scaling.md#mixing-and-epochs",
    "exclude": "../review.md#leave-samples-out",
    "augment": "../tasks.md#augmentation",
    "metrics": "#metrics",
    "generation": "../tasks.md#generation",
    "fewshot": "#few-shot",
    "family": "../families.md",
    "video": "../families.md#video",
    "max_length": "../chats.md#too-long-for-max_length",
    "packing": "../scaling.md#packing",
    "codec": "#codecs",
    "prompts": "../tasks.md#prompts",
    "resize_on_device": "../gpu.md#resizing-on-the-device",
    "on_error": "../limits.md",
    "num_workers": "../scaling.md#workers",
    "dtype": "../memory.md",
    "feature_cache_gb": "../feature-cache.md",
    "dpo_beta": "../dpo.md",
    "all_weights": "../models.md#checkpoints",
    "every_n_steps": "../scaling.md#stopping-and-starting-again",
}
"""Where the manual says more of a key."""

_INTRODUCTION = """# Options

Every setting, with its type, its default and its meaning. The [glossary](../glossary.md) defines the words.

| options of | on the command line | in Python |
|---|---|---|
| [an entry](#entry), which is one dataset | `PATH data.holdout=0.1` | `Entry(path, holdout=0.1)` |
| [an entry's task](#tasks) | `PATH data.task=rec data.oriented=true` | `task={"name": "rec", "oriented": True}` |
| [the DataModule](#datamodule) | `data.batch_size=8` | `MultimodalDataModule(batch_size=8)` |
| [a few-shot phase](#few-shot) | `data.fewshot.k_shot=10` | `FewShot(novel, k_shot=10)` |
| [the model](#model) | `model.lora_rank=16` | |
| [the run](#run) and its [trainer](#trainer) | `seed=1 trainer.max_steps=500` | |

An empty default means that the key is not set: its meaning says what happens then. The type "name or dict" takes a
short name, the dotted path of [your own class](../extending.md), or `{name: NAME, OPTION: VALUE}`. A
[config file](#config-files) that you choose, such as `model=tiny`, may set other defaults."""


def _type(annotation: str) -> str:
    annotation = without_limits(annotation)
    for pattern, plain in _PLAIN_TYPES.items():
        annotation = re.sub(pattern, plain, annotation)
    *others, last = dict.fromkeys(kind for kind in re.split(r" \| |, ", annotation) if kind != "None")
    return f"{', '.join(others)} or {last}" if others else last


def _value(value: object) -> str:
    if value is MISSING:
        return "required"
    if value in (None, "", (), [], {}):
        return ""
    return f"`{value}`" if isinstance(value, str) else f"`{json.dumps(value).replace(chr(34), '')}`"


def _row(key: str, annotation: str, default: object, doc: str, rules: Mapping[str, str] = _RULES) -> list[str]:
    if not doc:
        raise Undocumented(key)
    more = rules.get(key.rpartition(".")[2])
    return [f"`{key}`", _type(annotation), _value(default), f"{doc} [More]({more})" if more else doc]


def _fields(kind: type, without: tuple[str, ...] = (), rules: Mapping[str, str] = _RULES) -> Iterator[list[str]]:
    members = members_of(kind)
    for field in fields(kind):
        if field.init and field.name not in without:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            yield _row(field.name, members[field.name].type, default, members[field.name].doc, rules)


def _parameters(kind: type, without: tuple[str, ...] = ()) -> Iterator[list[str]]:
    constructor = members_of(kind)["__init__"]
    docs, signature = split_arguments(constructor.doc)[1], inspect.signature(kind.__init__)
    for argument in (*constructor.node.args.args[1:], *constructor.node.args.kwonlyargs):
        if (name := argument.arg) not in without:
            yield _row(name, ast.unparse(argument.annotation), signature.parameters[name].default, docs.get(name, ""))


def _run_keys() -> Iterator[list[str]]:
    sections = [field.name for field in fields(Settings) if field.default is MISSING]
    yield from _fields(Settings, (*sections, "checkpoint", "optimizer", "schedule", "origin"))
    yield from ([f"`checkpoint.{key[1:]}", *rest] for key, *rest in _fields(CheckpointSettings))


def _trainer_keys() -> Iterator[list[str]]:
    for line in (conf_folder() / "trainer/auto.yaml").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            setting, _, comment = line.partition("  # ")
            ((key, value),) = yaml.safe_load(setting).items()
            name, _, default, meaning = _row(key, "", value, comment)
            yield [name, default, meaning]


def _config_files() -> Iterator[list[str]]:
    groups = sorted({file.parent for file in conf_folder().glob("*/**/*.yaml")})
    for group in (folder.relative_to(conf_folder()).as_posix() for folder in groups):
        names = sorted(file.stem for file in (conf_folder() / group).glob("*.yaml"))
        yield [f"`{group}=`", ", ".join(f"[{name}](../../conf/{group}/{name}.yaml)" for name in names)]


def _named(registry: Mapping[str, type], without: tuple[str, ...] = _HANDED_OVER) -> Iterator[str]:
    for name, kind in registry.items():
        yield from (f"### {name}", doc_of(kind))
        if kind in TASKS.values():
            yield _task_facts(kind)
        yield table(_HEADER, _fields(kind, without, rules={}))


def _task_facts(task: type) -> str:
    metrics = [name.rpartition(".")[2] for name in getattr(task, "metrics", ())]
    needs = " or ".join(f"`{name}`" for name in task.needs)
    return f"It needs samples with {needs}. Default metrics: {listed(metrics) or 'none'}."


def parts() -> Iterator[str]:
    yield _INTRODUCTION
    yield "## Entry\n\nThe keys of one dataset. [Datasets](../datasets.md) has the rules."
    yield table(_HEADER, _fields(Entry))
    yield "## DataModule\n\nThe arguments of `MultimodalDataModule` and `Pipeline`, and the keys under `data`."
    yield table(_HEADER, _fields(Arguments))
    yield "## Few-shot\n\nThe keys under `data.fewshot`. [Few-shot](../few-shot.md) has the rules."
    yield table(_HEADER, _fields(FewShot))
    yield "## Model\n\nThe keys under `model` that say how any model trains. [Models](../models.md) has the rules."
    yield table(_HEADER, _fields(TuningOptions))
    yield "## Model kinds\n\n`model.kind` says how the model is built. Each kind has further keys under `model`."
    yield from _named(RECIPES)
    yield "## Run\n\nThe keys at the top of the config. [Runs](../runs.md) has the rules."
    yield table(_HEADER, _run_keys())
    yield "## Trainer\n\nThe keys under `trainer` go to Lightning's `Trainer`, which takes its other arguments too."
    yield table(("key", "default", "meaning"), _trainer_keys())
    yield (
        "## Optimizer, schedule, callbacks and loggers\n\nThe keys under these go to the class that you choose. "
        "See [Models](../models.md#optimizer-schedule-and-callbacks) and [Runs](../runs.md#logs)."
    )
    yield "## Config files\n\n`GROUP=NAME`, such as `model=smolvlm`, chooses one of these files."
    yield table(("group", "files"), _config_files())
    yield (
        "## Tasks\n\nA task makes a question and its answer of each sample. [Tasks](../tasks.md) has the rules. "
        "A task that asks a question also takes `prompts`, a list of [questions to draw from](../tasks.md#prompts)."
    )
    yield from _named(TASKS, (*_HANDED_OVER, "prompts"))
    yield "## Metrics\n\nThe names for an entry's `metrics`. [Tasks](../tasks.md#metrics) says how each is worked out."
    yield table(("name", "meaning"), ([f"`{name}`", doc_of(kind).split("\n\n")[0]] for name, kind in METRICS.items()))
    metrics = ((name, row) for name, kind in METRICS.items() for row in _parameters(kind, _HANDED_OVER))
    yield table(("metric", *_HEADER), ([f"`{name}`", *row] for name, row in metrics))
    yield "## Codecs\n\nA codec [writes boxes as text](../tasks.md#boxes-as-text). `data.codec` names one."
    yield from _named(CODECS)
    yield (
        "## Augmentation\n\nThe steps for [a chain of your own](../tasks.md#augmentation). Those below go under "
        "`geometry`. Where the type is float or list, `[low, high]` is a range to draw from, or else a width and a "
        f"height. Under `photometric` go {listed(PHOTOMETRIC)}, with torchvision's arguments."
    )
    yield from _named(STEPS)
