"""Choose the fastest path that gives the plain one's results on this device, and try the longest batch on it."""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.errors import brief, warn
from lit_mm.models.fast_path import PASSES_TO_RECORD, Compiler, FastPath, repeated_blocks, why_not_flat
from lit_mm.models.varlen import why_no_kernel
from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.runtime.console import show
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.training.losses.dpo import pair_entries
from lit_mm.training.losses.sample_losses import trainable
from lit_mm.training.read_ahead import ComingBatches
from lit_mm.training.speed.path_check import LOSS, path_gaps, probe_batch

_BATCHES_TO_REPAY_COMPILING = 300
_BATCHES_TO_REPAY_A_BUCKET = 100
"""CUDA graphs are recorded for each bucket of lengths, which takes seconds."""
_GRAPHS_BELOW = 5e11
"""A batch's tokens times a block's weights. Below this, a GPU runs a block faster than Python can launch it."""
_ROOM_TO_VALIDATE = 1 / 3
"""The share of the device that CUDA graphs must leave free. They keep a step's memory through each validation."""
_TOLERANCES = {32: (0.005, 0.02), 16: (0.05, 0.25)}
"""For the loss and for a gradient, by the bits that the run computes in."""
_SIXTEEN_BITS = {"bf16": torch.bfloat16, "16": torch.float16}


