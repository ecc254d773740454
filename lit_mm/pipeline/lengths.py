"""Before training, look whether an entry's samples fit `max_length`."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from lit_mm.batches.producer import Visit
from lit_mm.errors import BadSample, ConfigError, TooLong
from lit_mm.families.chat_format import ChatFormat
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.producers import OpenEntry

_SURVEYED = 1024
_TRIED_AGAIN = 32
_LENGTHS = range(64, 2**17 + 1, 64)
"""Those that the error may suggest."""


def check_lengths(entry: OpenEntry, options: Options, chat_format: ChatFormat) -> None:
    """Stop if more samples are too long than the error budget allows, and name the `max_length` that would do.

    The samples with the longest answers and the first ones are planned. If all of those fit, no other is.
    """
    dataset, setup = entry.dataset, entry.producer.setup
    if not (longest := list(_too_long(entry, dataset.probes(first_too=True)))):
        return
    numbers = range(0, len(dataset), max(1, len(dataset) // _SURVEYED))
    found = list(_too_long(entry, _visits(entry, numbers)))
    if options.on_error == "skip" and len(found) <= options.error_budget * len(numbers):
        return
    examples = longest + found[:_TRIED_AGAIN]

    def would_do(max_length: int) -> bool:
        """A larger `max_length` may also give larger images, so the samples are planned anew."""
        longer = type(entry.producer)(replace(setup, max_length=max_length), lambda: chat_format)
        return not any(_too_long(replace(entry, producer=longer), examples))

    lengths = [length for length in _LENGTHS if length > setup.max_length]
    enough = lengths[bisect_left(lengths, True, key=would_do) :]
    raising = f"Set max_length={enough[0]}" if enough else "Shorten them"
    other = "lower n_references or n_way" if setup.traits.must_fit else "set truncate=true to cut their text"
    raise ConfigError(
        f"{dataset.label}: {max(1, len(found)):,} of the {len(numbers):,} samples that were looked at have more than "
        f"{setup.max_length:,} tokens, such as {examples[0].key}. {raising}, lower image_tokens, or {other}."
    )


def _visits(entry: OpenEntry, numbers: Iterable[int]) -> Iterator[Visit]:
    for number in numbers:
        with suppress(BadSample):
            yield entry.dataset.visit(number)


def _too_long(entry: OpenEntry, visits: Iterable[Visit]) -> Iterator[Visit]:
    for visit in visits:
        try:
            entry.producer.plan(visit)
        except TooLong:
            yield visit
        except BadSample:  # The batch that gets it reports it.
            continue
