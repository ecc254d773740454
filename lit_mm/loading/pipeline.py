"""Put opened datasets, a model's language and the options together into entries and loaders."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_mm.batching import Collator
from lit_mm.components import Lazy
from lit_mm.encoding.language import Language
from lit_mm.entries.dataset import Datasets
from lit_mm.entries.phases import Phase
from lit_mm.entries.usable import usable_part
from lit_mm.errors import ConfigError, located
from lit_mm.layout.batch import LayoutBatch
from lit_mm.layout.entry import LayoutEntry
from lit_mm.loading.assembly import build_task, conversation_entry, layout_entry
from lit_mm.loading.evaluation import EvalLoader
from lit_mm.loading.feed import Feed
from lit_mm.loading.fillers import stand_in
from lit_mm.loading.options import Options
from lit_mm.loading.tally import Tally
from lit_mm.loading.training import Arrangement, TrainLoader
from lit_mm.loading.workers import Workers
from lit_mm.seeding import stable_hash
from lit_mm.stream.mix import Mix, quotas
from lit_mm.stream.schedule import Topology
from lit_mm.tasks import Layout
from lit_mm.tasks.prompts import load_prompts


class Pipeline:
    def __init__(self, phase: Phase, language: Callable[[], Language], options: Options) -> None:
        """`language` is called only for conversations, and only after the tasks' options have been checked."""
        self.phase, self.language, self.options = phase, language, options
        prompts, references = load_prompts(options.prompts), Lazy(lambda: phase.references)
        tasks = []
        for dataset in (dataset for named in phase.datasets.values() for dataset in named.values()):
            with located(dataset.label):
                task = build_task(dataset, prompts, references)
                tasks.append((usable_part(dataset, task), task))
        self.datasets: Datasets = {stage: {} for stage in phase.datasets}
        self.entries: dict[str, dict[str, Any]] = {stage: {} for stage in phase.datasets}
        for dataset, task in tasks:
            assemble = layout_entry if isinstance(task, Layout) else partial(conversation_entry, language=language())
            with located(dataset.label):
                self.entries[dataset.stage][dataset.name] = assemble(dataset, task, options, references)
            self.datasets[dataset.stage][dataset.name] = dataset
        self._lays_out = self._check_layouts()

    def _check_layouts(self) -> bool:
        """Whether training makes layout batches."""
        entries = list(self.entries["train"].values())
        layouts = [entry for entry in entries if isinstance(entry, LayoutEntry)]
        if 0 < len(layouts) < len(entries):
            raise ConfigError(
                f"{layouts[0].dataset.label}: a layout entry cannot share a loader with conversation entries. "
                "Use a DataModule for each."
            )
        for entry in layouts:
            if replace(entry.task, fit="pad") != replace(layouts[0].task, fit="pad"):
                raise ConfigError(
                    f"{entry.dataset.label}: layout entries share batches, so all their options but `fit` must be "
                    "equal."
                )
            if self.options.packing:
                raise ConfigError(f"{entry.dataset.label}: layout batches have no tokens to pack. Set packing=false.")
        return bool(layouts)

    def mix(self) -> tuple[Mix, int]:
        """The training stream, and the samples in an epoch of it."""
        train = self.datasets["train"]
        if not train:
            raise ConfigError("there is no train entry. Add one, as in +data.train.NAME.path=PATH.")
        sizes, configs = tuple(map(len, train.values())), [dataset.config for dataset in train.values()]
        weights = [config.weight for config in configs if config.weight] or None
        shares, samples = quotas(sizes, weights, [config.repeat or 1 for config in configs], self.options.temperature)
        return Mix(tuple(train), sizes, shares, self.options.seed), samples

    def _identity(self, mix: Mix) -> dict[str, str]:
        options = self.options
        names = ["seed", "packing", *(["max_length", "max_row_tiles"] if options.packing else ["group_by_length"])]
        identity = {name: str(getattr(options, name)) for name in (*names, "max_tiles")}
        identity["the order of the entries"] = ", ".join(mix.names)
        for dataset, quota in zip(self.datasets["train"].values(), mix.quotas, strict=True):
            chosen = int(dataset.index.numbers("key_hash")[dataset.rows].sum())
            content = f"{stable_hash(dataset.index.summary.fingerprint, chosen):016x}"
            identity[dataset.label] = f"{len(dataset):,} samples with the fingerprint {content}"
            identity[f"the share of {dataset.label}"] = f"{quota / sum(mix.quotas):.9g}"
            identity[f"the task of {dataset.label}"] = self.entries["train"][dataset.name].task_name
        return identity

    def _workers(self) -> Workers:
        options = self.options
        pin = torch.cuda.is_available() if options.pin_memory is None else options.pin_memory
        return Workers(options.num_workers, options.prefetch_factor, pin, options.multiprocessing_context)

    def _collate(self, topology: Topology, packed: bool = False) -> Callable[..., Any]:
        language, pad_to = self.language(), self.options.pad_to
        padding = (pad_to, 0) if isinstance(pad_to, int) else (1, self.options.max_length)
        collator = Collator.of(language, *padding)
        return partial(collator, packed=packed, stand_in=stand_in(language) if topology.ranks > 1 else None)

    def tally(self, stage: str, folder: Path | None) -> Tally:
        sizes = {name: len(dataset) for name, dataset in self.datasets[stage].items()}
        return Tally(stage, sizes, self.options.on_error, self.options.error_budget, folder)

    def train_loader(self, topology: Topology, observe: Callable[[Any], None]) -> TrainLoader:
        options, (mix, samples) = self.options, self.mix()
        return TrainLoader(
            Feed(list(self.entries["train"].values()), mix),
            Arrangement(
                options.max_length,
                options.packing,
                options.max_row_tiles,
                options.group_by_length and not self._lays_out,
            ),
            LayoutBatch if self._lays_out else self._collate(topology, options.packing),
            topology,
            self._workers(),
            samples_per_epoch=samples,
            steps_per_epoch=options.steps_per_epoch,
            identity=self._identity(mix),
            allow_changes=options.allow_changed_data,
            observe=observe,
        )

    def eval_loaders(self, stage: str, topology: Topology, observe: Callable[[Any], None]) -> list[EvalLoader]:
        loaders = []
        for entry in self.entries[stage].values():
            if isinstance(entry, LayoutEntry):
                loaders.append(EvalLoader(entry, LayoutBatch, topology, self._workers(), entry.filler(), observe))
            else:  # Stand-in images are for gradients. Without them a batch is the same on any number of ranks.
                collate, filler = self._collate(Topology(1)), stand_in(self.language(), supervised=True)
                loaders.append(EvalLoader(entry, collate, topology, self._workers(), filler, observe))
        return loaders
