"""`lit-mm train` and `python train.py`. Hydra only composes the config; `training.launch` does the work."""

import contextlib
import sys
from pathlib import Path

import hydra
from hydra._internal.utils import get_args_parser
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lit_mm.cache import write_text
from lit_mm.cli import heavy_imports, plain_messages, take_option
from lit_mm.cli.settings import (
    conf_folder,
    overrides_for_file,
    overrides_of,
    plain_hydra_errors,
    resolved,
    store_defaults,
    users_folder,
)
from lit_mm.errors import LitMMError
from lit_mm.sources.storage.remote import refuse_passwords


def _folder(config: DictConfig, state: HydraConf) -> Path:
    """A resume goes on in its run's own folder, where the best checkpoint so far is, unless it is given another."""
    folder, last = Path(state.runtime.output_dir).absolute(), Path(config.ckpt or "").absolute()
    chosen = state.mode == RunMode.MULTIRUN or any(
        "run_dir=" in item or "hydra.run.dir=" in item for item in (*state.overrides.task, *state.overrides.hydra)
    )
    if chosen or config.mode != "fit" or last.name != "last.ckpt" or not (last.parent.parent / "config.yaml").is_file():
        return folder
    with contextlib.suppress(OSError):
        folder.rmdir()
    return last.parent.parent


def _choices(state: HydraConf) -> dict[str, str]:
    """Empty for a saved config.yaml, which has no groups."""
    chosen = state.runtime.choices.items()
    return {group: name for group, name in chosen if isinstance(name, str) and not group.startswith("hydra/")}


def _run_job(config: DictConfig) -> None:
    state = HydraConfig.get()
    folder = _folder(config, state)
    with plain_messages():
        with heavy_imports():
            from lit_mm.training.launch import launch

        try:
            settings = resolved(config)
            settings["run_dir"] = str(folder)
            settings["choices"] = _choices(state) or settings.get("choices", {})
            launch(settings, rank_module="lit_mm.cli.rank")
        except Exception as error:
            if state.mode != RunMode.MULTIRUN:
                raise
            # Hydra runs the other jobs and raises this at the end.
            write_text(folder / "error.txt", f"{error}\n")
            print(f"error: {error}", file=sys.stderr)
            raise RuntimeError(f"the job in {folder} failed: {error}") from (
                None if isinstance(error, LitMMError) else error
            )


def _hydra_arguments() -> list[str]:
    """The command line with its short forms written out, and its overrides in the unbroken row that Hydra needs."""
    config_dir, config_path = take_option("--config-dir", "-cd"), take_option("--config-path", "-cp")
    flags = vars(get_args_parser().parse_intermixed_args())
    words = flags.pop("overrides")
    if config_path is None:
        own = users_folder(config_dir)
        overrides = overrides_of(words, own, flags["multirun"])
        flags["config_dir"] = own
    else:  # It replaces our folder, as when a run's config.yaml is used again.
        # Hydra would take a relative path from this file's folder.
        path = config_path if "://" in config_path else str(Path(config_path).expanduser().absolute())
        file = Path(path) / f"{(flags['config_name'] or 'config').removesuffix('.yaml')}.yaml"
        overrides = overrides_for_file(words, file, flags["multirun"])
        flags |= {"config_dir": config_dir, "config_path": path}
    given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value}
    return [*overrides, *(flag if value is True else f"{flag}={value}" for flag, value in given.items())]


def main() -> None:
    with plain_messages():
        refuse_passwords(" ".join(sys.argv))  # Before Hydra saves a sweep's overrides.
        sys.argv[1:] = _hydra_arguments()
    store_defaults()
    with plain_hydra_errors():
        hydra.main(config_path=str(conf_folder()), config_name="config", version_base="1.3")(_run_job)()
