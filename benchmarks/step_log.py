"""What the step log costs a run of the demo, and how many spikes are found in that run, whose labels are all right."""

import contextlib
import io
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from lit_mm.cli import main as lit_mm
from lit_mm.datamodule import MultimodalDataModule
from lit_mm.tools.review.spikes import spikes
from lit_mm.training import step_log
from lit_mm.training.callbacks.step_logging import LogSteps

HOOKS = ("on_train_start", "on_train_batch_end", "on_validation_end", "on_save_checkpoint")


def timed(hook: Any, seconds: list[float]) -> Any:
    def call(*arguments: Any) -> None:
        started = time.thread_time()
        hook(*arguments)
        seconds.append(time.thread_time() - started)

    return call


def main(data: Path, scratch: Path) -> None:
    run, seconds, started = scratch / "run", list[float](), time.thread_time()
    line = ["lit-mm", "train", f"run_dir={run}", "threads=1", "trainer.enable_progress_bar=false"]
    with (
        mock.patch.multiple(LogSteps, **{name: timed(getattr(LogSteps, name), seconds) for name in HOOKS}),
        mock.patch.object(sys, "argv", line),
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")),
    ):
        lit_mm()
    whole = time.thread_time() - started
    steps = [record for record in step_log.read(run) if isinstance(record, step_log.LoggedStep)]
    samples, size = sum(len(step.keys) for step in steps), (run / step_log.FILE).stat().st_size
    print(f"{len(steps):,} steps, {samples:,} samples: {size:,} bytes, {size / samples:.1f} a sample")
    print(f"{1e6 * sum(seconds) / len(steps):.0f} µs of CPU a step, {sum(seconds) / whole:.2%} of {whole:.0f} s")
    pipeline = MultimodalDataModule.load_from_checkpoint(run / "checkpoints/last.ckpt", processor="tiny").pipeline
    started = time.thread_time()
    found = spikes(run, pipeline)
    print(f"{len(found)} spikes, found and replayed in {time.thread_time() - started:.1f} s")
    for spike in found:
        print(f"  step {spike.step}: {spike.loss:.2f} against {spike.usual:.2f}, worst {spike.samples[0].key}")
