"""The objects of a source as flat arrays, so that no step of a few-shot set-up loops over samples."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_mm.sources.index.table import Index


@dataclass(frozen=True, eq=False)
class Pool:
    """Some rows of an index. An instance is an object's number in the whole index."""

    name: str
    index: Index
    rows: NDArray[np.int64]
    todays_key: Callable[[str, str, int | None], str] | None = None
    """`migrations.EarlierKeys.today`, for finding stored shots. Workers do not get it."""
    listable: NDArray[np.int64] | None = None
    """The rows among which a stored shot is found, where `holdout`, `limit` or an overlap has left only some."""

    def __getstate__(self) -> dict[str, object]:
        return {"name": self.name, "index": self.index, "rows": self.rows}

    @cached_property
    def widened(self) -> "Pool":
        """The pool of the `listable` rows."""
        return self if self.listable is None else replace(self, rows=self.listable, listable=None)

    def _flat(self, column: str) -> NDArray[Any]:
        return np.asarray(pc.list_flatten(self.index.column(column)).to_numpy())

    @cached_property
    def first(self) -> NDArray[np.int64]:
        """Per row of the index, and one more: its first instance."""
        return np.concatenate([[0], np.cumsum(pc.list_value_length(self.index.column("object_hash")).to_numpy())])

    @cached_property
    def row(self) -> NDArray[np.int64]:
        """Per instance, as are the next four."""
        return np.repeat(np.arange(len(self.index)), np.diff(self.first))

    @cached_property
    def category(self) -> NDArray[np.int32]:
        return self._flat("object_category")

    @cached_property
    def box_hash(self) -> NDArray[np.uint64]:
        return self._flat("object_hash")

    @cached_property
    def side(self) -> NDArray[np.float32]:
        return self._flat("object_side")

    @cached_property
    def ignored(self) -> NDArray[np.bool_]:
        return self._flat("object_ignored")

    @cached_property
    def key_hash(self) -> NDArray[np.uint64]:
        """Per row of the index, as is the next."""
        return self.index.numbers("key_hash")

    @cached_property
    def path_hash(self) -> NDArray[np.uint64]:
        return self.index.numbers("path_hash")

    @property
    def locations(self) -> list[str]:
        """Per row of the pool: the JSON text of its files' paths, spans and pages."""
        return [text.partition("\n")[0] for text in self.index.column("locations").take(self.rows).to_pylist()]

    @cached_property
    def _by_category(self) -> dict[str, NDArray[np.int64]]:
        used = np.zeros(len(self.index), bool)
        used[self.rows] = True
        instances = np.flatnonzero(used[self.row])
        names, numbers = self.index.summary.categories, self.category[instances]
        order = np.argsort(numbers.astype(np.min_scalar_type(len(names))), kind="stable")
        ends = np.cumsum(np.bincount(numbers, minlength=len(names)))
        return dict(zip(names, np.split(instances[order], ends[:-1]), strict=False))

    def instances(self, category: str, *, ignored_too: bool = False) -> NDArray[np.int64]:
        found = self._by_category.get(category, np.zeros(0, np.int64))
        return found if ignored_too else found[~self.ignored[found]]

    def holding(self, categories: Collection[str]) -> NDArray[np.bool_]:
        """Per row of the index: whether it has an object of one of the categories."""
        found = np.zeros(len(self.index), bool)
        for category in categories:
            found[self.row[self.instances(category, ignored_too=True)]] = True
        return found
