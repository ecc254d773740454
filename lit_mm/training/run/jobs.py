"""Which folder a job goes on in, when a sweep is started again or SLURM has requeued it."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from lit_mm.runtime.cache import cache_key
from lit_mm.training.config.settings import Settings
from lit_mm.training.run import unfinished
from lit_mm.training.run.folder import holds_a_run, locked
from lit_mm.training.run.unfinished import Unfinished


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def folder_of_first_start(folder: Path, written: str, command: Sequence[str]) -> Path:
    """The folder that this command got when its SLURM job first ran it. `written` is `folder` with its `${now:…}`."""
    if "SLURM_JOB_ID" not in os.environ or "${now:" not in written:
        return folder
    mark = f".slurm_{os.environ['SLURM_JOB_ID']}_{cache_key(*command)[:8]}"
    depth = len(Path(written[written.index("${now:") :]).parts)
    if was_requeued() and (marks := list(folder.parents[depth - 1].glob("*/" * depth + mark))):
        return max(marks, key=os.path.getmtime).parent
    (folder / mark).touch()
    return folder


def folder_in_sweep(numbered: Path, given: Settings, swept: Collection[str]) -> Path:
    """The folder of the job with these settings, or else a free one: `numbered` if it is, or another beside it."""

    def is_own(folder: Path) -> bool:
        record = Unfinished.read(folder) or Unfinished.read(folder, unfinished.FINISHED)
        return record is not None and record.was_started_by(given, swept)

    sweep = numbered.parent
    beside = sorted(path for path in sweep.iterdir() if path.name.isdecimal() and path.is_dir())
    if own := next(filter(is_own, (numbered, *beside)), None):
        return own
    with locked(sweep):  # Jobs may start side by side.
        folders = chain([numbered], (sweep / str(number) for number in count()))
        own = next(folder for folder in folders if is_own(folder) or not holds_a_run(folder))
        if not holds_a_run(own):
            Unfinished.of(given).write(own)
    return own


def is_done(given: Settings, swept: Collection[str]) -> bool:
    """Whether the run's folder holds its results, and the checkpoint that it starts from has not changed since."""
    folder = Path(given.run_dir)
    record, ended = Unfinished.read(folder, unfinished.FINISHED), folder / unfinished.FINISHED
    if not (record and record.was_started_by(given, swept)) or (folder / unfinished.FILE).exists():
        return False
    with suppress(FileNotFoundError):  # Weights that are gone have not changed.
        if (origin := given.ckpt or given.init_from) and os.path.getmtime(origin) > os.path.getmtime(ended):
            return False
    return (folder / "metrics.json").is_file()
