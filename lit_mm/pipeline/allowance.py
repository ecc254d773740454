"""What the machine allows one rank, and how many workers follow from that."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lit_mm.pipeline.options import Options
from lit_mm.runtime import shared_memory

MOST_WORKERS = 8
"""Each costs memory and time to start, so more are taken only when the user asks."""
_ROW_BYTES = 4 << 20
"""The shared memory to allow for a row, whose true size is known only later: five tiles of 512 × 512."""
_LEAST_SHARED_MEMORY = 2 << 20
_MOST_BYTES_AHEAD = 2 << 30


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
        cpus = max(1, int(min(_bound_cpus(neighbours), cpu_quota() / neighbours)))
        return cls(cpus, torch.get_num_threads() if on_cpu else None, shared_memory.free_bytes() / neighbours)

    @property
    def spare_cpus(self) -> int:
        """Beside the training process."""
        return max(0, self.cpus - (self.model_threads or 1))

    def workers(self, options: Options) -> int:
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


def _bound_cpus(ranks_on_node: int) -> float:
    """The node's ranks are taken to share the CPUs that this one may run on, unless SLURM gives each task its own."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if per_task := _number("SLURM_CPUS_PER_TASK"):
        return min(allowed, per_task) / math.ceil(ranks_on_node / (_slurm_tasks_on_node() or 1))
    return allowed / ranks_on_node


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit of this process's control group and those above it, in CPUs. `docker run --cpus` sets one."""
    quotas, mount = [math.inf], root / "sys/fs/cgroup"
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                quotas += [_quota_of(mount / controllers / folder) for folder in (group, *group.parents)]
    return min(quotas)


def _quota_of(group: Path) -> float:
    """No limit is `max` in version 2 of control groups, and -1 in version 1."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / file).read_text(encoding="utf-8") for file in files).split())
            if quota > 0:
                return quota / period
    return math.inf
