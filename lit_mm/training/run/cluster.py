"""Which processes a job has, who starts its ranks, and how they come to one decision before any of them trains."""

import itertools
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from lightning.pytorch.plugins.environments import MPIEnvironment, SLURMEnvironment
from torch.distributed import TCPStore

from lit_mm.errors import ConfigError, warn
from lit_mm.runtime.patching import environment

_meetings = itertools.count()
"""The jobs of a sweep meet one after another at the same address."""


@dataclass(frozen=True)
class Place:
    """This process among those that the user's command started: one, one per node, or one per device."""

    number: int = 0
    count: int = 1
    is_rank: bool = False
    """Whether torchrun, srun or mpirun started a process for each device. If not, each starts those of its node."""
    address: str = "127.0.0.1"
    port: int = 0
    under_srun: bool = False


def place_in_job(ranks: int, nodes: int) -> Place:
    """For a run that wants so many ranks on so many nodes. What was started must fit that."""
    env, devices = os.environ, ranks // nodes
    wanted = f"trainer.devices and trainer.num_nodes ask for {devices} on each of {nodes}"
    if "LOCAL_RANK" in env and "WORLD_SIZE" in env:
        count, local = int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", devices))
        if count != ranks or local != devices:
            raise ConfigError(
                f"torchrun started {count} ranks, and {wanted} nodes. "
                f"Pass trainer=ddp trainer.devices={local} trainer.num_nodes={max(1, count // local)}."
            )
        number = int(env.get("RANK", int(env.get("NODE_RANK", 0)) * devices + int(env["LOCAL_RANK"])))
        return Place(number, count, True, env.get("MASTER_ADDR", "127.0.0.1"), int(env.get("MASTER_PORT", 0)))
    if "SLURM_STEP_ID" in env and int(env.get("SLURM_NTASKS", 1)) > 1 and SLURMEnvironment.detect():
        count, used = int(env["SLURM_NTASKS"]), int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", nodes)))
        if used != nodes or count not in (ranks, nodes) or int(env["SLURM_LOCALID"]) >= count // nodes:
            raise ConfigError(
                f"srun started {count} tasks on {used} nodes, and {wanted}. "
                f"Change those two, or use --nodes={nodes} with --ntasks-per-node={devices} or 1."
            )
        with environment({"SLURM_NTASKS_PER_NODE": str(count // nodes)}):
            slurm = SLURMEnvironment()
        return Place(slurm.global_rank(), count, count == ranks, slurm.main_address, slurm.main_port, under_srun=True)
    if int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        if not MPIEnvironment.detect():
            raise ConfigError("under mpirun, the ranks need the package mpi4py to find each other. Install it.")
        if (mpi := MPIEnvironment()).world_size() != ranks:
            raise ConfigError(f"mpirun started {mpi.world_size()} ranks, and {wanted} nodes. Make them agree.")
        return Place(mpi.global_rank(), ranks, True, mpi.main_address, mpi.main_port)
    if nodes == 1:
        return Place()
    if not {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= set(env):
        raise ConfigError(f"trainer.num_nodes={nodes} needs this command on each node. Start it with srun or torchrun.")
    return Place(int(env["NODE_RANK"]), nodes, False, env["MASTER_ADDR"], int(env["MASTER_PORT"]))


def slurm_variables(place: Place, nodes: int) -> dict[str, str | None]:
    """Lightning takes SLURM's tasks for the ranks whenever it sees their number, and needs the number per node."""
    if not (place.under_srun and place.is_rank):
        return {"SLURM_NTASKS": None}
    return {"SLURM_NTASKS_PER_NODE": str(place.count // nodes), "SLURM_NNODES": str(nodes)}


class Meeting:
    """The first process tells the others what it has decided. Ranks that they start also meet at this `port`."""

    def __init__(self, place: Place) -> None:
        hosts = place.number == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._place = place
        self._store = TCPStore(
            place.address,
            place.port,
            is_master=hosts,
            timeout=timedelta(minutes=30),
            wait_for_workers=False,
            multi_tenant=True,
        )
        self._key = f"lit_mm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
        self.port: int = self._store.port

    def tell(self, text: str) -> None:
        self._store.set(self._key, text)
        if others := [f"{self._key}/{number}" for number in range(1, self._place.count)]:
            self._store.wait(others)

    def listen(self) -> str:
        self._store.wait([self._key], timedelta(days=7))  # The first may have to build the indexes.
        text = self._store.get(self._key).decode()
        self._store.add(f"{self._key}/{self._place.number}", 1)
        return text


@contextmanager
def requeuing_on_usr1(place: Place) -> Iterator[None]:
    """Lightning's convention, for `#SBATCH --signal=USR1@90`. Under `stopping_on_signals` it follows the save."""
    env = os.environ
    if place.number or "SLURM_JOB_ID" not in env or signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL:
        yield
        return
    job = (
        f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        if "SLURM_ARRAY_JOB_ID" in env
        else env["SLURM_JOB_ID"]
    )

    def requeue(*_: object) -> None:
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            warn(f"the job {job} was not requeued: {error}")

    signal.signal(signal.SIGUSR1, requeue)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
