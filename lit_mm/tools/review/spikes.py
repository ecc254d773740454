"""The steps whose loss stands far above that of the steps before, and their samples, made again as the run saw them."""

import math
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lit_mm.batches.cards import Card
from lit_mm.errors import ConfigError, DataError, warn
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.progress import Progress, identity_of
from lit_mm.pipeline.worker_batches import TrainingBatches, TrainingStream
from lit_mm.stream.lanes import Topology
from lit_mm.tools.review.curves import TRAIN_LOSS, logged_points, step_losses
from lit_mm.tools.review.records import Spike, SpikeSample, worst_if_nan
from lit_mm.training import step_log
from lit_mm.training.step_log import LoggedPlace, LoggedStep

_WARM_UP = 5
"""So many steps must have come before one that is judged."""
_LEVEL_STEPS = 15
"""The usual loss is the median of so many steps before."""
_NOISE_STEPS, _NOISE_QUANTILE = 50, 0.9
"""The noise is that quantile of the changes from step to step, among so many on either side."""
_TIMES_THE_NOISE, _LEAST_SHARE, _LEAST_RISE = 4.0, 0.2, 0.1
"""A spike rises above the usual loss by all three: a multiple of the noise, a share of that loss, and an amount."""
_MOST_SPIKES, _REPLAYED_SPIKES, _REPLAYED_SAMPLES = 50, 10, 8
_NAMED_SAMPLES = 100_000
"""All steps together name about so many samples."""
_REMEMBERED_PLANS_PER_ROW = 64


@dataclass(frozen=True, slots=True)
class Rise:
    loss: float
    usual: float

    @property
    def height(self) -> float:
        return worst_if_nan(self.loss) - self.usual


def rises(losses: Mapping[int, float]) -> dict[int, Rise]:
    """Of a series of losses by step, those that stand out. One that is not finite always does."""
    steps = [step for step, loss in losses.items() if math.isfinite(loss)]
    values = np.array([losses[step] for step in steps], float)
    usual = _medians_before(values)
    heights = values - usual[:-1]
    high = np.flatnonzero(heights > np.maximum(_LEAST_RISE, _LEAST_SHARE * usual[:-1])).tolist()
    found = {
        steps[at]: Rise(float(values[at]), float(usual[at]))
        for at in high
        if at >= _WARM_UP and heights[at] > _TIMES_THE_NOISE * _noise_around(values, at)
    }
    lost = {step: Rise(math.nan, float(usual[bisect(steps, step)])) for step in losses.keys() - set(steps)}
    return found | lost


