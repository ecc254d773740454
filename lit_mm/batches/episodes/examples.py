"""The examples that an entry's episodes can show, and the episodes that its data lists.

An example is an object or a whole image: an instance of the entry's pool.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_mm.batches.producer import EntrySetup
from lit_mm.errors import ConfigError, DataError, located, unknown, warn
from lit_mm.fewshot.pools import Pool
from lit_mm.stream.selection import field_of
from lit_mm.tasks.tensor_episodes import TensorEpisodes

Instances = NDArray[np.int64]


class Shape(NamedTuple):
    ways: int
    shots: int
    queries: int
    """Of all ways together."""


class Way(NamedTuple):
    category: str
    quarters: int = 0
    """Counter-clockwise quarter turns, made before any mirroring."""
    mirrored: bool = False

    def __str__(self) -> str:
        changes = [f"turned {90 * self.quarters}°"] * bool(self.quarters) + ["mirrored"] * self.mirrored
        return f"{self.category} ({', '.join(changes)})" if changes else self.category


class Example(NamedTuple):
    instance: int
    label: int
    """Its way's number."""


@dataclass(frozen=True)
class Choice:
    """What an episode shows."""

    ways: Sequence[Way]
    support: Sequence[Example]
    """In the order of the ways."""
    query: Sequence[Example]


def examples_by_group(setup: EntrySetup) -> dict[str, dict[str, Instances]]:
    """By group, then by category. Without `within` there is one group. No order depends on that of the records."""
    task: TensorEpisodes = setup.task
    pool, allowed = setup.pool, _allowed(setup)
    groups: dict[str, dict[str, Instances]] = {}
    for category in _categories(setup):
        instances = pool.instances(category)
        instances = instances[allowed[instances]]
        instances = instances[np.lexsort((pool.box_hash[instances], pool.key_hash[pool.row[instances]]))]
        for group, members in _grouped(task.within, pool, category, instances):
            groups.setdefault(group, {})[category] = members
    return dict(sorted(groups.items()))


def _categories(setup: EntrySetup) -> list[str]:
    """In the novel phase of a study, evaluation is about the novel categories, unless the user lists `categories`."""
    task: TensorEpisodes = setup.task
    names = set(task.categories or setup.categories) & set(setup.categories)
    if isinstance(task.within, Mapping):
        listed = [str(name) for members in task.within.values() for name in members]
        for name in listed:
            if name not in setup.pool.index.summary.categories:
                raise unknown("category", name, setup.pool.index.summary.categories)
        names &= set(listed)
    # A task without the option is handed the entry's own tuple. An equal list is the user's choice of all.
    chosen = bool(task.categories) and task.categories is not setup.categories
    return sorted(names if chosen or setup.stage == "train" else names & set(setup.novel) or names)


def _allowed(setup: EntrySetup) -> NDArray[np.bool_]:
    """Per instance: whether it is large enough, has one label, and is not withheld by a few-shot phase."""
    task: TensorEpisodes = setup.task
    pool = setup.pool
    whole = np.isinf(pool.side) | (not task.crop)
    other_category = pool.category != pool.category[pool.first[pool.row]]
    mixed_rows = np.intersect1d(pool.row[whole & other_category], pool.rows)
    if len(mixed_rows):
        warn(
            f"{setup.stage}.{pool.name}: {len(mixed_rows):,} images have several categories, and are in no episode. "
            f"The first is {pool.index.key(int(mixed_rows[0]))}."
        )
    allowed = np.where(whole, ~np.isin(pool.row, mixed_rows), pool.side >= task.min_side)
    if setup.adjust is not None:
        for row in pool.rows.tolist():
            sample = pool.index[row]
            kept = set(map(id, setup.adjust(sample).objects))
            allowed[pool.first[row] : pool.first[row + 1]] &= np.array([id(o) in kept for o in sample.objects], bool)
    return allowed


def _grouped(
    within: str | Mapping[str, Sequence[str]] | None, pool: Pool, category: str, instances: Instances
) -> Iterator[tuple[str, Instances]]:
    if within is None:
        yield "", instances
    elif isinstance(within, Mapping):
        yield from ((str(group), instances) for group, members in within.items() if category in map(str, members))
    elif within == "folder":
        if "/" not in category:
            raise ConfigError(
                f"`within: folder` needs categories that are paths, as Greek/alpha is, and {category!r} is none. "
                "For folders of images, set `format: {name: imagefolder, paths: true}`."
            )
        yield category.rpartition("/")[0], instances
    elif within == "supercategory" and (supercategories := pool.index.summary.supercategories):
        if category not in supercategories:
            raise ConfigError(f"{category!r} has no supercategory. Give it one, or leave it out of `categories`.")
        yield supercategories[category], instances
    else:
        samples = (pool.index[row] for row in pool.row[instances].tolist())
        values = np.array([str(field_of(sample.fields, within, sample.key)) for sample in samples])
        yield from ((value, instances[values == value]) for value in sorted(set(values.tolist())))


