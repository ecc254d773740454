"""Give each opened dataset its task and the producer of its batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

from torchmetrics import MetricCollection

from lit_mm.batches.kinds import PRODUCERS
from lit_mm.batches.producer import EntrySetup, Producer
from lit_mm.errors import ConfigError, located, unknown
from lit_mm.families.chat_format import ChatFormat
from lit_mm.fewshot.pasting import Pasting
from lit_mm.fewshot.pools import Pool
from lit_mm.metrics import build_metrics
from lit_mm.pipeline.datasets import BundledDataset, Dataset, usable_part
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.parts import with_every_question
from lit_mm.pipeline.phases import Phase
from lit_mm.pipeline.slices import with_every_window
from lit_mm.runtime import components
from lit_mm.stream.selection import Rows, grouped_by
from lit_mm.tasks import TASKS
from lit_mm.tasks.episodes import Episodes
from lit_mm.tasks.extract import Extract
from lit_mm.tasks.prompts import load_prompts
from lit_mm.tasks.traits import Traits, traits_of, warn_of_near_misses
from lit_mm.text.schemas import grammar_of
from lit_mm.vision.augmentation import Augmentation
from lit_mm.vision.steps import as_own_canvas

LEAST_NEW_TOKENS_IN_PREDICTION = 256
_LEAST_NEW_TOKENS_OF_A_PRETRAINED_MODEL = 128
"""It answers in sentences, however short the true answers are."""


@dataclass(frozen=True)
class OpenEntry:
    """An entry that is ready to be loaded."""

    dataset: Dataset
    producer: Producer[Any, Any, Any]
    least_new_tokens: int = 0

    @cached_property
    def visited(self) -> Dataset | BundledDataset:
        """What the loaders go through: the samples, unless the producer bundles them."""
        bundles = self.producer.bundles
        return self.dataset if bundles is None else BundledDataset(self.dataset, bundles.keys)

    @cached_property
    def groups(self) -> list[Rows]:
        """Its samples by the field of `balance_by`. Empty without one."""
        dataset, name = self.dataset, self.dataset.config.balance_by
        with located(dataset.label):
            if name and self.producer.bundles:
                raise ConfigError("`balance_by` has no effect on episodes, which draw their own samples. Remove it.")
            return grouped_by(dataset.index, dataset.rows, name) if name else []

    @cached_property
    def max_new_tokens(self) -> int:
        """Unless the entry says, a quarter more than its longest answer."""
        if self.dataset.config.max_new_tokens:
            return self.dataset.config.max_new_tokens
        longest = self.producer.longest_answer(self.dataset.probes())
        least = LEAST_NEW_TOKENS_IN_PREDICTION if self.dataset.stage == "predict" else self.least_new_tokens
        return max(least, longest + longest // 4 + 8)

    @cached_property
    def grammar(self) -> str | None:
        """What its answers are held to."""
        task = self.producer.setup.task
        return grammar_of(task.schema) if isinstance(task, Extract) and task.schema else None

    @property
    def metrics(self) -> Sequence[components.Spec]:
        chosen = self.dataset.config.metrics
        return self.producer.setup.traits.metrics if chosen is None else chosen

    def new_metrics(self) -> MetricCollection:
        return build_metrics(self.metrics, self.dataset.novel)


def open_entries(
    phase: Phase, options: Options, chat_format: Callable[[], ChatFormat], defaults: Mapping[str, Any]
) -> dict[str, dict[str, OpenEntry]]:
    """By stage, then by name. All tasks are built first, so that a mistake in one shows before any download."""
    prompts, references = load_prompts(options.prompts), components.Lazy(lambda: phase.references)
    setups, defaults = [], {**defaults, "classes": _classes(phase)}
    for dataset in (dataset for named in phase.datasets.values() for dataset in named.values()):
        with located(dataset.label):
            setup = _setup(dataset, _build_task(dataset, prompts, references, defaults), options, references)
            dataset = replace(dataset, seed=options.seed if dataset.stage == "train" else 0)
            dataset = usable_part(dataset, setup.task, setup.traits.usable)
            dataset = with_every_window(dataset, setup.task)
            setups.append((with_every_question(dataset, setup.task), setup))
    entries: dict[str, dict[str, OpenEntry]] = {stage: {} for stage in phase.datasets}
    for dataset, setup in setups:
        entries[dataset.stage][dataset.name] = _open_entry(dataset, setup, options, chat_format)
    _check_mix(list(entries["train"].values()))
    return entries


def as_val_entry(
    dataset: Dataset, phase: Phase, options: Options, chat_format: Callable[[], ChatFormat], defaults: Mapping[str, Any]
) -> OpenEntry:
    """The samples of an open train entry, asked about as they would be in validation."""
    references, as_val = components.Lazy(lambda: phase.references), replace(dataset, stage="val", seed=0)
    prompts, defaults = load_prompts(options.prompts), {**defaults, "classes": _classes(phase)}
    task = _build_task(as_val, prompts, references, defaults)
    if isinstance(task, Episodes):  # A query that is a shot needs training's guard against giving its category away.
        task = _build_task(dataset, prompts, references, defaults)
    return _open_entry(as_val, _setup(as_val, task, options, references), options, chat_format)


def _classes(phase: Phase) -> list[str]:
    """The categories by class number. Training's come first, so that no other entry changes their numbers."""
    classes, found = list[str](), set[str]()
    for stage, named in phase.datasets.items():
        for dataset in named.values():
            used = dataset.config.options_of_task.get("categories", () if stage == "predict" else dataset.categories)
            found |= set(map(str, used)) if isinstance(used, Iterable) else set()  # Building its task names the fault.
        classes += sorted(found - set(classes))
    return classes


