"""`lit-mm train` and `python train.py`. Hydra only composes the config; `training.run.launch` does the work."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from lit_mm.cli import heavy_imports, plain_messages
from lit_mm.cli.compose import (
    as_config_errors,
    conf_folder,
    overrides_for_file,
    overrides_of,
    request_of,
    store_defaults,
    users_folder,
)
from lit_mm.cli.help import train_parser
from lit_mm.cli.typed_keys import as_written
from lit_mm.errors import LitMMError
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import command_line, short_path, show
from lit_mm.runtime.patching import environment
from lit_mm.runtime.signals import Stopped
from lit_mm.sources.storage.remote import refuse_passwords
from lit_mm.training.config.settings import Request, Settings

_REPLACED_BY_A_RESUME = ("ckpt", "init_from", "run_dir", "hydra.run.dir")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "NODE_RANK")
_FULL_ERROR = "HYDRA_FULL_ERROR"
"""With it, Hydra raises an error in place of printing it, and so we can say it in one line."""


@dataclass(frozen=True)
class _Line:
    words: list[str]
    """The paths and overrides, as they were typed."""
    config_flags: list[str]
    """The flags that say where the config files are."""
    for_hydra: list[str]
    """All of it, with the short forms written out and the overrides in the unbroken row that Hydra needs."""
    swept: list[str]
    """The keys that have several values."""


def _folder(made: Path, given: Settings, config: DictConfig, line: _Line) -> Path:
    """The run's folder: the one that Hydra has `made`, unless the run has another already."""
    from lit_mm.training.run import jobs

    state, run_dir = HydraConfig.get(), str(as_written(config).get("run_dir"))
    if state.mode == RunMode.MULTIRUN:
        sweep = Path(str(made).removesuffix(str(state.sweep.subdir)))
        folder = jobs.folder_of_first_start(sweep, run_dir, line.for_hydra) / made.relative_to(sweep)
        is_numbered = as_written(state.sweep)["subdir"] == "${hydra.job.num}"
        return jobs.folder_in_sweep(folder, given, line.swept) if is_numbered else folder
    last = Path(given.ckpt or "").absolute()
    chosen = any("run_dir=" in word or "hydra.run.dir=" in word for word in line.words)
    if given.trains and not chosen and last.name == "last.ckpt" and (last.parent.parent / "config.yaml").is_file():
        return last.parent.parent  # The best checkpoint so far is there.
    return jobs.folder_of_first_start(made, run_dir, line.for_hydra)


