"""Before training, look whether an entry's samples fit `max_length`."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from lit_mm.batches.producer import Visit
from lit_mm.errors import BadSample, ConfigError, TooLong
from lit_mm.families.chat_format import ChatFormat
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.producers import OpenEntry

_LARGEST = 8
_SURVEYED = 1024
_ENOUGH_EXAMPLES = 32
_LENGTHS = range(64, 2**17 + 1, 64)
"""Those that the error may suggest."""


def check_lengths(entry: OpenEntry, options: Options, chat_format: ChatFormat) -> None:
    """Stop if more samples are too long than the error budget allows, and name the `max_length` that would do.

    The samples that are likely to be the longest are planned. If all of those fit, no other is.
    """
    dataset, setup = entry.dataset, entry.producer.setup
    suspects = [*dataset.good_visits(_largest_records(entry)), *dataset.probes(first_too=True)]
    if not any(_is_too_long(entry, visit) for visit in suspects):
        return
    numbers = range(0, len(dataset), max(1, len(dataset) // _SURVEYED))
    allowed = options.error_budget * len(numbers) if options.on_error == "skip" else -1
    found, looked_at = list[Visit](), 0
    for visit in dataset.good_visits(numbers):
        looked_at += 1
        if _is_too_long(entry, visit):
            found.append(visit)
        if len(found) > max(allowed, _ENOUGH_EXAMPLES):
            break
    if len(found) <= allowed:
        return
    example = next(visit for visit in (*found, *suspects) if _is_too_long(entry, visit))
    enough = _length_for([*suspects, *found], entry, chat_format)
    raising = f"Set max_length={enough}" if enough else "Shorten them"
    other = "lower n_references or n_way" if setup.traits.must_fit else "set truncate=true to cut their text"
    raise ConfigError(
        f"{dataset.label}: {max(1, len(found)):,} of the {looked_at:,} samples that were looked at have more than "
        f"{setup.max_length:,} tokens, such as {example.key}. {raising}, lower image_tokens, or {other}."
    )


def _largest_records(entry: OpenEntry) -> Iterator[int]:
    """The numbers of the samples with the most text, and of those that name the most files."""
    for column in ("content", "locations"):
        sizes = pc.binary_length(entry.dataset.index.column(column)).to_numpy()[entry.dataset.rows]
        yield from np.argsort(-sizes, kind="stable")[:_LARGEST].tolist()


def _length_for(visits: Sequence[Visit], entry: OpenEntry, chat_format: ChatFormat) -> int | None:
    """The least `max_length` that holds them all. A larger one may give larger images, so they are planned anew."""

    def fits(visit: Visit, max_length: int) -> bool:
        longer = type(entry.producer)(replace(entry.producer.setup, max_length=max_length), lambda: chat_format)
        return not _is_too_long(replace(entry, producer=longer), visit)

    enough = entry.producer.setup.max_length
    while too_long := next((visit for visit in visits if not fits(visit, enough)), None):
        lengths = [length for length in _LENGTHS if length > enough]
        first = bisect_left(lengths, True, key=partial(fits, too_long))
        if first == len(lengths):
            return None
        enough = lengths[first]
    return enough


def _is_too_long(entry: OpenEntry, visit: Visit) -> bool:
    """Any other fault is reported by the batch that gets the sample."""
    try:
        entry.producer.plan(visit)
    except BadSample as fault:
        return isinstance(fault, TooLong)
    return False
