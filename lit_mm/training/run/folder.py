"""A run's folder, which may have been used before: an unfinished run goes on, and any other is moved aside."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lit_mm.errors import ConfigError, StorageError, warn
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import show
from lit_mm.training.config.resolving import resolve
from lit_mm.training.config.settings import Request, Settings
from lit_mm.training.run import unfinished
from lit_mm.training.run.preparing import check
from lit_mm.training.run.unfinished import Unfinished

EARLIER = "earlier_runs"
_LAST = "checkpoints/last.ckpt"
_DESCRIPTIONS = ("config.yaml", unfinished.FILE)
"""A start writes these before it has anything to keep."""
_RECORDS = (*_DESCRIPTIONS, unfinished.FINISHED, "metrics.json", "checkpoints/*.ckpt*")
"""A folder with one of these holds a run."""
_OUTPUTS = (
    *("config.test.yaml", "config.predict.yaml", "config.validate.yaml", "error.txt", "skipped.jsonl"),
    *("novel_sample_dict.json", "novel_sample_dict.details.json", "predictions/*.json*", "hpc_ckpt_*.ckpt"),
    *("predictions/val", "predictions/val_best", "steps.jsonl", "review.html", "review.*.html", "compare.*.html"),
    *("logs/version_*", "tensorboard/version_*", "wandb"),
)
_REPLACED = ("metrics.json", "steps.jsonl", "predictions/*.json*")
"""A run would replace these, and writes them only after its config.yaml."""
_DRAFTS = (".*.json*.*.partial", ".config*.yaml.*.partial", "predictions/.*.*.partial", "predictions/val*/.*.partial")
"""What a kill leaves of a run's files."""
_LOCK_SECONDS = 10.0
"""A requeued job may start while its earlier self is still ending."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The sole right to run in `folder`. The system takes it back when its holder dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open(folder / ".lock", "a")  # noqa: SIM115
    except OSError as error:
        raise StorageError(f"cannot write to {folder}: {error.strerror}. Give another run_dir.") from None
    with file:
        try:
            _lock(file.fileno(), folder)
        except (ImportError, OSError):
            warn(f"{folder} cannot be locked, so a second run in it would not be noticed.")
        yield


def _lock(descriptor: int, folder: Path) -> None:
    import fcntl

    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            # Unlike `flock`, this lock is not inherited by workers.
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline:
                raise ConfigError(f"another run is at work in {folder}. End it, or give another run_dir.") from None
            time.sleep(0.1)


def begin(request: Request) -> tuple[Settings, bool]:
    """Make the folder ready for a run. A kill at any moment leaves a state that the next call takes up.

    Returns the resolved settings, and whether they resume an unfinished run of the same command.
    """
    given, folder = request.settings, Path(request.settings.run_dir)
    _finish_interrupted_moves(folder)
    _check_files_are_a_runs(folder)
    for draft in _present(folder, _DRAFTS):
        with suppress(OSError):
            (folder / draft).unlink()
    record = Unfinished.read(folder)
    if goes_on_in_place(given):
        settings = resolve(request)
        unfinished.after_resume(record, given, settings).write(folder)
        return settings, False
    is_same_command = record is not None and record.was_started_by(given)
    if is_same_command and (folder / _LAST).exists():
        return _resumed(request, folder), True

    may_take_over = is_same_command or (record is not None and _is_bare(folder))  # That start left nothing to keep.
    earlier = record.earlier if record and may_take_over else None
    settings = resolve(_relocated(request, folder, earlier))
    if _can_go_on(folder, given, settings):
        return _resumed(request, folder), True
    if not may_take_over and holds_a_run(folder):
        check(settings)  # So that most mistyped commands move nothing.
        earlier = _move_aside(folder, given, settings)
        settings = resolve(_relocated(request, folder, earlier))
    if _is_bare(folder) and (displaced := _displaced_run(folder, given, settings)):
        _move_back(folder, displaced)
        return _resumed(request, folder), True
    Unfinished.of(given, settings, earlier).write(folder)
    return settings, False


def finish(folder: Path) -> None:
    (folder / "error.txt").unlink(missing_ok=True)  # Of a sweep's job that found this run alive.
    with suppress(FileNotFoundError):
        (folder / unfinished.FILE).replace(folder / unfinished.FINISHED).touch()


def holds_a_run(folder: Path) -> bool:
    return bool(_present(folder, _RECORDS))


def goes_on_in_place(given: Settings) -> bool:
    """From any other checkpoint of the folder, training would overwrite a last.ckpt that has come further."""
    last = Path(given.run_dir) / _LAST
    return given.trains and last.exists() and _real(given.ckpt or "") == _real(last)


@contextmanager
def restored_unless_saved(folder: Path) -> Iterator[None]:
    """A resume that fails before it has replaced last.ckpt leaves the run described as it was."""
    texts = {name: (folder / name).read_text(encoding="utf-8") for name in _present(folder, _DESCRIPTIONS)}
    saved = (folder / _LAST).stat().st_mtime_ns
    try:
        yield
    except BaseException:
        with suppress(OSError, StorageError):  # The first error is the one to report.
            if (folder / _LAST).stat().st_mtime_ns == saved:
                for name, text in texts.items():
                    write_text(folder / name, text)
                for name in set(_DESCRIPTIONS) - set(texts):
                    (folder / name).unlink(missing_ok=True)
        raise


def _check_files_are_a_runs(folder: Path) -> None:
    """The user's own file may be neither moved nor overwritten, so it cannot have the name of one of a run's."""
    records = _present(folder, _RECORDS)
    if "config.yaml" in records and not _is_a_runs_config(folder / "config.yaml"):
        name = "config.yaml"
    elif records <= {"metrics.json"} and (theirs := _present(folder, _REPLACED)):
        name = min(theirs)
    else:
        return
    raise ConfigError(
        f"{folder / name} is not a run's, and this run would replace it. Rename it, or give another run_dir."
    )


def _is_a_runs_config(path: Path) -> bool:
    try:
        config = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (yaml.YAMLError, ValueError):
        return False
    return isinstance(config, dict) and {"mode", "run_dir", "trainer"} <= config.keys() and "defaults" not in config


def _is_bare(folder: Path) -> bool:
    return _present(folder) <= set(_DESCRIPTIONS)


def _can_go_on(run: Path, given: Settings, settings: Settings) -> bool:
    record = Unfinished.read(run)
    return record is not None and (run / _LAST).exists() and record.is_meant_by(given, settings)


def _resumed(request: Request, folder: Path) -> Settings:
    record = Unfinished.read(folder)
    show(f"Resuming the unfinished run in {folder}")
    relocated = _relocated(request, folder, record.earlier if record else None)
    return resolve(relocated.changed(ckpt=str(folder / _LAST), init_from=None))


def _displaced_run(folder: Path, given: Settings, settings: Settings) -> Path | None:
    """This run, if it was moved aside unfinished and no run has ended here since, as after a mistyped command."""
    for number in sorted(_earlier_numbers(folder), reverse=True):
        run = folder / EARLIER / str(number)
        if Unfinished.read(run) is None:
            return None
        if _can_go_on(run, given, settings):
            return run
    return None


def _reason(record: Unfinished | None, settings: Settings) -> str:
    if record is None or not (keys := record.changes(settings)):
        return "an earlier run"
    return f"an unfinished run with other settings ({', '.join(keys[:5])}{', ...' if keys[5:] else ''})"


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _present(folder: Path, patterns: tuple[str, ...] = (*_OUTPUTS, *_RECORDS)) -> set[str]:
    """A run's own files. The user's others, such as a job's script and its log, stay where they are."""
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def _earlier_numbers(folder: Path) -> list[int]:
    return [int(path.name) for path in (folder / EARLIER).glob("*") if path.name.isdecimal()]


