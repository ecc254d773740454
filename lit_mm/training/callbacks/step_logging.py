"""Keep a run's step log, without making a step wait for its device."""

from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.training import step_log
from lit_mm.training.callbacks.progress import logging_interval
from lit_mm.training.step_log import Logged, LoggedPlace, LoggedScores, LoggedStep

_STEPS_BETWEEN_PLACES = 200
"""To replay a packed step, the steps since the latest logged place have to be planned again."""


@dataclass(frozen=True, slots=True)
class _OnDevice:
    """One rank's batch."""

    step: int
    number: int
    rows: list[list[str]]
    summed_losses: Tensor
    terms: Tensor


class LogSteps(Callback):
    """For a `VisionLanguageModule`. Losses stay on the device until the run logs, validates or saves anyway."""

    def __init__(self, run_folder: Path, resumed: str | None) -> None:
        self._folder = run_folder
        checkpoints = Path(resumed).resolve().parent if resumed else None
        self._earlier_folder = checkpoints.parent if checkpoints and checkpoints.name == "checkpoints" else None
        self._begun = False
        self._unwritten: list[_OnDevice] = []
        self._step = self._step_of_place = 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._step = trainer.global_step
        self._write(trainer, [self._place(trainer)])

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        number = _loader(trainer).progress.batches - 1
        self._unwritten.append(_OnDevice(self._step + 1, number, batch.keys, *pl_module.batch_losses))
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if self._step % logging_interval(trainer) == 0:
            records = self._finished_steps()
            if pl_module.data.options.packing and self._step - self._step_of_place >= _STEPS_BETWEEN_PLACES:
                records.append(self._place(trainer))
            self._write(trainer, records)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            scores = {name: value for name, value in pl_module.results.items() if name.startswith("val/")}
            self._write(trainer, [*self._finished_steps(), LoggedScores(trainer.global_step, scores)])

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A resume from this checkpoint must find all of its steps."""
        self._write(trainer, self._finished_steps(), durable=True)

    def _place(self, trainer: Trainer) -> LoggedPlace:
        self._step_of_place = self._step
        return LoggedPlace(self._step, _loader(trainer).state_dict())

    def _finished_steps(self) -> list[Logged]:
        """Of all ranks, which must call this together."""
        finished = [batch for batch in self._unwritten if batch.step <= self._step]
        self._unwritten = self._unwritten[len(finished) :]
        if not finished:
            return []
        parts = [part for of_ranks in zip(*from_each_rank(_on_host(finished)), strict=True) for part in of_ranks]
        return [_joined(list(own)) for _, own in groupby(parts, lambda part: part.step)]

    def _write(self, trainer: Trainer, records: list[Logged], durable: bool = False) -> None:
        if not trainer.is_global_zero:
            return
        if not self._begun:
            step_log.begin(self._folder, trainer.global_step, self._earlier_folder)
            self._begun = True
        step_log.append(self._folder, records, durable=durable)


def _loader(trainer: Trainer) -> TrainLoader:
    return cast(TrainLoader, trainer.train_dataloader)


def _on_host(batches: list[_OnDevice]) -> list[LoggedStep]:
    """Each batch as a part of its step."""
    summed, terms = torch.cat([batch.summed_losses for batch in batches]), torch.cat([batch.terms for batch in batches])
    losses, counts = iter((summed / terms.clamp(min=1)).tolist()), map(int, terms.tolist())
    return [
        LoggedStep(
            batch.step,
            range(batch.number, batch.number + 1),
            batch.rows,
            list(islice(losses, len(batch.terms))),
            list(islice(counts, len(batch.terms))),
        )
        for batch in batches
    ]


def _joined(parts: list[LoggedStep]) -> LoggedStep:
    return LoggedStep(
        parts[0].step,
        range(parts[0].batches.start, parts[-1].batches.stop),
        [row for part in parts for row in part.rows],
        [loss for part in parts for loss in part.losses],
        [count for part in parts for count in part.terms],
    )
