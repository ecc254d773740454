"""What stands at each position of the training stream, and the batches made of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from lit_mm.entries.dataset import Dataset
from lit_mm.errors import BadSample, DataError
from lit_mm.results import Skipped
from lit_mm.seeding import stable_hash
from lit_mm.stream.lanes import Cost
from lit_mm.stream.mix import Mix

P = TypeVar("P")
_SUBSTITUTES = 64


class Producer(Protocol[P]):
    """An entry: it prepares a sample without pixels, and then encodes it."""

    @property
    def dataset(self) -> Dataset: ...
    def prepare(self, number: int, visit: int = 0) -> P: ...
    def cost(self, prepared: P) -> Cost: ...
    def encode(self, prepared: P) -> Any: ...


class Resolved(NamedTuple):
    entry: Producer[Any]
    key: str
    prepared: Any
    attempt: int
    """0 for the position's own sample, and above for a substitute."""
    skipped: tuple[Skipped, ...]

    @property
    def cost(self) -> Cost:
        return self.entry.cost(self.prepared)


@dataclass(frozen=True)
class Feed(Generic[P]):
    """A bad sample gives way to a seeded substitute from its own entry, so no other position moves."""

    entries: Sequence[Producer[P]]
    mix: Mix

    def _candidates(self, position: int, start: int) -> Iterator[tuple[Producer[P], int, int, int]]:
        draw = self.mix[position]
        entry = self.entries[draw.entry]
        if start == 0:
            yield entry, draw.sample, draw.visit, 0
        for attempt in range(max(start, 1), _SUBSTITUTES):
            word = stable_hash(self.mix.seed, "substitute", position, attempt)
            yield entry, word % len(entry.dataset), -word, attempt

    def resolve(self, position: int, start: int = 0, skipped: tuple[Skipped, ...] = ()) -> Resolved:
        for entry, number, visit, attempt in self._candidates(position, start):
            key = entry.dataset.key(number)
            try:
                return Resolved(entry, key, entry.prepare(number, visit), attempt, skipped)
            except BadSample as error:
                skipped = (*skipped, Skipped(key, str(error)))
        raise DataError(
            f"train.{skipped[0].key}: {skipped[0].cause} The next {_SUBSTITUTES} samples tried were bad too."
        )

    def row(
        self, positions: Sequence[int], room: Cost, resolve: Callable[[int], Resolved]
    ) -> tuple[list[Any], list[Skipped]]:
        """The encoded samples of one row. A substitute for an image that fails to decode must fit in its place."""
        planned = [resolve(position) for position in positions]
        tokens, tiles = (whole - sum(item.cost[n] for item in planned) for n, whole in enumerate(room))
        samples: list[Any] = []
        skipped: list[Skipped] = []
        for number, (position, item) in enumerate(zip(positions, planned, strict=True), 1):
            planned_for, needed = item, not samples and number == len(planned)
            tokens, tiles = tokens + item.cost.tokens, tiles + item.cost.tiles
            while item is planned_for or needed or (item.cost.tokens <= tokens and item.cost.tiles <= tiles):
                try:
                    samples.append(item.entry.encode(item.prepared))
                except BadSample as error:
                    item = self.resolve(position, item.attempt + 1, (*item.skipped, Skipped(item.key, str(error))))
                else:
                    tokens, tiles = tokens - item.cost.tokens, tiles - item.cost.tiles
                    break
            skipped += item.skipped
        return samples, skipped
