"""The reference table: for each category, the objects of the training data that may be shown as examples of it."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, overload

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from lit_mm.fewshot.manifest import key_of
from lit_mm.fewshot.pools import Pool
from lit_mm.fewshot.shots import instance_hashes
from lit_mm.samples import Box, ImageRef, Object, Polygon, Sample
from lit_mm.sources.headers import measure
from lit_mm.sources.index.table import place_hash

Candidates = Mapping[str, Sequence[NDArray[np.int64]]]
"""Per category, the instances of each pool."""
_CROWDED = 32
"""With fewer objects, a sample is read in less time than its image is decoded."""
_KEPT_BYTES = 128 << 20


@dataclass(frozen=True)
class Reference:
    key: str
    """As in the manifest."""
    image: ImageRef
    object: Object
    hidden: tuple[Box, ...] = ()
    place: tuple[int, int, int] = field(default=(0, 0, 0), compare=False)
    """Its pool, its row, and the object's number in its sample."""

    @property
    def box(self) -> Box | None:
        return self.object.box

    @property
    def quad(self) -> Polygon | None:
        return self.object.quad

    def is_of(self, image: ImageRef) -> bool:
        return place_hash(self.image) == place_hash(image)


class _Kept(NamedTuple):
    image: ImageRef
    objects: list[bytes]
    """Pickled, as their size is then small and known."""
    hidden: tuple[Box, ...]
    size: int


class ObjectReader:
    """Reads one object of a sample. Each process keeps the crowded samples that it used last, to read them once."""

    def __init__(self, pools: Sequence[Pool], adjust: Callable[[Sample], Sample] | None) -> None:
        self.pools, self._adjust = pools, adjust
        self._kept: OrderedDict[tuple[int, int], _Kept] = OrderedDict()
        self._size = 0

    def __reduce__(self) -> tuple[type["ObjectReader"], tuple[object, ...]]:
        return ObjectReader, (self.pools, self._adjust)

    def read(self, pool: int, row: int, ordinal: int) -> tuple[ImageRef, Object, tuple[Box, ...]]:
        """The sample's image, its object of that number, and the regions that the phase hides."""
        if kept := self._kept.get((pool, row)):
            self._kept.move_to_end((pool, row))
            return kept.image, pickle.loads(kept.objects[ordinal]), kept.hidden
        sample = measure(self.pools[pool].index[row])
        hidden = self._adjust(sample).hidden if self._adjust else ()
        if len(sample.objects) >= _CROWDED:
            objects = [pickle.dumps(item) for item in sample.objects]
            self._keep((pool, row), _Kept(sample.image, objects, hidden, sum(map(len, objects))))
        return sample.image, sample.objects[ordinal], hidden

    def _keep(self, place: tuple[int, int], kept: _Kept) -> None:
        self._kept[place] = kept
        self._size += kept.size
        while self._size > _KEPT_BYTES and len(self._kept) > 1:
            self._size -= self._kept.popitem(last=False)[1].size


@dataclass(frozen=True)
class References(Sequence[Reference]):
    """One category's. It holds only numbers, and reads a sample when it is asked for one."""

    reader: ObjectReader
    places: NDArray[np.int64]
    """(references, 3): pool, row, and the object's number in its sample."""
    images: NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def always_left(self) -> int:
        """How many there are outside any one image."""
        return len(self) - int(np.unique(self.images, return_counts=True)[1].max())

    @overload
    def __getitem__(self, number: int) -> Reference: ...
    @overload
    def __getitem__(self, number: slice) -> list[Reference]: ...
    def __getitem__(self, number: int | slice) -> Reference | list[Reference]:
        if isinstance(number, slice):
            return [self[at] for at in range(len(self))[number]]
        pool, row, ordinal = place = tuple(self.places[number].tolist())
        return Reference(key_of(self.reader.pools, pool, row), *self.reader.read(pool, row, ordinal), place)

    @cached_property
    def _by_image(self) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
        """The images in order, and the number of the reference at each place."""
        order = np.argsort(self.images, kind="stable")
        return self.images[order], order

    def draw(self, count: int, rng: Generator, avoid: ImageRef | None) -> list[Reference]:
        """It draws places among the references of other images without listing those, as they can be millions."""
        (images, numbers), image = self._by_image, np.uint64(place_hash(avoid) if avoid else 0)
        avoided = numbers[images.searchsorted(image) : images.searchsorted(image, "right")]
        if len(avoided) == len(self):
            avoided = avoided[:0]
        others = len(self) - len(avoided)
        drawn = rng.choice(others, min(count, others), replace=False)
        others_before = avoided - np.arange(len(avoided))
        return [self[number] for number in (drawn + others_before.searchsorted(drawn, "right")).tolist()]


class ReferenceTable(Mapping[str, References]):
    def __init__(
        self,
        pools: Sequence[Pool],
        candidates: Candidates,
        barred: NDArray[np.uint64],
        min_size: int = 8,
        novel: Collection[str] = (),
        adjust: Callable[[Sample], Sample] | None = None,
        k_shot: int | None = None,
    ) -> None:
        """`barred` are the hashes of images that evaluation uses. They never serve, whatever else is left."""
        self.categories, self.novel = tuple(candidates), frozenset(novel)
        self.k_shot = k_shot
        """None outside a few-shot phase."""
        self._pools, self._table, reader = pools, {}, ObjectReader(pools, adjust)
        allowed = [~np.isin(pool.path_hash, barred) for pool in pools]
        for category, per_pool in candidates.items():
            parts = []
            for number, (pool, instances) in enumerate(zip(pools, per_pool, strict=True)):
                instances = instances[allowed[number][pool.row[instances]]]
                rows = pool.row[instances]
                places = np.stack([np.full_like(rows, number), rows, instances - pool.first[rows]], axis=1)
                parts.append((places, pool.path_hash[rows], pool.side[instances], instance_hashes(pool, instances)))
            places, images, sides, hashes = map(np.concatenate, zip(*parts, strict=True))
            order = np.argsort(hashes)  # So that a draw does not depend on the order of records.
            visible = order[sides[order] >= min_size]
            order = visible if len(visible) else order
            if len(order):
                self._table[category] = References(reader, places[order], images[order])

    def __getitem__(self, category: str) -> References:
        return self._table[category]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    # A mapping's own comparison would read every reference.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def beside(self, reference: Reference) -> tuple[list[Object], set[str]]:
        """The other objects of its image, whatever the phase makes of them, and the categories checked for there."""
        pool, row, ordinal = reference.place
        index = self._pools[pool].index
        sample = measure(index[row])
        others = [item for number, item in enumerate(sample.objects) if number != ordinal]
        return others, set(sample.checked_for(index.summary.categories, ignored_too=True))

    def draw(self, category: str, count: int, rng: Generator, avoid: ImageRef | None = None) -> list[Reference]:
        """Up to `count` different references, none from the image to `avoid` unless the category has no other."""
        return self._table[category].draw(count, rng, avoid) if category in self._table else []
