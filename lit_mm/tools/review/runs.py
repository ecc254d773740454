"""Open a run's weights and data, and gather its review: entries, curves and spikes.

Only the checkpoint is needed, so the run's folder may have moved.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_mm.errors import ConfigError, LitMMError, unknown
from lit_mm.models.detector import Detector
from lit_mm.models.recipes import processor_of
from lit_mm.pipeline.arguments import Arguments
from lit_mm.pipeline.exclusions import dataset_name
from lit_mm.pipeline.hyperparameters import foreign_classes
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.results import TROUBLES
from lit_mm.tools.review.curves import curves
from lit_mm.tools.review.entries import exclude_setting, excluded_keys, review_entry
from lit_mm.tools.review.records import Exclusions, Review
from lit_mm.tools.review.spikes import every_step, spikes
from lit_mm.training.checkpoint.record import Checkpoint, check_named_class
from lit_mm.training.checkpoint.restoring import restore, restore_detector
from lit_mm.training.run import unfinished

_NO_SCORES = ("loss", "samples", *TROUBLES)


@dataclass(frozen=True)
class OpenRun:
    folder: Path
    checkpoint: Path
    step: int
    model: Any
    pipeline: Pipeline
    detector: Detector | None = None


def _locate(run: Path) -> tuple[Path, Path]:
    """The run's folder and the checkpoint to review: `run` itself if it is one, else the best, else the last."""
    run = run.expanduser().resolve()
    if run.is_file():
        return run.parent.parent if run.parent.name == "checkpoints" else run.parent, run
    if not run.is_dir():
        raise ConfigError(f"{run} does not exist. Give the folder of a run, or one of its checkpoints.")
    folder = run.parent if run.name == "checkpoints" and not (run / "checkpoints").is_dir() else run
    for name in ("best.ckpt", "last.ckpt"):
        if (checkpoint := folder / "checkpoints" / name).is_file():
            return folder, checkpoint
    if inner := sorted(folder.glob("*/checkpoints/last.ckpt")):
        raise ConfigError(f"{folder} holds runs, and is none itself. Give one of them, such as {inner[0].parents[1]}.")
    raise ConfigError(
        f"{folder} has no checkpoints/last.ckpt. Give the folder of a training run that has saved a checkpoint."
    )


def open_run(run: Path, overrides: Sequence[str] = (), trust: bool = False, base: Sequence[str] = ()) -> OpenRun:
    """`overrides` change the stored data settings, as `data.train.cells.path=FOLDER` does for a moved dataset."""
    folder, path = _locate(run)
    checkpoint = Checkpoint.open(path)
    data: dict[str, Any] = {**checkpoint.data, "predict": {}, "run_dir": None}
    for override in overrides:
        data = _merged(data, _parsed(override))
    for name in (name for key, value in data.items() for name in foreign_classes(key, value)):
        check_named_class(name, {}, trust, "--trust")
    detector = None
    if checkpoint.classes:
        detector, model = restore_detector(checkpoint, base)
        data = detector.with_its_task(data)
    else:
        restored = restore(checkpoint, trust, base)
        model, data["processor"] = restored.model, data.get("processor") or (lambda: processor_of(restored.recipe))
    state = {**checkpoint.loader_state, "stream": None}
    try:
        pipeline = Pipeline.from_arguments(Arguments.parse(data), state)
    except LitMMError as error:
        raise type(error)(f"{error} A review takes other settings as in data.STAGE.NAME.path=PATH.") from None
    model = model.to("cuda" if torch.cuda.is_available() else "cpu")
    return OpenRun(folder, path, checkpoint.step, model, pipeline, detector)


