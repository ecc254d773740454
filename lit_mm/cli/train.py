"""`lit-mm train` and `python train.py`. Hydra only composes the config; `training.launch` does the work."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra._internal.utils import get_args_parser
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lit_mm.cli import heavy_imports, plain_messages, take_option
from lit_mm.cli.help import train_parser
from lit_mm.cli.settings import (
    conf_folder,
    overrides_for_file,
    overrides_of,
    plain_hydra_errors,
    resolved,
    store_defaults,
    users_folder,
)
from lit_mm.cli.typed import as_written
from lit_mm.errors import LitMMError
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import show
from lit_mm.runtime.signals import Stopped
from lit_mm.sources.storage.remote import refuse_passwords
from lit_mm.training.config.settings import Settings
from lit_mm.training.run.pasteable import command_line, short_path

_REPLACED_BY_A_RESUME = ("ckpt", "init_from", "run_dir", "hydra.run.dir")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "NODE_RANK")


@dataclass(frozen=True)
class _Line:
    words: list[str]
    """The paths and overrides, as they were typed."""
    config_flags: list[str]
    """The flags that say where the config files are."""
    for_hydra: list[str]
    """All of it, with the short forms written out and the overrides in the unbroken row that Hydra needs."""


def _folder(config: DictConfig, state: HydraConf, words: Sequence[str]) -> Path:
    """A resume goes on in its run's own folder, where the best checkpoint so far is, unless it is given another."""
    folder, last = Path(state.runtime.output_dir).absolute(), Path(config.ckpt or "").absolute()
    chosen = state.mode == RunMode.MULTIRUN or any("run_dir=" in word or "hydra.run.dir=" in word for word in words)
    if chosen or config.mode != "fit" or last.name != "last.ckpt" or not (last.parent.parent / "config.yaml").is_file():
        return folder
    with contextlib.suppress(OSError):
        folder.rmdir()
    return last.parent.parent


def _choices(state: HydraConf) -> dict[str, str]:
    """Empty for a saved config.yaml, which has no groups."""
    chosen = state.runtime.choices.items()
    return {group: name for group, name in chosen if isinstance(name, str) and not group.startswith("hydra/")}


def _is_first_process() -> bool:
    """Under torchrun, srun or mpirun, every rank runs this command."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


@contextlib.contextmanager
def _saying_how_to_resume(settings: Settings, words: Sequence[str]) -> Iterator[None]:
    """The run's own `words` are repeated, as a checkpoint holds neither the devices nor any class of the user's."""
    last = Path(settings["run_dir"]) / "checkpoints" / "last.ckpt"
    earlier = last.is_file() and last.stat().st_mtime_ns
    try:
        yield
    except Stopped:
        was_saved = last.is_file() and last.stat().st_mtime_ns != earlier
        if was_saved and _is_first_process():
            kept = [word for word in words if word.lstrip("+").partition("=")[0] not in _REPLACED_BY_A_RESUME]
            resume = [f"ckpt={short_path(last)}", *["init_from=null"] * bool(settings["init_from"])]
            show(f"To resume:\n  {command_line('train', *kept, *resume)}")
        raise


def _note_the_default_model(settings: Settings) -> None:
    is_by_default = "model" not in settings["typed"]["groups"] and settings["model"]["kind"] == "tiny"
    has_weights = settings["ckpt"] or settings["init_from"]
    if is_by_default and not has_weights and settings["choices"].get("data") == "custom" and _is_first_process():
        show("This is the tiny model, with random weights. For a pretrained one, add model=smolvlm.")


def _run_job(config: DictConfig, line: _Line) -> None:
    state = HydraConfig.get()
    folder = _folder(config, state, line.words)
    with plain_messages():
        with heavy_imports():
            from lit_mm.training.run.launch import launch

        try:
            settings = resolved(config)
            settings["run_dir"] = str(folder)
            settings["choices"] = _choices(state) or settings.get("choices", {})
            _note_the_default_model(settings)
            is_sweep = state.mode == RunMode.MULTIRUN
            with _saying_how_to_resume(
                settings, [*line.config_flags, *(as_written(state.overrides.task) if is_sweep else line.words)]
            ):
                launch(settings, rank_module="lit_mm.cli.rank")
            if is_sweep and _is_first_process():
                sweep = short_path(str(folder).removesuffix(str(state.sweep.subdir)))
                show(f"  # Compare the sweep's runs, once all have ended\n  {command_line('report', sweep)}")
        except Exception as error:
            if state.mode != RunMode.MULTIRUN:
                raise
            # Hydra runs the other jobs and raises this at the end.
            write_text(folder / "error.txt", f"{error}\n")
            print(f"error: {error}", file=sys.stderr)
            raise RuntimeError(f"the job in {folder} failed: {error}") from (
                None if isinstance(error, LitMMError) else error
            )


def _read_line() -> _Line:
    config_dir, config_path = take_option("--config-dir", "-cd"), take_option("--config-path", "-cp")
    parser = get_args_parser()
    parser.prog, parser.usage = "lit-mm train", train_parser().usage
    flags = vars(parser.parse_intermixed_args())
    words = flags.pop("overrides")
    if config_path is None:
        own = users_folder(config_dir)
        overrides = overrides_of(words, own, flags["multirun"], flags["config_name"])
        flags["config_dir"] = own
    else:  # It replaces our folder, as when a run's config.yaml is used again.
        # Hydra would take a relative path from this file's folder.
        path = config_path if "://" in config_path else str(Path(config_path).expanduser().absolute())
        file = Path(path) / f"{(flags['config_name'] or 'config').removesuffix('.yaml')}.yaml"
        overrides = overrides_for_file(words, file, flags["multirun"])
        flags |= {"config_dir": config_dir, "config_path": path}
    given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value}
    written = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
    config_flags = (
        [flag for flag in written if flag.startswith("--config-")]
        if config_dir or config_path or flags["config_name"]
        else []
    )
    return _Line(words, config_flags, [*overrides, *written])


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        train_parser().print_help()
        return
    with plain_messages():
        refuse_passwords(" ".join(sys.argv))  # Before Hydra saves a sweep's overrides.
        line = _read_line()
    sys.argv[1:] = line.for_hydra

    def run_job(config: DictConfig) -> None:
        _run_job(config, line)

    store_defaults()
    with plain_hydra_errors():
        hydra.main(config_path=str(conf_folder()), config_name="config", version_base="1.3")(run_job)()
