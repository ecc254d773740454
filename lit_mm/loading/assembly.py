"""Give an opened dataset its task, augmentation and encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lit_mm import components
from lit_mm.encoding.encoder import Encoder
from lit_mm.encoding.framing import Framer
from lit_mm.encoding.language import Language
from lit_mm.entries.dataset import Dataset
from lit_mm.entries.entry import Entry
from lit_mm.errors import ConfigError, unknown
from lit_mm.layout.entry import LayoutEntry
from lit_mm.loading.options import Options
from lit_mm.tasks import TASKS, Layout
from lit_mm.vision.augmentation import Augmentation


def build_task(dataset: Dataset, prompts: Mapping[str, Sequence[str]], references: components.Lazy) -> Any:
    spec, config = dataset.task, dataset.config
    if components.is_built(spec):
        return spec
    factory, name = components.factory_of(spec, TASKS, "task"), components.name_of(spec)
    offered = {"stage": dataset.stage, "categories": dataset.categories, "references": references}
    if config.prompt or hasattr(factory, "prompt_list"):
        offered["prompts"] = [config.prompt] if config.prompt else prompts[factory.prompt_list]
    if config.prompt and name in ("chat", "layout"):
        raise ConfigError(f"the task {name!r} takes no `prompt`. Remove it.")
    options = {**config.task_options, **components.options_of(spec)}
    for category in options.get("categories", ()) if dataset.categories else ():
        if category not in dataset.categories:
            raise unknown("category", category, dataset.categories)
    return components.construct(factory, options, f"{name} task", offered)


def _augmentations(dataset: Dataset, task: Any, references: components.Lazy) -> tuple[Augmentation, Augmentation]:
    """What the entry draws per visit, and what is left of it without augmentation."""
    framing = Augmentation.of(getattr(task, "framing", None))
    wanted = getattr(task, "augment", False) if dataset.config.augment is None else dataset.config.augment
    drawn = Augmentation.of(getattr(task, "augmentation", "mild") if wanted is True else wanted, references=references)
    if dataset.stage != "train" or not wanted:
        return framing, framing
    return replace(drawn, geometry=drawn.geometry or framing.geometry), framing


def layout_entry(dataset: Dataset, task: Layout, options: Options, references: components.Lazy) -> LayoutEntry:
    if task.parallels and "parallels" not in dataset.index.summary.provides:
        raise ConfigError("`parallels` is on, and the records have none. Name their field with `columns`.")
    augmentation, _ = _augmentations(dataset, task, references)
    return LayoutEntry(dataset, task, augmentation, options.seed if dataset.stage == "train" else 0)


def conversation_entry(
    dataset: Dataset, task: Any, options: Options, references: components.Lazy, language: Language
) -> Entry:
    config, training, must_fit = dataset.config, dataset.stage == "train", getattr(task, "must_fit", False)
    framer = Framer(language.family, *_augmentations(dataset, task, references), getattr(task, "may_flip", True))
    template = config.template or getattr(task, "template", None)
    language.encoder(template)  # A template that cannot work fails here, not in a worker.
    max_tiles = config.max_tiles or options.max_tiles
    encoder = Encoder(
        language, framer, options.max_length, max_tiles, template, options.exact_pixels, training, must_fit
    )
    entry = Entry(dataset, task, encoder, options.seed if training else 0)
    if must_fit:
        entry.check_fit()
    return entry
