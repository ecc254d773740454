"""Settle what a run is and where it goes on, record that, and run it: in this process, or in one per device."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import yaml

from lit_mm.errors import LitMMError, check_count
from lit_mm.runtime import signals
from lit_mm.runtime.cache import write_text
from lit_mm.training.config.full_settings import full_settings
from lit_mm.training.config.settings import Settings
from lit_mm.training.run import folder as run_folder
from lit_mm.training.run.cluster import Meeting, environment, place_in_job, requeuing_on_usr1, slurm_variables
from lit_mm.training.run.process import check, run
from lit_mm.training.run.ranks import run_ranks
from lit_mm.training.run.trainer import process_count


def launch(given: Settings, rank_module: str) -> None:
    """`python -m RANK_MODULE FILE` must call `run` with the settings in that YAML file."""
    check_count("trainer.num_nodes", given["trainer"]["num_nodes"])
    ranks, nodes = process_count(given), given["trainer"]["num_nodes"]
    place = place_in_job(ranks, nodes)
    starts_ranks = not place.is_rank and (ranks > 1 or given["trainer"]["strategy"] != "auto")
    with requeuing_on_usr1(place), signals.stopping_on_signals(), ExitStack() as held:
        meeting = Meeting(place) if starts_ranks or place.count > 1 else None
        if meeting is None:
            settings = _settle(given, held)
        elif place.number == 0:
            settings = _tell(meeting, lambda: _settle(given, held))
        else:
            settings = _listen(meeting)
        with environment(slurm_variables(place, nodes)):
            if meeting and starts_ranks:
                check(settings)
                run_ranks(settings, rank_module, place, meeting.port, ranks // nodes)
            else:
                run(settings)
        if place.number == 0 and settings["mode"] == "fit":
            run_folder.finish(Path(settings["run_dir"]))


def _settle(given: Settings, held: ExitStack) -> Settings:
    """Only the job's first process does this. For training, it holds the folder from now on."""
    folder, resumed = Path(given["run_dir"]), False
    if given["mode"] == "fit":
        held.enter_context(run_folder.locked(folder))
        if run_folder.goes_on_in_place(given):
            held.enter_context(run_folder.restored_unless_saved(folder))
        settings, resumed = run_folder.begin(given, full_settings, check)
    else:
        run_folder.check_files_are_a_runs(folder)
        settings = full_settings(given)
    (folder / "error.txt").unlink(missing_ok=True)
    beside_a_run = settings["mode"] != "fit" and (folder / "checkpoints").is_dir()  # Its own record stays.
    saved = folder / (f"config.{settings['mode']}.yaml" if beside_a_run else "config.yaml")
    if not resumed:
        write_text(saved, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    return settings


def _tell(meeting: Meeting, settle: Callable[[], Settings]) -> Settings:
    try:
        settings = settle()
    except Exception as error:
        meeting.tell(yaml.safe_dump(str(error)))
        raise
    meeting.tell(yaml.safe_dump(settings, sort_keys=False))
    return settings


def _listen(meeting: Meeting) -> Settings:
    told = yaml.safe_load(meeting.listen())
    if isinstance(told, str):
        raise LitMMError(told)
    return told