def _build_task(
    dataset: Dataset, prompts: Mapping[str, Sequence[str]], references: components.Lazy, defaults: Mapping[str, Any]
) -> object:
    """`defaults` are a stored state's, for the options that the entry does not set."""
    spec, config = dataset.task, dataset.config
    if components.is_built(spec):
        return spec
    factory, name = components.factory_of(spec, TASKS, "task"), components.name_of(spec)
    offered = {key: value for key, value in defaults.items() if not hasattr(config, key)}
    offered |= {"stage": dataset.stage, "categories": dataset.categories, "references": references}
    prompt_list = traits_of(factory).prompt_list
    if config.prompt:
        offered["prompts"] = [config.prompt]
    elif prompt_list is not None:
        if prompt_list not in prompts:
            raise unknown("prompt_list", prompt_list, prompts)
        offered["prompts"] = prompts[prompt_list]
    options = config.options_of_task
    if "categories" in options and (dataset.categories or factory in TASKS.values()):
        _check_categories(options["categories"], () if dataset.stage == "predict" else dataset.categories)
    return components.construct(factory, options, f"{name} task", offered)


def _check_categories(given: Any, known: Sequence[str]) -> None:
    is_a_word = isinstance(given, str) and len(given) > 1
    if is_a_word or not isinstance(given, Iterable) or not all(isinstance(name, str) for name in given):
        raise ConfigError(f"categories must be a list of texts, as in [cat, '7'], not {given!r}.")
    for category in given if known else ():
        if category not in known:
            raise unknown("category", category, known)


