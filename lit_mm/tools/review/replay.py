"""Make rows of a logged step again, as the run saw them."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice

from lit_mm.batches.cards import Card
from lit_mm.errors import DataError
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.progress import Progress, identity_of
from lit_mm.pipeline.worker_batches import TrainingBatches, TrainingStream
from lit_mm.stream.lanes import Topology
from lit_mm.training.step_log import LoggedPlace, LoggedStep

_REMEMBERED_PLANS_PER_ROW = 64


def replay(pipeline: Pipeline, place: LoggedPlace, step: LoggedStep, rows: Collection[int]) -> dict[int, list[Card]]:
    """A card for each sample of some of the step's rows, by row. `place` is the latest before the step.

    Raises:
        DataError: The stream no longer gives the samples that were logged.
    """
    if not pipeline.entries["train"]:
        raise DataError("there is no train entry.")
    stream, progress = TrainingStream.of(pipeline.entries["train"], pipeline.options), Progress.from_state(place.state)
    then, now = progress.identity, identity_of(stream)
    if changed := next((name for name in {**then, **now} if then.get(name) != now.get(name)), None):
        raise DataError(
            f"the data has changed since: {changed} was {then.get(changed, 'absent')} "
            f"and is now {now.get(changed, 'absent')}."
        )
    producer, cards = stream.entries[0].producer, {}
    for row, positions in enumerate(_positions(stream, progress, step.batches)):
        if row in rows:
            batch = producer.collate([stream.render_row(positions, list(map(stream.plan, positions)))[0]], (), 1)
            if batch.keys != [list(step.rows[row])]:
                raise DataError(
                    f"the data has changed since: in place of {', '.join(step.rows[row])} the stream now has "
                    f"{', '.join(batch.keys[0])}. An image may have been mended, damaged or removed."
                )
            cards[row] = list(producer.cards(batch))
    return cards


def _positions(stream: TrainingStream, progress: Progress, batches: range) -> Iterator[list[int]]:
    """Of each row. One rank with the batches of all gets the very rows that the run's ranks shared among them."""
    topology = Topology(progress.global_batch // progress.accumulation, accumulation=progress.accumulation)
    start = progress.batches if stream.options.packing else batches.start  # Only packed rows depend on earlier ones.
    plan = lru_cache(maxsize=_REMEMBERED_PLANS_PER_ROW * progress.global_batch)(stream.plan)
    planned = TrainingBatches(stream, topology, progress.steps_per_epoch, start, progress.cursors).rows(plan)
    for batch in islice(planned, batches.start - start, batches.stop - start):
        yield from batch.rows
