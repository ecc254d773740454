"""How many workers a rank starts, by what the machine allows it, and the warning when training waits for them."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import joblib
import torch

from lit_mm.errors import StorageError, warn
from lit_mm.pipeline.hand_over import MORE_SHARED_MEMORY
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.workers import Workers
from lit_mm.runtime import shared_memory

MOST_WORKERS = 8
"""Each costs memory and time to start, so more are taken only when the user asks."""
_ROW_BYTES = 4 << 20
"""The shared memory to allow for a row, whose true size is known only later: five tiles of 512 × 512."""
_LEAST_SHARED_MEMORY = 2 << 20
"""For the queues' locks and the table of costs."""
_MOST_BYTES_AHEAD = 2 << 30
_SPELL_STEPS, _SPELL_SECONDS = 10, 3.0
"""A spell is at least so long. It takes two bad ones in a row, so that a single stall does not count."""
_BAD_SHARE = 0.25
_BAD_SHARE_WITHOUT_WORKERS = 0.5
"""Without workers every batch is waited for, also where the model is the slow part."""


@dataclass(frozen=True)
class Allowance:
    """One rank's part of the node."""

    cpus: int
    model_threads: int | None
    """None if the model is not on the CPU."""
    shared_bytes: float
    asked: int | None = None
    """The number of workers that the user gave the trainer, and not the pipeline."""

    @classmethod
    def here(cls, ranks: int, ranks_on_node: int | None = None, on_cpu: bool | None = None) -> "Allowance":
        """What the trainer does not tell is taken from the launcher's variables and from the devices that there are."""
        neighbours = _number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE") or ranks_on_node
        neighbours = neighbours or min(ranks, _slurm_tasks_on_node() or ranks)
        if on_cpu is None:
            on_cpu = not (torch.cuda.is_available() or torch.backends.mps.is_available())
        cpus = max(1, int(_cpus_of_a_rank(neighbours)))
        return cls(cpus, torch.get_num_threads() if on_cpu else None, shared_memory.free_bytes() / neighbours)

    @property
    def spare_cpus(self) -> int:
        """Beside the training process."""
        return max(0, self.cpus - (self.model_threads or 1))

    def workers(self, options: Options) -> Workers:
        """The automatic number is never put among the run's options, so no checkpoint takes it to another machine."""
        count = self._worker_count(options)
        if count and shared_memory.free_bytes() < _LEAST_SHARED_MEMORY:
            raise StorageError(f"/dev/shm is full, and workers need it. {MORE_SHARED_MEMORY}, or set num_workers=0.")
        pin = torch.cuda.is_available() if options.pin_memory is None else options.pin_memory
        return Workers(count, options.prefetch_factor, pin, options.multiprocessing_context)

    def _worker_count(self, options: Options) -> int:
        """The user's number, else ours."""
        if options.num_workers is not None:
            return options.num_workers
        if self.asked is not None:
            return self.asked
        if self.shared_bytes < _LEAST_SHARED_MEMORY or (self.cpus == 1 and self.model_threads):
            return 0
        # One worker helps even without a CPU of its own, as it waits for the disk while the model runs.
        wanted = min(max(1, self.spare_cpus), MOST_WORKERS)
        # Batches that find no room take pipes, which can carry what two workers make.
        room = self.shared_bytes / (_ROW_BYTES * options.batch_size * (options.prefetch_factor + 1))
        return int(min(wanted, max(2, room)))

    def batches_ahead(self, batch_bytes: int) -> int:
        """How many large batches may wait for the model, in shared and in pinned memory."""
        return max(2, int(min(_MOST_BYTES_AHEAD, self.shared_bytes / 2) // batch_bytes))


def _number(*variables: str) -> int | None:
    """The first that is set. SLURM writes `8(x2),4` for three nodes, and the first is the fullest."""
    found = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in variables)
    return next((int(match[0]) for match in found if match), None)


def _slurm_tasks_on_node() -> int | None:
    if tasks := _number("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        return tasks
    return math.ceil((_number("SLURM_NTASKS") or 0) / (_number("SLURM_NNODES") or 1)) or None


def _cpus_of_a_rank(ranks_on_node: int) -> float:
    """The node's ranks are taken to share the CPUs that this one may run on, unless SLURM gives each task its own."""
    allowed = joblib.cpu_count()  # Within its affinity and its container's quota.
    if per_task := _number("SLURM_CPUS_PER_TASK"):
        return min(allowed, per_task) / math.ceil(ranks_on_node / (_slurm_tasks_on_node() or 1))
    return allowed / ranks_on_node


class WaitWatch:
    """Tells the user, once, that training waits for its data, and what to change.

    All time between two batches counts as the model's, so a validation or a save never looks like waiting.
    """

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
