"""Episodes that are drawn from a seed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lit_mm.batches.episodes.examples import Choice, Example, Instances, Shape, Way, examples_by_group
from lit_mm.batches.producer import EntrySetup
from lit_mm.errors import ConfigError, some_of, warn
from lit_mm.fewshot.pools import Pool
from lit_mm.runtime.seeding import generator
from lit_mm.tasks.tensor_episodes import TensorEpisodes

_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class _Category:
    name: str
    instances: Instances
    """Those of one image stand together."""
    starts: Instances
    """Per image, and one more: where its instances start."""

    @classmethod
    def of(cls, name: str, instances: Instances, pool: Pool) -> "_Category":
        # Images keep the order of their first instances, as their hashes change when the dataset moves.
        _, firsts, image = np.unique(pool.path_hash[pool.row[instances]], return_index=True, return_inverse=True)
        order = np.argsort(firsts[image], kind="stable")
        sizes = np.bincount(image)[np.argsort(firsts)]
        return cls(name, instances[order], np.concatenate([[0], np.cumsum(sizes)]))

    @property
    def images(self) -> int:
        return len(self.starts) - 1

    def draw(self, count: int, rng: Generator) -> Instances:
        """One instance from each of up to `count` images."""
        images = rng.choice(self.images, min(count, self.images), replace=False)
        first, after = self.starts[images], self.starts[images + 1]
        return self.instances[first + (rng.random(len(images)) * (after - first)).astype(np.int64)]


class DrawnEpisodes:
    """A group is drawn by its number of classes, then the ways, then images, and in each image an object."""

    def __init__(self, setup: EntrySetup) -> None:
        task: TensorEpisodes = setup.task
        ways, self._shots, self._queries = task.n_way or 5, task.k_shot or 1, task.n_query or 5
        self.shape = Shape(ways, self._shots, ways * self._queries)
        self.names = [f"episode{number}" for number in range(task.episodes or 600)]
        self._pool = setup.pool
        mirrors = (False, True) if task.mirrored else (False,)
        self._copies = [(quarters, mirror) for mirror in mirrors for quarters in range(4 if task.turned else 1)]
        groups = {
            group: [_Category.of(name, instances, setup.pool) for name, instances in categories.items()]
            for group, categories in examples_by_group(setup).items()
        }
        self._groups = self._large_enough(groups, setup)
        self._group_of_category = np.repeat(np.arange(len(self._groups)), list(map(len, self._groups)))
        self.instances = np.concatenate([category.instances for group in self._groups for category in group])
        """All that an episode can show."""
        self.choose(0, ())

    def _large_enough(self, groups: dict[str, list[_Category]], setup: EntrySetup) -> list[list[_Category]]:
        needed, ways = self._shots + self._queries, self.shape.ways
        full = {group: [one for one in members if one.images >= needed] for group, members in groups.items()}
        classes = {group: len(members) * len(self._copies) for group, members in full.items()}
        if (most := max(classes.values(), default=0)) < ways:
            raise ConfigError(self._shortage(list(groups.values()), most, setup))
        label = f"{setup.stage}.{setup.pool.name}"
        if few := sorted({one.name for members in groups.values() for one in members if one.images < needed}):
            warn(f"{label}: left out, with fewer than the {needed} images of k_shot + n_query: {some_of(few)}.")
        if small := [group for group, count in classes.items() if 0 < count < ways]:
            warn(f"{label}: groups left out, with fewer than the {ways} classes of n_way: {some_of(small)}.")
        return [members for group, members in full.items() if classes[group] >= ways]

    def _shortage(self, groups: Sequence[Sequence[_Category]], most: int, setup: EntrySetup) -> str:
        ways, within = self.shape.ways, setup.task.within is not None
        categories = -(-ways // len(self._copies))
        counts = (sorted((one.images for one in members), reverse=True) for members in groups)
        possible = max((found[categories - 1] for found in counts if len(found) >= categories), default=0)
        fixes = [f"lower n_way to {most}"] * (most > 1)
        fixes += [f"lower k_shot + n_query to {possible}"] * (possible > 1)
        fixes += ["remove `within`"] * within
        fixes += ["give this few-shot phase more categories or shots"] if setup.adjust else ["add data"]
        return (
            f"an episode needs {ways} classes with {self._shots + self._queries} images each (k_shot + n_query), "
            f"and {'the largest group' if within else 'the data'} has {most}. To mend it, {', or '.join(fixes)}."
        )

    def choose(self, seed: int, bad: Collection[int]) -> Choice:
        """The episode of a seed, without the `bad` instances."""
        for attempt in range(_MOST_ATTEMPTS):
            if choice := self._attempt(generator(seed, "episode", attempt), bad):
                return choice
        cause = "cannot be read" if bad else "hold several of the categories"
        raise ConfigError(
            f"no episode was found in which support and query share no image, as too many images {cause}. "
            "Lower n_way, k_shot or n_query, or add data."
        )

    def _attempt(self, rng: Generator, bad: Collection[int]) -> Choice | None:
        """None if a way is left with too few images. Two ways may share an image, but only on the same side."""
        group = self._groups[self._group_of_category[rng.integers(len(self._group_of_category))]]
        classes = rng.choice(len(group) * len(self._copies), self.shape.ways, replace=False).tolist()
        drawn = [(group[number // len(self._copies)], self._copies[number % len(self._copies)]) for number in classes]
        in_support: dict[int, bool] = {}
        support: list[Example] = []
        query: list[Example] = []
        enough = self.shape.ways * (self._shots + self._queries)
        for label, (category, _) in sorted(enumerate(drawn), key=lambda way: way[1][0].images):
            instances = category.draw(enough, rng)
            images = self._pool.path_hash[self._pool.row[instances]]
            shots, queries = self._shots, self._queries
            for instance, image in zip(instances.tolist(), images.tolist(), strict=True):
                if instance in bad:
                    continue
                if shots and in_support.setdefault(image, True):
                    support.append(Example(instance, label))
                    shots -= 1
                elif queries and not in_support.setdefault(image, False):
                    query.append(Example(instance, label))
                    queries -= 1
                if not shots and not queries:
                    break
            else:
                return None
        return Choice(
            [Way(category.name, *copy) for category, copy in drawn],
            sorted(support, key=lambda example: example.label),
            [query[number] for number in rng.permutation(len(query))],
        )
