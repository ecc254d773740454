"""Settle what a run is and where it goes on, record that, and run it: in this process, or in one per device."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from lit_mm.errors import LitMMError
from lit_mm.runtime import signals, validation
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import show
from lit_mm.runtime.patching import environment
from lit_mm.training.config.settings import Request, Settings
from lit_mm.training.run import folder as run_folder
from lit_mm.training.run import in_place
from lit_mm.training.run.cluster import Meeting, Place, place_in_job, requeuing_on_usr1, slurm_variables
from lit_mm.training.run.preparing import check
from lit_mm.training.run.process import run
from lit_mm.training.run.trainer import process_count

_FAILED, _DONE = "error: ", "done"
_GRACE_SECONDS = 10
"""For the other ranks to print their message and end by themselves, once one has failed."""


def launch(request: Request, rank_module: str, is_done: bool = False) -> None:
    """`python -m RANK_MODULE FILE` must call `run` with the settings in that YAML file.

    If the job's first process has found that the run `is_done`, it only tells the others.
    """
    given = request.settings
    validation.check("trainer.num_nodes", given.trainer["num_nodes"], validation.Count)
    is_in_place = in_place.is_meant(given)
    ranks, nodes = process_count(given), given.trainer["num_nodes"]
    place = place_in_job(ranks, nodes)
    starts_ranks = not place.is_rank and (ranks > 1 or given.trainer["strategy"] != "auto")
    with requeuing_on_usr1(place), signals.stopping_on_signals(), ExitStack() as held:
        meeting = Meeting(place) if starts_ranks or place.count > 1 else None
        if meeting is None:
            settings = None if is_done else _settle(request, held)
        elif place.number == 0:
            settings = _tell(meeting, lambda: None if is_done else _settle(request, held))
        else:
            settings = _listen(meeting)
        if settings is None:
            return
        with environment(slurm_variables(place, nodes)):
            if meeting and starts_ranks:
                check(settings)
                _run_ranks(settings, rank_module, place, meeting.port, ranks // nodes)
            else:
                run(settings)
        if place.number == 0 and not is_in_place:
            run_folder.finish(Path(settings.run_dir))


def _settle(request: Request, held: ExitStack) -> Settings:
    """Resolve the settings and record them. The job's first process does this, and holds the folder."""
    folder = Path(request.settings.run_dir)
    held.enter_context(run_folder.locked(folder))
    if in_place.is_meant(request.settings):
        settings = in_place.begin(request)
        write_text(in_place.config_file(settings), settings.as_yaml())
        return settings
    if run_folder.goes_on_in_place(request.settings):
        held.enter_context(run_folder.restored_unless_saved(folder))
    settings, resumed = run_folder.begin(request)
    if settings.trains and settings.data_defaults:
        show(f"Chosen for this model and data: {', '.join(settings.data_defaults)}.")
    (folder / "error.txt").unlink(missing_ok=True)
    if not resumed:
        write_text(folder / "config.yaml", settings.as_yaml())
    return settings


def _tell(meeting: Meeting, settle: Callable[[], Settings | None]) -> Settings | None:
    """Settle the run, and tell the job's other processes its settings, or else the error."""
    try:
        settings = settle()
    except Exception as error:
        meeting.tell(f"{_FAILED}{error}")
        raise
    meeting.tell(settings.as_yaml() if settings else _DONE)
    return settings


def _listen(meeting: Meeting) -> Settings | None:
    told = meeting.listen()
    if told.startswith(_FAILED):
        raise LitMMError(told.removeprefix(_FAILED))
    return None if told == _DONE else Settings.from_yaml(told)


def _run_ranks(settings: Settings, rank_module: str, place: Place, port: int, devices: int) -> None:
    """Start this node's ranks, pass signals on to them, and end them all when one ends badly.

    Lightning would run this process's command line again, and so a whole sweep. torch's `elastic_launch` would kill
    the ranks 30 s after a signal, while they may still be saving.
    """
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.getcwd(), os.environ.get("PYTHONPATH")]))
    shared = {**os.environ, "PYTHONPATH": paths, "LIT_MM_LAUNCHER": str(os.getpid())}
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="lit_mm_") as folder:
        saved = Path(folder) / "config.yaml"
        saved.write_text(settings.as_yaml(), encoding="utf-8")
        signals.defer()
        try:
            for own in _variables_of_ranks(settings, place, port, devices):
                ranks.append(subprocess.Popen([sys.executable, "-m", rank_module, str(saved)], env=shared | own))
            code = _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    if (number := code - 128 if code > 0 else -code) in signals.STOP_SIGNALS:
        raise signals.Stopped(number)
    if code:
        cause = "the cause is above" if code > 0 else f"a rank was killed by signal {-code}"
        raise LitMMError(f"the job in {settings.run_dir} ended with exit code {code}; {cause}.")


def _variables_of_ranks(settings: Settings, place: Place, port: int, devices: int) -> list[dict[str, str]]:
    """Each rank's variables of the environment, as torchrun would set them."""
    strategy = settings.trainer["strategy"]
    if isinstance(strategy, str) and strategy.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")):
        return [{}]  # These make their own processes.
    node = {
        "MASTER_ADDR": place.address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(place.count * devices),
        "NODE_RANK": str(place.number),
    }
    return [{**node, "LOCAL_RANK": str(local), "RANK": str(place.number * devices + local)} for local in range(devices)]


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """The exit code of the first rank that fails, or 0."""
    passed_on, failure, deadline = 0, 0, float("inf")
    while time.monotonic() < deadline:
        for number in signals.received()[passed_on:]:
            passed_on += 1
            for rank in ranks:
                rank.send_signal(number)
        codes = [rank.poll() for rank in ranks]
        if not failure and any(codes):
            failure, deadline = min(filter(None, codes)), time.monotonic() + _GRACE_SECONDS
        if None not in codes:
            break
        time.sleep(0.05)
    return failure