def _is_first_process() -> bool:
    """Under torchrun, srun or mpirun, every rank runs this command."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


@contextlib.contextmanager
def _saying_how_to_resume(settings: Settings, words: Sequence[str]) -> Iterator[None]:
    """The run's own `words` are repeated, as a checkpoint holds neither the devices nor any class of the user's."""
    last = Path(settings.run_dir) / "checkpoints" / "last.ckpt"
    earlier = last.is_file() and last.stat().st_mtime_ns
    try:
        yield
    except Stopped:
        was_saved = last.is_file() and last.stat().st_mtime_ns != earlier
        if was_saved and _is_first_process():
            kept = [word for word in words if word.lstrip("+").partition("=")[0] not in _REPLACED_BY_A_RESUME]
            resume = [f"ckpt={short_path(last)}", *["init_from=null"] * bool(settings.init_from)]
            show(f"To resume:\n  {command_line('train', *kept, *resume)}")
        raise


def _note_the_default_model(request: Request) -> None:
    settings = request.settings
    is_by_default = "model" not in request.groups and settings.model["kind"] == "tiny"
    has_weights = settings.ckpt or settings.init_from
    if is_by_default and not has_weights and settings.choices.get("data") == "custom" and _is_first_process():
        show("This is the tiny model, with random weights. For a pretrained one, add model=smolvlm.")


def _run_job(config: DictConfig, line: _Line) -> None:
    state = HydraConfig.get()
    made = folder = Path(as_written(state.runtime)["output_dir"]).absolute()
    is_sweep, is_placed, is_done = state.mode == RunMode.MULTIRUN, False, False
    failure: Exception | None = None
    with plain_messages():
        with heavy_imports():
            from lit_mm.training.run import jobs
            from lit_mm.training.run.folder import holds_a_run
            from lit_mm.training.run.launch import launch

        try:
            request = request_of(config, state).changed(run_dir=str(made))
            if _is_first_process():  # It tells the others.
                folder, is_placed = _folder(made, request.settings, config, line), True
                request = request.changed(run_dir=str(folder))
                is_done = (is_sweep or jobs.was_requeued()) and jobs.is_done(request.settings, line.swept)
            if folder != made:
                with contextlib.suppress(OSError):
                    made.rmdir()
            if is_done:
                show(f"{short_path(folder)} has finished with these settings. To run it again, remove that folder.")
            _note_the_default_model(request)
            words = as_written(state.overrides.task) if is_sweep else line.words
            with _saying_how_to_resume(request.settings, [*line.config_flags, *words]):
                launch(request, rank_module="lit_mm.cli.rank", is_done=is_done)
            if is_sweep and _is_first_process():
                sweep = short_path(folder.parents[len(Path(str(state.sweep.subdir)).parts) - 1])
                show(f"  # Compare the sweep's runs, once all have ended\n  {command_line('report', sweep)}")
        except Exception as error:
            if not is_sweep:
                raise
            if is_placed or (_is_first_process() and not holds_a_run(folder)):  # Else it may be another job's.
                write_text(folder / "error.txt", f"{error}\n")
            print(f"error: {error}", file=sys.stderr)
            failure = error
    if failure:
        # Hydra runs the other jobs and raises this at the end. Within `plain_messages` it would end them all.
        kind = LitMMError if isinstance(failure, LitMMError) else RuntimeError
        raise kind(f"the job in {folder} failed: {failure}") from failure


def _flag_parser() -> argparse.ArgumentParser:
    """Hydra's flags that we look at, and those whose value might be taken for a path. It passes on all others."""
    parser = argparse.ArgumentParser("lit-mm train", train_parser().usage, add_help=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--experimental-rerun")
    return parser


def _swept(overrides: list[str]) -> list[str]:
    with as_config_errors():
        parsed = OverridesParser.create().parse_overrides(overrides)
    keys = [item.key_or_group for item in parsed if item.is_sweep_override()]
    return [*keys, *(f"choices.{key}" for key in keys)]


def _read_line() -> _Line:
    parsed, other_flags = _flag_parser().parse_known_intermixed_args()
    flags = vars(parsed)
    words, names_files = flags.pop("words"), parsed.config_dir or parsed.config_path or parsed.config_name
    if parsed.config_path is None:
        flags["config_dir"] = users_folder(parsed.config_dir)
        overrides = overrides_of(words, flags["config_dir"], parsed.multirun, parsed.config_name)
    else:  # It replaces our folder, as when a run's config.yaml is used again.
        if "://" not in parsed.config_path:  # Hydra would take a relative path from this file's folder.
            flags["config_path"] = str(Path(parsed.config_path).expanduser().absolute())
        file = Path(flags["config_path"]) / f"{(parsed.config_name or 'config').removesuffix('.yaml')}.yaml"
        overrides = overrides_for_file(words, file, parsed.multirun)
    given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value}
    written = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
    config_flags = [flag for flag in written if flag.startswith("--config-") and names_files]
    return _Line(words, config_flags, [*overrides, *written, *other_flags], _swept(overrides))


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        train_parser().print_help()
        return
    users_choice = {_FULL_ERROR: os.environ.get(_FULL_ERROR)}

    def run_job(config: DictConfig) -> None:
        with environment(users_choice):
            _run_job(config, line)

    with plain_messages():
        refuse_passwords(" ".join(sys.argv))  # Before Hydra saves a sweep's overrides.
        line = _read_line()
        sys.argv[1:] = line.for_hydra
        store_defaults()
        with as_config_errors(), environment({_FULL_ERROR: "1"}):
            hydra.main(config_path=str(conf_folder()), config_name="config", version_base="1.3")(run_job)()