def _medians_before(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each place, and for that after the last. The first has nothing before it, and gets 0."""
    first = [0.0, *(np.median(values[:count]) for count in range(1, min(len(values) + 1, _LEVEL_STEPS)))]
    if len(values) < _LEVEL_STEPS:
        return np.array(first)
    return np.concatenate([first, np.median(sliding_window_view(values, _LEVEL_STEPS), axis=1)])


def _noise_around(values: NDArray[np.float64], at: int) -> float:
    """Changes are used, and not distances from a mean, so that a loss which falls fast is not taken for noise."""
    others = np.concatenate([values[max(0, at - _NOISE_STEPS) : at], values[at + 1 : at + 1 + _NOISE_STEPS]])
    return float(np.quantile(np.abs(np.diff(others)), _NOISE_QUANTILE, method="lower"))


def spiking_steps(series: Mapping[str, Mapping[int, float]]) -> dict[int, Rise]:
    """From the losses by curve and step.

    A step that merely drew much from a hard entry is no spike: the loss of one of its entries must stand out too,
    unless that entry came too seldom to have a usual loss.
    """
    backed: set[int] = set()
    for name, losses in series.items():
        if name != TRAIN_LOSS:
            backed |= set(rises(losses) if len(losses) > _WARM_UP else losses)
    return {step: rise for step, rise in rises(series.get(TRAIN_LOSS, {})).items() if step in backed}


def spikes(
    run_folder: Path, pipeline: Pipeline, note: Callable[[str], None] = warn, wanted: Collection[int] = ()
) -> tuple[Spike, ...]:
    """The highest spikes and the `wanted` steps, in order. The latter and the very highest have their cards.

    `pipeline` has the run's train entries and options. It is left where it is in its stream. `note` gets a sentence
    for what cannot be shown.
    """
    series = {name: points for name, points in logged_points(run_folder).items() if name.startswith("train/")}
    logged = series.get(TRAIN_LOSS, {})
    if lacking := [step for step in wanted if step not in logged]:
        known = f"Give one from {min(logged)} to {max(logged)}." if logged else "Remove --step."
        raise ConfigError(f"the run's step log has no step {lacking[0]}. {known}")
    rising = spiking_steps(series)
    highest = sorted(rising, key=lambda step: -rising[step].height)[:_MOST_SPIKES]
    if len(rising) > len(highest):
        note(f"The loss has {len(rising)} spikes, of which the highest {len(highest)} are shown.")
    found, place = [], None
    for record in step_log.read(run_folder) if highest or wanted else ():
        if isinstance(record, LoggedPlace):
            place = record
        elif isinstance(record, LoggedStep) and record.step in (*highest, *wanted):
            cards = {}
            try:
                if place and record.step in (*highest[:_REPLAYED_SPIKES], *wanted):
                    cards = _cards(pipeline, place, record)
            except DataError as error:
                note(f"The samples of step {record.step} are named but not shown, as {error}")
            found.append(_spike(record, rising.get(record.step), cards))
    if not series:
        note("The run has no step log, so spikes of its loss cannot be found.")
    return tuple(found)


def _worst_first(step: LoggedStep) -> list[int]:
    """Places among the step's keys."""
    return sorted(range(len(step.losses)), key=lambda at: -worst_if_nan(step.losses[at]))


def _cards(pipeline: Pipeline, place: LoggedPlace, step: LoggedStep) -> dict[int, Card]:
    """Of the worst samples, by their places among the step's keys."""
    seats = [(row, seat) for row, keys in enumerate(step.rows) for seat in range(len(keys))]
    wanted = {at: seats[at] for at in _worst_first(step)[:_REPLAYED_SAMPLES]}
    cards = replay(pipeline, place, step, {row for row, _ in wanted.values()})
    return {at: replace(cards[row][seat], step=step.step) for at, (row, seat) in wanted.items()}


def _spike(step: LoggedStep, rise: Rise | None, cards: Mapping[int, Card], most: int | None = None) -> Spike:
    keys, named = step.keys, _worst_first(step)[:most]
    samples = tuple(SpikeSample(keys[at], step.losses[at], step.terms[at], cards.get(at)) for at in named)
    loss = step_losses(step).get(TRAIN_LOSS, math.nan)
    return Spike(step.step, loss, rise.usual if rise else None, samples, len(keys) - len(named))


def every_step(run_folder: Path, count: int) -> tuple[Spike, ...]:
    """Each of about `count` logged steps with its worst samples, without cards."""
    steps = (record for record in step_log.read(run_folder) if isinstance(record, LoggedStep))
    return tuple(_spike(step, None, {}, most=max(1, _NAMED_SAMPLES // max(1, count))) for step in steps)


def replay(pipeline: Pipeline, place: LoggedPlace, step: LoggedStep, rows: Collection[int]) -> dict[int, list[Card]]:
    """A card for each sample of some of the step's rows, by row. `place` is the latest before the step.

    Raises:
        DataError: The stream no longer gives the samples that were logged.
    """
    if pipeline.stream is None:
        raise DataError("there is no train entry.")
    stream, progress = pipeline.stream, Progress.from_state(place.state)
    if changes := progress.changes(identity_of(stream)):
        raise DataError(f"the data has changed since: {changes[0]}.")
    stored_keys = {name: entry.dataset.earlier_keys for name, entry in pipeline.entries["train"].items()}

    def today(key: str) -> str:
        name = key.partition("/")[0]
        return stored_keys[name].today(key, name, place.state["version"])

    producer, cards = stream.entries[0].producer, {}
    for row, positions in enumerate(_positions(stream, progress, step.batches)):
        if row in rows:
            batch = producer.collate([stream.render_row(positions, list(map(stream.plan, positions)))[0]], (), 1)
            if batch.keys != [list(map(today, step.rows[row]))]:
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
