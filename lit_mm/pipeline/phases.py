"""Apply a few-shot phase to the entries that have categories."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lit_mm.errors import located, warn
from lit_mm.fewshot.config import FewShot
from lit_mm.fewshot.pools import Pool
from lit_mm.fewshot.references import ReferenceTable
from lit_mm.fewshot.study import Portion, Study, categories_in, images_in
from lit_mm.pipeline.datasets import Dataset, Datasets
from lit_mm.pipeline.overlap import warn_of_listed_shots, without_copied_shots


def _number(pools: list[Pool], dataset: Dataset) -> int | None:
    same = (pool.index.path == dataset.index.path and np.array_equal(pool.rows, dataset.rows) for pool in pools)
    return next((number for number, found in enumerate(same) if found), None)


def _pools(datasets: Iterable[Dataset]) -> list[Pool]:
    """Entries that give the same samples to different tasks are one pool, so that they share their shots."""
    pools: list[Pool] = []
    for dataset in datasets:
        if _number(pools, dataset) is None:
            pools.append(dataset.as_pool())
    return pools


@dataclass
class Phase:
    """Without a `config` it changes no entry, and still gives tasks a reference table."""

    opened: Datasets
    config: FewShot | None = None
    stored: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._training = _pools(dataset for dataset in self.opened["train"].values() if dataset.categories)
        self._testing = _pools([*self.opened["val"].values(), *self.opened["test"].values()])
        with located("fewshot"):
            self.study = Study(self.config, self._training, self._testing, self.stored) if self.config else None

    @classmethod
    def without_leaks(cls, opened: Datasets, config: FewShot | None, stored: Mapping[str, Any] | None) -> "Phase":
        """A phase whose drawn shots are no near copies of val or test images, however large the data is."""
        while True:
            phase = cls(opened, config, stored)
            if not config or config.phase != "novel":
                return phase
            shots = {name: dataset.rows for name, dataset in phase.datasets["train"].items() if dataset.categories}
            if stored or config.manifest:
                warn_of_listed_shots(opened, shots)
                return phase
            cleaned = without_copied_shots(opened, shots)
            if all(len(dataset) == len(opened["train"][name]) for name, dataset in cleaned["train"].items()):
                return phase
            opened = cleaned

    @cached_property
    def references(self) -> ReferenceTable:
        if self.study:
            return self.study.references
        candidates = {name: [pool.instances(name) for pool in self._training] for name in categories_in(self._training)}
        return ReferenceTable(self._training, candidates, images_in(self._testing))

    @cached_property
    def datasets(self) -> Datasets:
        study = self.study
        if study is None:
            return self.opened
        result: Datasets = {stage: {} for stage in self.opened}
        for stage, named in self.opened.items():
            for name, dataset in named.items():
                if stage == "predict":
                    portion = Portion(dataset.rows, study.evaluation(dataset.as_pool()).categories, None)
                elif not dataset.categories:
                    portion = Portion(dataset.rows, (), None)
                elif stage == "train":
                    portion = study.training(_number(self._training, dataset) or 0)
                else:
                    portion = study.evaluation(dataset.as_pool())
                if len(portion.rows):
                    novel = study.novel if study.config.phase == "novel" else ()
                    result[stage][name] = replace(dataset, **portion._asdict(), novel=novel)
                elif study.config.k_shot or stage != "train":
                    warn(f"{dataset.label} has no sample in this few-shot phase, and is left out.")
        return result

    def trained_categories(self) -> list[str]:
        """Those of which training can show an annotation."""
        return sorted(
            {
                name
                for dataset in self.datasets["train"].values()
                for pool in [dataset.as_pool()]
                for name in dataset.categories
                if len(pool.instances(name))
            }
        )
