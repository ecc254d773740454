"""A validation, test or prediction in the folder of a training run, whose results it adds to and never replaces."""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lit_mm.errors import ConfigError
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import short_path, show
from lit_mm.training.config.resolving import resolve
from lit_mm.training.config.settings import STAGE_OF_MODE, Request, Settings
from lit_mm.training.run.folder import next_earlier
from lit_mm.training.run.preparing import checked_model, prepared_data
from lit_mm.training.run.unfinished import is_config_of

_ENDINGS = (".jsonl", ".coco.json", ".coco_truth.json")
"""Of an entry's files in `predictions/`."""


def is_meant(given: Settings) -> bool:
    return not given.trains and any(Path(given.run_dir).glob("checkpoints/*.ckpt"))


def config_file(settings: Settings) -> Path:
    """The training's own config.yaml stays."""
    return Path(settings.run_dir) / f"config.{settings.mode}.yaml"


def begin(request: Request) -> Settings:
    """Resolve the settings, and move aside the results that this run would replace, and those of other weights."""
    folder, settings = Path(request.settings.run_dir), resolve(request)
    if not (settings.ckpt and settings.origin and Path(settings.ckpt).parent.samefile(folder / "checkpoints")):
        raise ConfigError(
            f"{short_path(folder)} holds a training run, and only the results of its own checkpoints. "
            f"Give one of them as ckpt, or another run_dir, such as {short_path(folder / settings.mode)}."
        )
    stage, metrics = STAGE_OF_MODE[settings.mode], folder / "metrics.json"
    answers = folder / "predictions" / ("val" if stage == "val" else "")
    scores = json.loads(metrics.read_text(encoding="utf-8")) if metrics.is_file() else {}
    scored = {key.split("/")[1] for key in scores if key.startswith(f"{stage}/") and key.count("/") > 1}
    coming = set(prepared_data(settings, checked_model(settings)[0]).names(stage))
    answered = {name for name in coming if (answers / f"{name}.jsonl").is_file()}
    names = {name for name in scored | answered if _step_of(answers / f"{name}.jsonl") != settings.origin.step}
    if not is_config_of(config_file(settings), settings):
        names |= answered
    if names:
        # Test and predict entries share one folder of answers.
        is_of_tests = stage == "test" or any(key.startswith(f"test/{name}/") for key in scores for name in names)
        stages = ["val"] if stage == "val" else ["test", "predict"] if is_of_tests else ["predict"]
        _move_aside(folder, answers, names, scores, stages)
    return settings


def _step_of(answers: Path) -> int | None:
    """Within a run, the step says which weights gave these answers."""
    with suppress(OSError, ValueError), open(answers, encoding="utf-8") as lines:
        return json.loads(lines.readline()).get("step")
    return None


def _move_aside(
    folder: Path, answers: Path, names: Collection[str], scores: dict[str, float], stages: Collection[str]
) -> None:
    """Move the named entries' scores and answers. Each step leaves a state that the next start takes up."""
    aside = next_earlier(folder)
    gone = [key for key in scores if key.split("/")[0] in stages and key.split("/")[1] in (*names, "loss")]
    write_text(aside / "metrics.json", _as_json({key: scores[key] for key in gone}))
    configs = [folder / f"config.{mode}.yaml" for mode, stage in STAGE_OF_MODE.items() if stage in stages]
    files = [answers / f"{name}{ending}" for name in names for ending in _ENDINGS]
    for file in filter(Path.is_file, (*configs, *files)):
        target = aside / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)
    write_text(folder / "metrics.json", _as_json({key: scores[key] for key in scores if key not in gone}))
    show(f"{folder} held other results for {', '.join(sorted(names))}. They are now in {aside}")


def _as_json(scores: dict[str, float]) -> str:
    return json.dumps(scores, indent=1, ensure_ascii=False) + "\n"
