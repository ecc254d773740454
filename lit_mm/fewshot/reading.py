"""Read one object of a sample, without reading a crowded sample again for each of its objects."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lit_mm.fewshot.pools import Pool
from lit_mm.samples import Box, ImageRef, Object, Sample
from lit_mm.sources.headers import measure

_CROWDED = 32
"""With fewer objects, a sample is read in less time than its image is decoded."""
_KEPT_BYTES = 128 << 20


class _Kept(NamedTuple):
    image: ImageRef
    objects: list[bytes]
    """Pickled, as their size is then small and known."""
    hidden: tuple[Box, ...]
    size: int


class ObjectReader:
    """Each process keeps the crowded samples that it has used last."""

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