def _setup(dataset: Dataset, task: object, options: Options, references: components.Lazy) -> EntrySetup:
    config, name, traits = dataset.config, components.name_of(dataset.task), traits_of(task)
    warn_of_near_misses(task, name)
    if config.prompt and not traits.takes_prompt:
        raise ConfigError(f"the task {name!r} takes no `prompt`. Remove it.")
    leaves_pages = traits.reads_pages and not options.pad_pages
    framing = Augmentation.of(None if leaves_pages else traits.framing)
    augmentation = _augmentation(dataset, traits, framing, references)
    if leaves_pages and augmentation.geometry:
        augmentation = replace(augmentation, geometry=(as_own_canvas, *augmentation.geometry))
    exact_pixels = dataset.stage != "train" if options.exact_pixels is None else options.exact_pixels
    return EntrySetup(
        task=task,
        task_name=name,
        traits=traits,
        stage=dataset.stage,
        augmentation=augmentation,
        pasting=_pasting(dataset, task, augmentation.paste, references) if augmentation.paste else None,
        framing=framing,
        provides=dataset.index.summary.provides,
        pool=Pool(dataset.name, dataset.index, dataset.rows),
        adjust=dataset.adjust,
        categories=dataset.categories,
        novel=dataset.novel,
        report_by=config.reported_fields,
        template=config.template or traits.template,
        max_length=options.row_length,
        truncate=options.truncate,
        image_tokens=options.image_tokens,
        max_tiles=config.max_tiles or options.max_tiles,
        video=options.video,
        exact_pixels=exact_pixels,
        resize_on_device=bool(options.resize_on_device) and not exact_pixels,
        pad_to=options.pad_to,
        packing=bool(options.packing) and dataset.stage == "train",
    )


def _augmentation(dataset: Dataset, traits: Traits, framing: Augmentation, references: components.Lazy) -> Augmentation:
    """What the entry draws per visit. It is built, and so checked, also where it is not used."""
    wanted = traits.augment if dataset.config.augment is None else dataset.config.augment
    drawn = Augmentation.of(traits.augmentation if wanted is True else wanted, references=references)
    if dataset.stage != "train" or not wanted:
        return framing
    return replace(drawn, geometry=drawn.geometry or framing.geometry)


def _pasting(dataset: Dataset, task: object, most: int, references: components.Lazy) -> Pasting:
    categories = getattr(task, "categories", None) or dataset.categories
    if not (traits_of(task).finds_objects and categories):
        raise ConfigError("augment.paste is for tasks that find objects, such as `boxes` and `detection`. Remove it.")
    return Pasting(references.get(), sorted(categories), most)


def _open_entry(
    dataset: Dataset, setup: EntrySetup, options: Options, chat_format: Callable[[], ChatFormat]
) -> OpenEntry:
    with located(dataset.label):
        kind = components.factory_of(setup.traits.batch_kind, PRODUCERS, "kind of batch")
    least_new_tokens = 0
    if kind.has_tokens:
        family = chat_format().family  # A processor that cannot be loaded is no fault of this entry.
        setup = replace(
            setup, task=chat_format().worded(setup.task), max_length=options.max_length or family.max_length
        )
        least_new_tokens = 0 if family.processor is None else _LEAST_NEW_TOKENS_OF_A_PRETRAINED_MODEL
    with located(dataset.label):
        if setup.packing and not kind.has_tokens:
            raise ConfigError(f"{setup.traits.batch_kind} batches have no tokens to pack. Set packing=false.")
        for key in kind.refused_keys:
            if getattr(dataset.config, key):
                raise ConfigError(f"`{key}` has no effect on {setup.traits.batch_kind} batches. Remove it.")
        producer = kind(setup, chat_format)
        if producer.bundles:
            dataset = replace(dataset, rows=producer.bundles.rows)
        entry = OpenEntry(dataset, producer, least_new_tokens)
        entry.producer.check(dataset.probes(first_too=True))
        _ = entry.grammar
        if dataset.stage in ("val", "test"):
            entry.new_metrics()
    return entry


def _check_mix(entries: Sequence[OpenEntry]) -> None:
    """Train entries share their batches. Of two kinds, the error names an entry of the one that is not the default."""
    default_first = sorted(entries, key=lambda entry: entry.producer.setup.traits.batch_kind != Traits.batch_kind)
    for earlier, entry in combinations(default_first, 2):
        producer, first = entry.producer, earlier.producer
        with located(entry.dataset.label):
            if type(producer) is not type(first):
                raise ConfigError(
                    f"a {producer.setup.traits.batch_kind} entry cannot share a loader with "
                    f"{first.setup.traits.batch_kind} entries. Use a DataModule for each."
                )
            producer.check_mix(first)
