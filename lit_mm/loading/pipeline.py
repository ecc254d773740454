"""Put opened datasets, a model's language and the options together into entries and loaders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_mm.batching import Collator
from lit_mm.encoding.language import Language
from lit_mm.entries.dataset import Dataset, Datasets
from lit_mm.entries.entry import build_entry, build_task
from lit_mm.errors import ConfigError, located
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
from lit_mm.tasks.prompts import load_prompts


@dataclass
class Pipeline:
    datasets: Datasets
    language: Callable[[], Language]
    options: Options

    def __post_init__(self) -> None:
        prompts = load_prompts(self.options.prompts)
        self.entries: dict[str, dict[str, Any]] = {
            stage: {name: self._entry(dataset, prompts) for name, dataset in named.items()}
            for stage, named in self.datasets.items()
        }

    def _entry(self, dataset: Dataset, prompts: Mapping[str, Sequence[str]]) -> Any:
        options = self.options
        with located(dataset.label):
            task = build_task(dataset, prompts)
        language = self.language()
        with located(dataset.label):
            limits = {name: getattr(options, name) for name in ("max_length", "max_tiles", "exact_pixels")}
            return build_entry(dataset, task, language, options.seed, **limits)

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
        collator = Collator(language.family.layout, language.pad_id, language.image_id, *padding)
        return partial(collator, packed=packed, stand_in=stand_in(language) if topology.ranks > 1 else None)

    def tally(self, stage: str, folder: Path | None) -> Tally:
        sizes = {name: len(dataset) for name, dataset in self.datasets[stage].items()}
        return Tally(stage, sizes, self.options.on_error, self.options.error_budget, folder)

    def train_loader(self, topology: Topology, observe: Callable[[Any], None]) -> TrainLoader:
        options, (mix, samples) = self.options, self.mix()
        return TrainLoader(
            Feed(list(self.entries["train"].values()), mix),
            Arrangement(options.max_length, options.packing, options.max_row_tiles, options.group_by_length),
            self._collate(topology, options.packing),
            topology,
            self._workers(),
            samples_per_epoch=samples,
            steps_per_epoch=options.steps_per_epoch,
            identity=self._identity(mix),
            allow_changes=options.allow_changed_data,
            observe=observe,
        )

    def eval_loaders(self, stage: str, topology: Topology, observe: Callable[[Any], None]) -> list[EvalLoader]:
        # Stand-in images are for gradients. Without them a batch here is the same on any number of ranks.
        return [
            EvalLoader(
                entry, self._collate(Topology(1)), topology, self._workers(), stand_in(self.language(), True), observe
            )
            for entry in self.entries[stage].values()
        ]