class ChoosePath(Callback):
    """Sets a `VisionLanguageModule`'s `path`. `attention` is the setting `model.attention`."""

    def __init__(self, attention: str | None) -> None:
        self._attention, self._has_chosen = attention, False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._trainer, self._module, self._device = trainer, pl_module, trainer.strategy.root_device
        self._on_gpu = self._device.type == "cuda"
        self._dtype = _SIXTEEN_BITS.get(str(trainer.precision).partition("-")[0], torch.float32)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        uncompiled, compiles = self._uncompiled_path(speaks=True), pl_module.tuning.compile
        loader, batches = cast(TrainLoader, trainer.train_dataloader), _batches_of_the_run(trainer)
        if compiles is None:
            compiles = self._on_gpu and batches >= _BATCHES_TO_REPAY_COMPILING
        left = batches - loader.progress.batches
        if left <= 0 or not (uncompiled.uses or compiles or self._on_gpu):
            return
        self._coming = ComingBatches(loader, None if math.isinf(left) else int(left))
        with _buffers_kept(pl_module.model):
            self._take_the_first_that_holds(self._with_compiled(uncompiled) if compiles else [uncompiled])
            if pl_module.path.uses:
                self._tell(f"Training with {pl_module.path.uses}. In a trial, they gave the plain path's results.")
            if not pl_module.path.graphs_up_to:
                with self._room_for_the_optimizer():
                    self._pass_without_step(next(self._coming.longest_of_each_bucket()))
        if pl_module.path.compiler:
            gc.collect()  # What the compiler has left would else stall one of the first steps for a second.

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.path.graphs_up_to:
            torch.compiler.reset()  # The test can use the memory that the graphs hold.

    def _choose_for_evaluation(self, trainer: Trainer, pl_module: Any) -> None:
        """Unless training has chosen. Of the fast path, evaluation uses only the tower's flat images."""
        if not self._has_chosen:
            path = self._uncompiled_path()
            self._take_the_first_that_holds([path] if path.flat_tower else [])

    on_validation_start = on_test_start = on_predict_start = _choose_for_evaluation

    def _uncompiled_path(self, speaks: bool = False) -> FastPath:
        """With flat rows, as far as the setting, the device and the model allow."""
        module = self._module
        if self._attention != "varlen" and not (self._attention is None and self._on_gpu):
            return module.new_path()
        no_kernel = why_no_kernel(self._device, self._dtype) if self._on_gpu else None
        reason = no_kernel or why_not_flat(module.model, module.data.pipeline.chat_format.family)
        if reason and speaks:
            self._tell(f"Training without flat rows: {reason}.")
        return module.new_path(varlen=not no_kernel)

    def _with_compiled(self, uncompiled: FastPath) -> Iterator[FastPath]:
        """The paths to try, the fastest first."""
        module = self._module
        self._tell("Compiling the model's blocks, which can take a minute. model.compile=false skips it.")
        if uncompiled.flat and self._graphs_pay():
            yield module.new_path(varlen=True, compiler=Compiler(), graphs_up_to=module.data.options.row_length)
            torch.compiler.reset()  # The graphs have not held, and their memory is needed.
        if uncompiled.uses:
            yield module.new_path(varlen=True, compiler=Compiler())
            yield uncompiled
        yield module.new_path(compiler=Compiler())

    def _graphs_pay(self) -> bool:
        """A graph needs its weights at fixed addresses, which FSDP's are not, and one forward pass to a step."""
        module, coming = self._module, self._coming
        if not self._on_gpu or isinstance(module.model, FSDPModule) or pair_entries(module.data.pipeline, "train"):
            return False
        long_enough = _batches_of_the_run(self._trainer) >= coming.buckets * _BATCHES_TO_REPAY_A_BUCKET
        # A weight in 4 bits counts half, which suits it: unpacking it takes more launches.
        blocks = repeated_blocks(module.model.get_decoder())
        weights = sum(weight.numel() for block in blocks[:1] for weight in block.parameters())
        pays = bool(long_enough or module.tuning.compile) and coming.mean_tokens * weights < _GRAPHS_BELOW
        return all(from_each_rank(pays))  # The ranks must try the same paths, as they agree on each.

    def _take_the_first_that_holds(self, paths: Iterable[FastPath]) -> None:
        module, self._has_chosen = self._module, True
        for path in (path for path in paths if path.uses):
            module.path = path
            try:
                fault = self._difference() or (self._record_graphs() if path.graphs_up_to else None)
            except Exception as error:  # A kernel, a compiler or an architecture may fail in any way.
                fault = f"the model fails with {brief(error)}"
            if not (faults := list(filter(None, from_each_rank(fault)))):
                return
            module.zero_grad()
            if self._trainer.is_global_zero:
                warn(f"the run takes a plainer path: in a trial with {path.uses}, {faults[0]}.")
        module.path = module.new_path()

    def _difference(self) -> str | None:
        """On made-up samples. On those that a model has learnt, the gradients would be mere rounding."""
        module, precision = self._module, self._trainer.precision_plugin.forward_context
        batch = probe_batch(module.data.pipeline, [(320, 240), (200, 280)]).to(self._device)
        gaps = path_gaps(module.model, module.parts, batch, module.path, precision)
        of_loss, of_gradient = _TOLERANCES[torch.finfo(self._dtype).bits]
        off = (name for name, gap in gaps.items() if gap > (of_loss if name == LOSS else of_gradient))
        return next((f"{name} differs from the plain path's by {gaps[name]:.1%}" for name in off), None)

    def _record_graphs(self) -> str | None:
        """For each bucket of lengths, the longest first. Gives the reason if they cannot stay."""
        validates = self._trainer.enable_validation and self._module.data.names("val")
        with self._room_for_the_optimizer():
            for batch in self._coming.longest_of_each_bucket():
                for _ in range(PASSES_TO_RECORD):
                    self._pass_without_step(batch)
                torch.cuda.empty_cache()
                free, total = torch.cuda.mem_get_info(self._device)
                if validates and free < _ROOM_TO_VALIDATE * total:
                    return "the graphs leave too little memory to validate"
        return None

    @contextmanager
    def _room_for_the_optimizer(self) -> Iterator[None]:
        """The first step makes its state. With accumulation, a forward pass also meets earlier gradients."""
        memory, trainer = self._module.memory, self._trainer
        to_come = 0 if trainer.optimizers[0].state else memory.optimizer or 0
        to_come += memory.gradients * (trainer.accumulate_grad_batches > 1)
        room = torch.empty(to_come, dtype=torch.uint8, device=self._device)
        yield
        del room

    def _pass_without_step(self, batch: Any) -> None:
        module, batch = self._module, batch.to(self._device)
        with module.path.forward_pass(), self._trainer.precision_plugin.forward_context():
            losses = (
                module.pair_losses(batch).losses if isinstance(batch, PairBatch) else module.sample_losses(batch)[0]
            )
        module.backward(trainable(losses.sum(), module))
        module.zero_grad()

    def _tell(self, line: str) -> None:
        if self._trainer.is_global_zero:
            show(line)


def _batches_of_the_run(trainer: Trainer) -> float:
    """With those before a resume, so that a resumed run computes as it began."""
    steps = trainer.estimated_stepping_batches
    return math.inf if steps < 0 else steps * trainer.accumulate_grad_batches


@contextmanager
def _buffers_kept(model: torch.nn.Module) -> Iterator[None]:
    """A trial must not move batch statistics."""
    values = [buffer.clone() for buffer in model.buffers()]
    yield
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)