def next_earlier(folder: Path) -> Path:
    return folder / EARLIER / str(1 + max(_earlier_numbers(folder), default=0))


def _move_aside(folder: Path, given: Settings, settings: Settings) -> int:
    """`N.moving` gets its name `N` only once the new run's record says that it is there."""
    moving, reason = next_earlier(folder).with_suffix(".moving"), _reason(Unfinished.read(folder), settings)
    number = int(moving.stem)
    moving.mkdir(parents=True)
    _move_files(folder, moving)
    Unfinished.of(given, settings, number).write(folder)
    show(f"{folder} held {reason}. It is now in {moving.rename(moving.with_suffix(''))}")
    return number


def _move_back(folder: Path, run: Path) -> None:
    with locked(run):  # Someone may have resumed it there.
        returning = run.rename(run.with_suffix(".returning"))
    _finish_return(folder, returning)
    show(f"{run} held this run. It is back in {folder}")


def _finish_return(folder: Path, returning: Path) -> None:
    _move_files(returning, folder)
    (returning / ".lock").unlink(missing_ok=True)
    for path in (*returning.iterdir(), returning, returning.parent):
        with suppress(OSError):  # What the user has put there stays.
            path.rmdir()
    if returning.exists():
        returning.rename(returning.with_suffix(""))


def _move_files(source: Path, target: Path) -> None:
    for name in sorted(_present(source)):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.move(source / name, target / name)


def _finish_interrupted_moves(folder: Path) -> None:
    for returning in list((folder / EARLIER).glob("[0-9]*.returning")):
        _finish_return(folder, returning)
    for moving in list((folder / EARLIER).glob("[0-9]*.moving")):
        number, record = int(moving.stem), Unfinished.read(folder)
        if record is None or record.earlier != number:
            _move_files(folder, moving)
            Unfinished({}, number).write(folder)
        show(f"{folder} held an earlier run. It is now in {moving.rename(moving.with_suffix(''))}")


def _relocated(request: Request, folder: Path, earlier: int | None) -> Request:
    """A setting that names a file of the run that was moved aside, as `init_from` may, follows that file."""
    if earlier is None:
        return request
    aside = folder / EARLIER / str(earlier)
    moves = {_real(folder / name): str(aside / name) for name in _present(aside) if Path(name).suffix}

    def follow(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: follow(item) for name, item in value.items()}
        return moves.get(_real(value), value) if isinstance(value, str) and "\0" not in value else value

    return replace(request, settings=Settings.of(follow(request.settings.values())))