class FixedEpisodes:
    """Of a source whose samples each name their `episode`. Ways are numbered as the support first shows them."""

    def __init__(self, setup: EntrySetup) -> None:
        task: TensorEpisodes = setup.task
        _refuse_options_for_drawing(setup)
        self.choices = dict(list(_choices(setup.pool).items())[: task.episodes])
        self.names = list(self.choices)
        shapes = {name: _shape_of(choice) for name, choice in self.choices.items()}
        self.shape = shapes[self.names[0]]
        for name, shape in shapes.items():
            if shape != self.shape:
                raise DataError(
                    f"episode {name} has {_described(shape)}, and {self.names[0]} has {_described(self.shape)}. "
                    "They share batches, so put each shape in a file of its own."
                )
        found = {
            "n_way": self.shape.ways,
            "k_shot": self.shape.shots,
            "n_query": self.shape.queries / self.shape.ways,
            "episodes": len(self.names),
        }
        for option, value in found.items():
            if (given := getattr(task, option)) not in (None, value):
                raise ConfigError(f"{option} is {given}, and the fixed episodes have {value:g}. Remove `{option}`.")
        self.instances = np.array([e.instance for one in self.choices.values() for e in (*one.support, *one.query)])
        """All that an episode can show."""


def _refuse_options_for_drawing(setup: EntrySetup) -> None:
    task: TensorEpisodes = setup.task
    given = [name for name in ("within", "turned", "mirrored") if getattr(task, name)]
    given += ["categories"] * bool(task.categories and set(task.categories) != set(setup.categories))
    given += ["min_side"] * (task.min_side != TensorEpisodes.min_side)
    if given:
        raise ConfigError(f"`{given[0]}` has no effect, as the data lists its episodes. Remove it.")


def _choices(pool: Pool) -> dict[str, Choice]:
    rows: dict[str, dict[str, list[int]]] = {}
    for row, sample in enumerate(pool.index):
        if sample.episode is None or len(sample.objects) != 1:
            raise DataError(f"sample {sample.key} needs an `episode` and one object, as the others have.")
        name, side = sample.episode
        rows.setdefault(name, {"support": [], "query": []})[side].append(row)
    used, choices = set(pool.rows.tolist()), {}
    for name, sides in rows.items():
        kept = [row in used for side in sides.values() for row in side]
        with located(f"episode {name}"):
            if all(kept):
                choices[name] = _choice(pool, sides["support"], sides["query"])
            elif any(kept):
                raise ConfigError(
                    "`limit`, `holdout` or the few-shot split leaves only a part of it. Remove that setting; "
                    "`episodes: N` takes the first N."
                )
    return choices


def _choice(pool: Pool, support_rows: list[int], query_rows: list[int]) -> Choice:
    def category(row: int) -> str:
        return pool.index.summary.categories[pool.category[pool.first[row]]]

    shots = Counter(map(category, support_rows))
    if len(shots) < 2 or len(set(shots.values())) > 1 or not query_rows:
        raise DataError(
            f"its support has {dict(shots)} and its query {len(query_rows)} images. "
            "Give it a query, and two or more categories with equally many support images."
        )
    support_images = set(pool.path_hash[support_rows].tolist())
    for row in query_rows:
        if category(row) not in shots:
            raise DataError(f"the query's category {category(row)!r} is not in the support. Mend the file.")
        if int(pool.path_hash[row]) in support_images:
            raise DataError(f"{pool.index[row].image} is in both its support and its query. Take it out of one.")
    labels = {name: label for label, name in enumerate(shots)}
    support, query = (
        [Example(int(pool.first[row]), labels[category(row)]) for row in rows] for rows in (support_rows, query_rows)
    )
    return Choice([Way(name) for name in labels], sorted(support, key=lambda example: example.label), query)


def _shape_of(choice: Choice) -> Shape:
    return Shape(len(choice.ways), len(choice.support) // len(choice.ways), len(choice.query))


def _described(shape: Shape) -> str:
    return f"{shape.ways} ways, {shape.shots} shots and {shape.queries} queries"
