"""Tell the user, once, that training waits for its data, and what to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from lit_mm.errors import warn
from lit_mm.pipeline.allowance import Allowance
from lit_mm.pipeline.workers import Workers

_SPELL_STEPS, _SPELL_SECONDS = 10, 3.0
"""A spell is at least so long. It takes two bad ones in a row, so that a single stall does not count."""
_BAD_SHARE = 0.25
_BAD_SHARE_WITHOUT_WORKERS = 0.5
"""Without workers every batch is waited for, also where the model is the slow part."""


class WaitWatch:
    """All time between two batches counts as the model's, so a validation or a save never looks like waiting."""

    def __init__(self, workers: Workers, allowance: Allowance, accumulation: int, speaks: bool) -> None:
        self._workers, self._allowance, self._accumulation, self._speaks = workers, allowance, accumulation, speaks
        self._last_was_bad = False
        self._begin_spell()

    def _begin_spell(self) -> None:
        self._since, self._waited, self._batches = perf_counter(), 0.0, 0

    @contextmanager
    def waiting(self, first: bool) -> Iterator[None]:
        """Around the wait for a batch. The `first` of new workers includes their start, and is left out."""
        asked = perf_counter()
        yield
        if first:
            self._begin_spell()
            return
        now = perf_counter()
        self._waited, self._batches = self._waited + now - asked, self._batches + 1
        if self._batches >= _SPELL_STEPS * self._accumulation and now - self._since >= _SPELL_SECONDS:
            self._judge(self._waited / (now - self._since))
            self._begin_spell()

    def _judge(self, share: float) -> None:
        bad = share > (_BAD_SHARE if self._workers.count else _BAD_SHARE_WITHOUT_WORKERS)
        if bad and self._last_was_bad and self._speaks:
            self._speaks = False
            warn(f"training waits for its data {share:.0%} of the time. {self._advice()}")
        self._last_was_bad = bad

    def _advice(self) -> str:
        count, cpus, spare = self._workers.count, self._allowance.cpus, self._allowance.spare_cpus
        if count < (possible := max(spare, cpus > 1)):
            return f"It has num_workers={count}, and this rank has {cpus} CPUs: set num_workers={possible:d}."
        fixes = ["give the job more CPUs", "make samples cheaper (a lower max_tiles, smaller image files)"]
        if (threads := self._allowance.model_threads or 1) > 1:
            fixes.insert(0, f"lower torch's {threads} threads (`threads`) and raise num_workers")
        if 0 < count * self._workers.prefetch < self._accumulation:
            fixes.insert(0, f"set prefetch_factor={-(-self._accumulation // count)} to have a whole step ready")
        return (
            f"With num_workers={count}, none of this rank's {cpus} CPUs is spare: {', or '.join(fixes)}. "
            "If the files are on a network, raise num_workers all the same."
        )
