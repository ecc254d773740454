"""A phase of a few-shot study: its categories, its shots, its references, and what each entry may see."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_mm.errors import ConfigError, located, nearest, warn
from lit_mm.fewshot import manifest
from lit_mm.fewshot.config import FewShot
from lit_mm.fewshot.copies import find_twins
from lit_mm.fewshot.pools import Pool
from lit_mm.fewshot.references import ReferenceTable
from lit_mm.fewshot.shots import OnlyCategories, OnlyShots, Shot, Shots, instance_hashes, sample_shots
from lit_mm.runtime.seeding import ranks
from lit_mm.samples import ImageRef, Sample
from lit_mm.sources import storage
from lit_mm.sources.index.table import place_hash
from lit_mm.sources.parsing.tables import fold


class Portion(NamedTuple):
    """What an entry gets."""

    rows: NDArray[np.int64]
    categories: tuple[str, ...]
    adjust: Callable[[Sample], Sample] | None


def categories_in(pools: Sequence[Pool]) -> list[str]:
    return sorted({name for pool in pools for name in pool.index.summary.categories if name})


def images_in(pools: Sequence[Pool]) -> NDArray[np.uint64]:
    return np.concatenate([np.zeros(0, np.uint64), *(pool.path_hash[pool.rows] for pool in pools)])


class Study:
    """`dm.fewshot`. Its public parts are `manifest`, `references`, `base` and `novel`."""

    def __init__(
        self,
        config: FewShot,
        training: Sequence[Pool],
        testing: Sequence[Pool],
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        """`stored` is an earlier `details()`. Its settings and shots are used in place of those of `config`."""
        if not training:
            raise ConfigError("no train entry has categories. Shots and references come from training data.")
        if stored is not None:
            manifest.check_version(stored)
            given = {"max_inference_size": config.max_inference_size, "near_copy_seconds": config.near_copy_seconds}
            config = FewShot(**{**stored["settings"], **given})
        self.config, self.pools, self.testing = config, training, testing
        self.known = categories_in([*training, *testing])
        sides = (stored["base"], stored["novel"]) if stored else config.split(self.known)
        self.base: tuple[str, ...] = tuple(sides[0])
        self.novel: tuple[str, ...] = tuple(sides[1])
        self.shots: Shots = {}
        if stored is not None:
            with located("the checkpoint's shots"):
                self.shots = {
                    name: manifest.find_shots(training, name, keys, stored["version"])
                    for name, keys in stored["shots"].items()
                }
        elif config.phase == "novel":
            self.shots = self._imported(storage.normalise(config.manifest)) if config.manifest else self._sampled()

    @property
    def shot_categories(self) -> tuple[str, ...]:
        return (*self.novel, *(self.base if self.config.balanced else ()))

    def shot_count(self, category: str) -> int:
        shots = self.shots.get(category, [])
        return len(shots) if self.config.unit == "image" else sum(len(shot.instances) for shot in shots)

    def _sampled(self) -> Shots:
        config = self.config
        self.shots = {
            name: sample_shots(self.pools, name, config.k_shot, config.seed, config.unit)
            for name in self.shot_categories
        }
        for name in self.shot_categories if config.k_shot else ():
            count = self.shot_count(name)
            if not count and name in self.novel:
                present = [other for other in self.known if any(len(pool.instances(other)) for pool in self.pools)]
                raise ConfigError(f"the training data has no object of the category {name!r}.{nearest(name, present)}")
            if count < config.k_shot:
                warn(
                    f"{name} has only {count} {config.unit}s in the training data, and k_shot is {config.k_shot}. "
                    "All are used."
                )
        return self.shots

    def _imported(self, path: str) -> Shots:
        published = storage.is_folder(path)
        named, version = (
            (manifest.read_tfa(path, self.config.k_shot), None) if published else manifest.read_manifest(path)
        )
        with located(path):
            known = {fold(name): name for name in self.known}
            named = {name if name in self.known else known.get(fold(name), name): keys for name, keys in named.items()}
            if lacking := [name for name in self.shot_categories if name not in named]:
                raise ConfigError(f"it has no shots of {lacking[0]!r}.{nearest(lacking[0], named)}")
            shots = {name: manifest.find_shots(self.pools, name, named[name], version) for name in self.shot_categories}
        if published:
            self.config = replace(self.config, unit="instance")
            return {name: self._at_most_k(name, found) for name, found in shots.items()}
        return shots

    def _at_most_k(self, category: str, shots: list[Shot]) -> list[Shot]:
        """TFA's VOC lists name images, which may hold more than k objects."""
        ranked = sorted(
            (int(rank), shot.pool, instance)
            for shot in shots
            for instance, rank in zip(
                shot.instances,
                ranks(instance_hashes(self.pools[shot.pool], np.array(shot.instances)), self.config.seed, category),
                strict=True,
            )
        )
        kept = {item[1:] for item in ranked[: self.config.k_shot]}
        trimmed = (
            shot._replace(instances=tuple(n for n in shot.instances if (shot.pool, n) in kept)) for shot in shots
        )
        return [shot for shot in trimmed if shot.instances]

    @cached_property
    def manifest(self) -> dict[str, list[str]]:
        """The sample keys of each category's shots. Empty in the base phase."""
        return {name: [manifest.key_of(self.pools, *shot[:2]) for shot in shots] for name, shots in self.shots.items()}

    @cached_property
    def twins(self) -> list[tuple[ImageRef, ImageRef]]:
        return find_twins(self.pools, self.testing)

    @cached_property
    def _base_only(self) -> OnlyCategories:
        return OnlyCategories(self.base, self.novel if self.config.novel_in_base == "black_out" else ())

    def training(self, number: int) -> Portion:
        pool, config = self.pools[number], self.config
        if config.phase == "base":
            # An image that is left with no object would teach that a novel object is background, and nothing else.
            kept = pool.holding(self.base) | (np.diff(pool.first) == 0)
            if config.novel_in_base == "drop_image":
                kept &= ~pool.holding(self.novel)
            return Portion(pool.rows[kept[pool.rows]], self.base, self._base_only)
        chosen: dict[int, list[int]] = {}
        for shot in (shot for shots in self.shots.values() for shot in shots if shot.pool == number):
            chosen.setdefault(shot.row, []).extend(int(instance - pool.first[shot.row]) for instance in shot.instances)
        by_key = dict(sorted((pool.index.key(row), tuple(sorted(objects))) for row, objects in chosen.items()))
        blacked = self.shot_categories if config.extra_objects == "black_out" else ()
        return Portion(
            np.array(sorted(chosen), np.int64), tuple(sorted(self.shot_categories)), OnlyShots(by_key, blacked)
        )

    def evaluation(self, pool: Pool) -> Portion:
        """All objects count, but the base phase is asked about base categories only."""
        categories = self.base if self.config.phase == "base" else tuple(sorted((*self.base, *self.novel)))
        rows = pool.rows[(pool.holding(categories) | (np.diff(pool.first) == 0))[pool.rows]]
        if cap := self.config.max_inference_size:
            kept = [np.zeros(0, np.int64)]
            for name in categories:
                holding = np.unique(pool.row[pool.instances(name)])
                kept.append(holding[np.argsort(ranks(pool.key_hash[holding], "inference", name))[:cap]])
            rows = np.unique(np.concatenate(kept))
        return Portion(rows, categories, OnlyCategories(categories))

    @cached_property
    def references(self) -> ReferenceTable:
        """Base categories draw on all their training data, and novel ones on their shots alone."""
        pools, base_phase = self.pools, self.config.phase == "base"
        dropped = base_phase and self.config.novel_in_base == "drop_image"
        usable = [~pool.holding(self.novel if dropped else ()) for pool in pools]
        candidates = {
            name: [
                (found := pool.instances(name))[rows[pool.row[found]]] for pool, rows in zip(pools, usable, strict=True)
            ]
            for name in self.base
        }
        for name in () if base_phase else self.novel:
            shots = self.shots[name]
            candidates[name] = [
                np.array([n for s in shots if s.pool == at for n in s.instances], np.int64) for at in range(len(pools))
            ]
        barred = np.array([place_hash(image) for image, _ in self.twins], np.uint64)
        table = ReferenceTable(
            pools,
            candidates,
            barred,
            self.config.min_reference_size,
            self.novel,
            self._base_only if base_phase else None,
            k_shot=self.config.k_shot,
        )
        if lost := [name for name, found in candidates.items() if name not in table and any(map(len, found))]:
            warn(
                f"{', '.join(lost)}: no reference is left, as every image that could serve is also a val or test image."
            )
        return table

    @cached_property
    def details(self) -> dict[str, Any]:
        """What the checkpoint and the file beside the manifest hold."""
        settings = asdict(self.config)
        del settings["near_copy_seconds"]  # It changes only what the audit prints.
        return {
            "version": manifest.VERSION,
            "settings": json.loads(json.dumps(settings, default=str)),
            "base": list(self.base),
            "novel": list(self.novel),
            "fingerprints": {pool.name: pool.index.summary.fingerprint for pool in self.pools},
            "shots": manifest.name_shots(self.pools, self.shots),
            "references": {name: len(found) for name, found in self.references.items()},
        }
