"""Choose the fastest path that gives the plain one's results on this device, and take each training step on it."""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from lit_mm.batches.batch import Batch, Collator
from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.batches.probes import probe
from lit_mm.console import show
from lit_mm.errors import brief, warn
from lit_mm.models.compiling import PASSES_TO_RECORD, Compiler, repeated_blocks
from lit_mm.models.fast_path import FastPath, why_not_flat
from lit_mm.models.varlen import why_no_kernel
from lit_mm.pipeline.loaders import TrainLoader
from lit_mm.training.agreement import from_each_rank
from lit_mm.training.coming_batches import ComingBatches
from lit_mm.training.path_check import LOSS, path_gaps
from lit_mm.training.preference_batches import pair_entries
from lit_mm.training.sample_losses import trainable

_BATCHES_TO_REPAY_COMPILING = 300
_BATCHES_TO_REPAY_A_BUCKET = 100
"""CUDA graphs are recorded for each bucket of lengths, which takes seconds."""
_GRAPHS_BELOW = 5e11
"""A batch's tokens times a block's weights. Below this, a GPU runs a block faster than Python can launch it."""
_TOLERANCES = {32: (0.005, 0.02), 16: (0.05, 0.25)}
"""For the loss and for a gradient, by the bits that the run computes in."""
_PROBE_SIZES = ((320, 240), (200, 280))
_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class FastSteps(Callback):
    """For a `VisionLanguageModule`. `attention` is the setting `model.attention`."""

    path: FastPath
    """Chosen as training starts, or else as the first evaluation does."""

    def __init__(self, attention: str | None) -> None:
        self._attention = attention
        self._changes = ExitStack()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._trainer, self._module = trainer, pl_module
        self._on_gpu = trainer.strategy.root_device.type == "cuda"
        self._dtype = _MIXED.get(str(trainer.precision), torch.float32)

    def _path(self, **options: Any) -> FastPath:
        module = self._module
        family = module.data.pipeline.chat_format.family
        return FastPath(module.model, family, in_tower=module.features.cache is None, **options)

    def _uncompiled_path(self, speaks: bool = False) -> FastPath:
        """With flat rows, as far as the setting, the device and the model allow."""
        if self._attention != "varlen" and not (self._attention is None and self._on_gpu):
            return self._path()
        no_kernel = why_no_kernel(self._trainer.strategy.root_device, self._dtype) if self._on_gpu else None
        reason = no_kernel or why_not_flat(self._module.model, self._module.data.pipeline.chat_format.family)
        if reason and speaks:
            self._tell(f"Training without flat rows: {reason}.")
        return self._path(varlen=not no_kernel)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        uncompiled, compiles = self._uncompiled_path(speaks=True), pl_module.tuning.compile
        loader, batches = cast(TrainLoader, trainer.train_dataloader), _batches_of_the_run(trainer)
        if compiles is None:
            compiles = self._on_gpu and batches >= _BATCHES_TO_REPAY_COMPILING
        left = batches - loader.progress.batches
        if left <= 0 or not (uncompiled.uses or compiles or self._on_gpu):
            self.path = self._first_that_holds([uncompiled])
            return
        coming = ComingBatches(pl_module.data.pipeline, loader, None if math.isinf(left) else int(left))
        with _buffers_kept(pl_module.model):
            self.path = self._first_that_holds(self._with_compiled(uncompiled, coming) if compiles else [uncompiled])
            if self.path.uses:
                self._tell(f"Training with {self.path.uses}. In a trial, they gave the plain path's results.")
            self._rehearse(coming)
        if self.path.compiler:
            gc.collect()  # What the compiler has left would else stall one of the first steps for a second.

    def _with_compiled(self, uncompiled: FastPath, coming: ComingBatches) -> Iterator[FastPath]:
        """The paths to try, the fastest first."""
        self._tell("Compiling the model's blocks, which can take a minute. model.compile=false skips it.")
        if uncompiled.uses:
            graphs_up_to = self._graphs_up_to(coming) if uncompiled.flat else None
            yield self._path(varlen=True, compiler=Compiler(), graphs_up_to=graphs_up_to)
            yield uncompiled
        yield self._path(compiler=Compiler())

    def _graphs_up_to(self, coming: ComingBatches) -> int | None:
        """A graph needs its weights at fixed addresses, which FSDP's are not, and one forward pass to a step."""
        model = self._module.model
        if not self._on_gpu or isinstance(model, FSDPModule) or pair_entries(self._module.data.pipeline, "train"):
            return None
        too_short = _batches_of_the_run(self._trainer) < coming.buckets * _BATCHES_TO_REPAY_A_BUCKET
        if too_short and self._module.tuning.compile is None:
            return None
        # A frozen weight in 4 bits counts half, which suits it: unpacking it takes more launches.
        blocks = repeated_blocks(model.get_decoder())
        weights = sum(weight.numel() for block in blocks[:1] for weight in block.parameters())
        return self._module.data.options.max_length if coming.mean_tokens * weights < _GRAPHS_BELOW else None

    def _first_that_holds(self, paths: Iterable[FastPath]) -> FastPath:
        for path in (path for path in paths if path.uses):
            if not (faults := list(filter(None, from_each_rank(self._fault_of(path))))):
                return path
            if self._trainer.is_global_zero:
                warn(f"the run takes a plainer path: in a trial with {path.uses}, {faults[0]}.")
        return self._path()

    def _fault_of(self, path: FastPath) -> str | None:
        """Made-up samples serve, as those of a model that has learnt them would have gradients of mere rounding."""
        module, pipeline = self._module, self._module.data.pipeline
        template = next(
            entry for named in pipeline.entries.values() for entry in named.values()
        ).producer.setup.template
        rows = [[probe(pipeline.chat_format, [size], 1, template)] for size in _PROBE_SIZES]
        batch: Batch = Collator.of(pipeline.chat_format, multiple=8)(rows).to(module.device)
        try:
            gaps = path_gaps(module.model, module.parts, batch, path, self._trainer.precision_plugin.forward_context)
        except Exception as error:  # A kernel, a compiler or an architecture may fail in any way.
            return f"the model fails with {brief(error)}"
        of_loss, of_gradient = _TOLERANCES[torch.finfo(self._dtype).bits]
        off = (name for name, gap in gaps.items() if gap > (of_loss if name == LOSS else of_gradient))
        return next((f"{name} differs from the plain path's by {gaps[name]:.1%}" for name in off), None)

    def _rehearse(self, coming: ComingBatches) -> None:
        """Try the longest batch, so that a run that will lack memory ends now. Record the graphs of all lengths."""
        module, batches = self._module, coming.longest_of_each_bucket()
        # The first step makes the optimizer's state, and with accumulation a forward pass meets earlier gradients.
        to_come = 0 if self._trainer.optimizers[0].state else module.memory.optimizer or 0
        to_come += module.memory.gradients * (self._trainer.accumulate_grad_batches > 1)
        room = torch.empty(to_come, dtype=torch.uint8, device=module.device)
        for batch in batches if self.path.graphs_up_to else [next(batches)]:
            for _ in range(PASSES_TO_RECORD if self.path.graphs_up_to else 1):
                self._pass_without_step(batch.to(module.device))
        del room

    def _pass_without_step(self, batch: Any) -> None:
        module = self._module
        with self.path.training():
            with self._trainer.precision_plugin.forward_context():
                is_pair = isinstance(batch, PairBatch)
                losses = module.pair_losses(batch).losses if is_pair else module.sample_losses(batch)[0]
            self.on_before_backward()
            trainable(losses.sum(), module).backward()
        module.zero_grad()

    def _tell(self, line: str) -> None:
        if self._trainer.is_global_zero:
            show(line)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            trainer.optimizers[0].zero_grad()  # Lightning would hold the last step's through the forward pass.
        self._changes.enter_context(self.path.training())

    def on_before_backward(self, *_: Any) -> None:
        """A gradient that a graph has made is overwritten by the next batch, so sums need memory of their own."""
        if self._trainer.accumulate_grad_batches > 1:
            for weight in self.path.weights_in_graphs:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)

    def _choose_for_evaluation(self, trainer: Trainer, pl_module: Any) -> None:
        """Of flat rows, only the tower's serve there."""
        if not hasattr(self, "path"):
            path = self._uncompiled_path()
            self.path = self._first_that_holds([path] if path.flat_tower else [])

    on_validation_start = on_test_start = on_predict_start = _choose_for_evaluation

    def _begin_evaluating(self, *_: Any, **__: Any) -> None:
        self._changes.enter_context(self.path.evaluating())

    def _undo(self, *_: Any, **__: Any) -> None:
        self._changes.close()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_evaluating
    on_after_backward = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_exception = _undo

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.path.graphs_up_to:
            torch.compiler.reset()  # The graphs hold on to a step's memory, which the test can use.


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
