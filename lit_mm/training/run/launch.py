"""Settle what a run is and where it goes on, record that, and run it: in this process, or in one per device."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from lit_mm.errors import LitMMError
from lit_mm.runtime import signals, validation
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.patching import environment
from lit_mm.training.config.resolving import resolve
from lit_mm.training.config.settings import Request, Settings
from lit_mm.training.run import folder as run_folder
from lit_mm.training.run.cluster import Meeting, place_in_job, requeuing_on_usr1, slurm_variables
from lit_mm.training.run.preparing import check
from lit_mm.training.run.process import run
from lit_mm.training.run.ranks import run_ranks
from lit_mm.training.run.trainer import process_count

_FAILED = "error: "


def launch(request: Request, rank_module: str) -> None:
    """`python -m RANK_MODULE FILE` must call `run` with the settings in that YAML file."""
    given = request.settings
    validation.check("trainer.num_nodes", given.trainer["num_nodes"], validation.Count)
    ranks, nodes = process_count(given), given.trainer["num_nodes"]
    place = place_in_job(ranks, nodes)
    starts_ranks = not place.is_rank and (ranks > 1 or given.trainer["strategy"] != "auto")
    with requeuing_on_usr1(place), signals.stopping_on_signals(), ExitStack() as held:
        meeting = Meeting(place) if starts_ranks or place.count > 1 else None
        if meeting is None:
            settings = _settle(request, held)
        elif place.number == 0:
            settings = _tell(meeting, lambda: _settle(request, held))
        else:
            settings = _listen(meeting)
        with environment(slurm_variables(place, nodes)):
            if meeting and starts_ranks:
                check(settings)
                run_ranks(settings, rank_module, place, meeting.port, ranks // nodes)
            else:
                run(settings)
        if place.number == 0 and settings.trains:
            run_folder.finish(Path(settings.run_dir))


def _settle(request: Request, held: ExitStack) -> Settings:
    """Resolve the settings and record them. The job's first process does this, and in training holds the folder."""
    folder, resumed = Path(request.settings.run_dir), False
    if request.settings.trains:
        held.enter_context(run_folder.locked(folder))
        if run_folder.goes_on_in_place(request.settings):
            held.enter_context(run_folder.restored_unless_saved(folder))
        settings, resumed = run_folder.begin(request)
    else:
        run_folder.check_files_are_a_runs(folder)
        settings = resolve(request)
    (folder / "error.txt").unlink(missing_ok=True)
    beside_a_run = not settings.trains and (folder / "checkpoints").is_dir()  # Its own record stays.
    saved = folder / (f"config.{settings.mode}.yaml" if beside_a_run else "config.yaml")
    if not resumed:
        write_text(saved, settings.as_yaml())
    return settings


def _tell(meeting: Meeting, settle: Callable[[], Settings]) -> Settings:
    """Settle the run, and tell the job's other processes its settings, or else the error."""
    try:
        settings = settle()
    except Exception as error:
        meeting.tell(f"{_FAILED}{error}")
        raise
    meeting.tell(settings.as_yaml())
    return settings


def _listen(meeting: Meeting) -> Settings:
    told = meeting.listen()
    if told.startswith(_FAILED):
        raise LitMMError(told.removeprefix(_FAILED))
    return Settings.from_yaml(told)