def _parsed(override: str) -> dict[str, Any]:
    """The leading + or ++ of a training command is allowed, and not needed."""
    if not override.lstrip("+").startswith("data.") or "=" not in override:
        raise ConfigError(f"`{override}` is no setting of the data. Only data.KEY=VALUE can change a review.")
    try:
        parsed = OmegaConf.from_dotlist([override.lstrip("+").removeprefix("data.")])
    except (OmegaConfBaseException, yaml.YAMLError):
        raise ConfigError(f"cannot read `{override}`. Write data.KEY=VALUE, with VALUE as in YAML.") from None
    return cast(dict[str, Any], OmegaConf.to_container(parsed))


def _merged(stored: Any, given: Any) -> Any:
    """OmegaConf's own merge would read a `${` in a stored prompt or template as its syntax."""
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return given
    return stored | {key: _merged(stored.get(key), value) for key, value in given.items()}


def review_run(run: OpenRun, label: str | None, most_generated: int, steps: Sequence[int] = ()) -> Review:
    """Of the entry `STAGE.NAME`, or without a `label` of all val and test entries. The `steps` get their pictures."""
    entries, notes, chosen = [], list[str](), _chosen(run, label)
    found_spikes, found_curves = spikes(run.folder, run.pipeline, notes.append, steps), curves(run.folder)
    for stage, name in chosen:
        entry, own_notes = review_entry(run.model, run.pipeline, stage, name, most_generated, run.detector)
        if stage == "test" and not entry.scores and (tested := _tested_scores(run.folder, name)):
            entry = replace(entry, scores=tested)
            own_notes.append(f"{entry.label}: its scores are those of the run's own test, from metrics.json.")
        entries.append(entry)
        notes += own_notes
    return Review(
        run=run.folder.name,
        checkpoint=run.checkpoint.relative_to(run.folder).as_posix(),
        step=run.step,
        entries=tuple(entries),
        curves=found_curves,
        spikes=found_spikes,
        notes=(*_notes(run, label), *notes),
        exclusions=_exclusions(run.pipeline),
        steps=every_step(run.folder, max((curve.steps[-1] for curve in found_curves), default=0)),
    )


def _exclusions(pipeline: Pipeline) -> dict[str, Exclusions]:
    found: dict[str, Exclusions] = {}
    for dataset in (dataset for named in pipeline.datasets.values() for dataset in named.values()):
        setting = exclude_setting(dataset)
        keys = dict.fromkeys([*found.get(setting, Exclusions()).already, *excluded_keys(dataset)])
        found[setting] = Exclusions(dataset_name(dataset.config.path), tuple(keys))
    return found


def _tested_scores(folder: Path, name: str) -> dict[str, float]:
    """Those of the whole entry. Empty where the run has none that can be read."""
    try:
        stored = json.loads((folder / "metrics.json").read_bytes())
    except (OSError, ValueError):
        return {}
    own = {key.removeprefix(f"test/{name}/"): value for key, value in stored.items() if key.startswith(f"test/{name}/")}
    return {score: value for score, value in own.items() if "/" not in score and score not in _NO_SCORES}


def _chosen(run: OpenRun, label: str | None) -> list[tuple[str, str]]:
    known = {f"{stage}.{name}": (stage, name) for stage, named in run.pipeline.entries.items() for name in named}
    if label is None:
        return [(stage, name) for stage, name in known.values() if stage != "train"]
    if label.startswith("predict."):
        raise ConfigError(
            f"{label}: a predict entry has no truth to review. Its answers are in the run's predictions/."
        )
    if label not in known:
        raise unknown("entry", label, known)
    return [known[label]]


def _notes(run: OpenRun, label: str | None) -> Iterator[str]:
    if (run.folder / unfinished.FILE).exists():
        yield f"The run has not ended. These are its weights at step {run.step:,}."
    if label is not None:
        return
    if not run.pipeline.names("val") and not run.pipeline.names("test"):
        yield "The run has no val or test entry, so no samples are ranked."
    if names := run.pipeline.names("train"):
        others = f" The other train entries are {', '.join(names[1:])}." if names[1:] else ""
        yield f"To look for wrong labels, review a train entry: add --entry train.{names[0]}.{others}"
