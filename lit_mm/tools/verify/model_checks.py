"""Checks of what the model does with a batch. Each returns what it measured, or raises `Failed`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lit_mm.batches.batch import Batch, Collator, Encoded
from lit_mm.batches.isolation import packing_gaps
from lit_mm.batches.probes import probe
from lit_mm.errors import some_of
from lit_mm.families.small_copy import gap, recording, states_of
from lit_mm.models.adapters import quantize
from lit_mm.models.fast_path import Compiler, FastPath, why_not_flat
from lit_mm.models.options import PARTS
from lit_mm.models.tuning import freeze_idle_weights
from lit_mm.models.weight_types import hold_weights
from lit_mm.tools.verify.examples import ONE_IMAGE, SEVERAL_TURNS, TEXT_ONLY
from lit_mm.tools.verify.trial import Failed, Refused, Skipped, Trial, require_same
from lit_mm.training.losses.sample_losses import SampleLosses
from lit_mm.training.speed.path_check import path_gaps

_NEW_TOKENS = 3
_ONLY_ON_A_GPU = "its kernels keep samples apart on a GPU only, where a run tries them before it trains"


def causal(trial: Trial) -> str:
    """Change an answer from its first token on, and its last token alone. Nothing before the change may move."""
    gaps: dict[str, float] = {}
    for example, sample in trial.samples.items():
        if example not in (ONE_IMAGE, SEVERAL_TURNS):
            continue
        counted = sample.tokens.supervised
        starts = np.flatnonzero(counted & ~np.roll(counted, 1))
        for start in (*starts, np.flatnonzero(counted)[-1]):
            changed = states_of(trial.model, trial.alone(_answered_otherwise(trial, sample, start)).model_inputs())[0]
            off = gap(changed[:start], trial.states_alone[example][:start])
            gaps[example.name] = max(off, gaps.get(example.name, 0.0))
    return require_same(gaps, "another answer changes the tokens before it")


def _answered_otherwise(trial: Trial, sample: Encoded, start: int) -> Encoded:
    first, second = (trial.chat_format.vocabulary.encode(word)[0][-1] for word in ("yes", "no"))
    tokens = sample.tokens
    later = tokens.supervised & (np.arange(len(tokens.ids)) >= start)
    ids = np.where(later, np.where(tokens.ids == first, second, first), tokens.ids)
    return replace(sample, tokens=replace(tokens, ids=ids))


def batched(trial: Trial) -> str:
    rows = states_of(trial.model, trial.batch(trial.samples.values()).model_inputs())
    gaps = {
        example.name: gap(row[: len(alone)], alone)
        for (example, alone), row in zip(trial.states_alone.items(), rows, strict=True)
    }
    return require_same(gaps, "the other rows change the output")


def packed(trial: Trial) -> str:
    if trial.family.cannot_pack:
        raise Refused(trial.family.cannot_pack)
    if not trial.family.packs_on_cpu:
        raise Skipped(_ONLY_ON_A_GPU)
    gaps = packing_gaps(trial.model, trial.chat_format, list(trial.samples.values()))
    names = (example.name for example in trial.samples)
    return require_same(dict(zip(names, gaps, strict=True)), "sharing a row changes the output")


def _on_a_rank(trial: Trial, sample: Encoded) -> Batch:
    """As one of several ranks gets it: with a stand-in image if it has none of its own."""
    batch: Batch = trial.producer.collate([[sample]], (), ranks=2)
    return batch


def stand_in(trial: Trial) -> str:
    with torch.no_grad():
        filler = _on_a_rank(trial, trial.producer.filler())
        if not SampleLosses(trial.model)(trial.model, filler)[0].isfinite().all():
            raise Failed("a filler batch has no finite loss")
    if TEXT_ONLY not in trial.samples:
        return "a filler has a finite loss, and text alone is refused"
    batch, alone = _on_a_rank(trial, trial.samples[TEXT_ONLY]), trial.states_alone[TEXT_ONLY]
    if batch.loss_terms() != trial.alone(trial.samples[TEXT_ONLY]).loss_terms():
        raise Failed("the stand-in image carries a loss")
    gaps = {TEXT_ONLY.name: gap(states_of(trial.model, batch.model_inputs())[0, : len(alone)], alone)}
    return require_same(gaps, "the stand-in image changes the output")


def generation(trial: Trial) -> str:
    """The model is made to write the true answers, so each step can be compared with training as well."""
    together, with_single, with_training = _generated(trial, list(trial.samples.values())), {}, {}
    for (example, sample), in_batch in zip(trial.samples.items(), together, strict=True):
        (single,), start = _generated(trial, [sample]), sample.tokens.answer_start - 1
        with_single[example.name] = gap(in_batch, single)
        with_training[example.name] = gap(single, trial.states_alone[example][start : start + _NEW_TOKENS])
    measured = require_same(with_single, "the other rows change what is generated")
    require_same(with_training, "the output in generation differs from that in training")
    return measured


def _generated(trial: Trial, samples: Sequence[Encoded]) -> Tensor:
    """(rows, new tokens, width)."""
    inputs = trial.batch(samples).generation_inputs()

    def true_token(row: int, so_far: Tensor) -> list[int]:
        tokens = samples[row].tokens
        return [int(tokens.ids[tokens.answer_start + len(so_far) - inputs["input_ids"].shape[1]])]

    with recording(trial.model) as steps:
        trial.model.generate(
            **inputs,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            prefix_allowed_tokens_fn=true_token,
            eos_token_id=trial.chat_format.stop_ids() or None,
            pad_token_id=trial.chat_format.pad_id,
        )
    return torch.stack([step[:, -1] for step in steps], dim=1)


def fast_path(trial: Trial) -> str:
    """Compare its loss and gradients, also on packed rows if the run has them. `model.compile=true` adds compiling."""
    model, family, samples = trial.tuned_model, trial.family, list(trial.samples.values())
    if not (family.packs_on_cpu or family.cannot_pack):
        raise Skipped(_ONLY_ON_A_GPU)
    path = FastPath(model, family, varlen=True, compiler=Compiler() if trial.tuning.compile else None)
    if not path.uses:
        raise Skipped(f"no flat rows: {why_not_flat(model, family)}")
    batches = {"padded": trial.batch(samples)}
    if trial.packs and not family.cannot_pack:
        batches["packed"] = Collator.of(trial.chat_format, multiple=8)([samples[:-1], samples[-1:]], packed=True)
    try:
        found = {rows: path_gaps(model, family.weight_parts, batch, path) for rows, batch in batches.items()}
    except NotImplementedError as lack:  # A run meets it in its trial, and goes without.
        raise Skipped(f"no flat rows: {lack}") from None
    gaps = {f"{what} of {rows} rows": off for rows, own in found.items() for what, off in own.items()}
    return f"{path.uses}: {require_same(gaps, 'the fast path changes it')}"


def gradients(trial: Trial) -> str:
    """On several ranks, each weight that trains needs a gradient from every batch."""
    model, tuning, parts = trial.tuned_model, trial.tuning, trial.family.weight_parts
    # As a run on several devices does.
    idle = freeze_idle_weights(model, trial.alone(probe(trial.chat_format, [(320, 240)], max_tiles=1)).model_inputs())
    names = dict(model.named_parameters())
    never_run = [*idle, *(name for name in names if parts.of(name) == "unused")]
    training = [name for name, weight in names.items() if weight.requires_grad]
    learning: set[str] = set()
    for example, sample in trial.samples.items():
        found = _gradients(model, _on_a_rank(trial, sample), [*training, *never_run])
        if lacking := [name for name in training if name not in found or not found[name].isfinite().all()]:
            raise Failed(f"{example.name}: no finite gradient for {some_of(lacking, 1)}")
        if used := [name for name in never_run if name in found]:
            raise Failed(f"{example.name}: the loss depends on {some_of(used, 1)}, which is frozen as unused")
        learning |= {parts.of(name) for name, gradient in found.items() if gradient.any()}
    present = set(map(parts.of, names))
    for part in PARTS:
        if part in present - learning and (part not in tuning.freeze or (part == "language" and tuning.lora_rank)):
            raise Failed(f"no weight of the {part} part gets a gradient")
    measured = f"{len(training)} tensors" + (f"; frozen, as they never run: {some_of(idle, 1)}" if idle else "")
    if tuning.frozen_type != torch.float32 or tuning.quantize:
        measured += f"; {_in_the_runs_types(trial, training)}"
    return measured


def _in_the_runs_types(trial: Trial, training: Sequence[str]) -> str:
    """The other checks need float32 to tell a fault from rounding. This one holds the weights as the run does."""
    model, dtype, batch = trial.model, trial.tuning.frozen_type, trial.batch(trial.samples.values())
    types = " and ".join(filter(None, (trial.tuning.dtype, trial.tuning.quantize)))
    with torch.no_grad():
        exact = SampleLosses(model.eval())(model, batch)[0].sum()
        hold_weights(model, dtype)
        if trial.tuning.quantize:
            quantize(model, dtype, model.device)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = SampleLosses(model)(model, batch)[0].sum()
        model.generate(**batch.generation_inputs(model.dtype), max_new_tokens=2, pad_token_id=batch.pad_id)
    model.train()
    found = torch.autograd.grad(loss, [model.get_parameter(name) for name in training], allow_unused=True)
    if not all(value.isfinite().all() for value in (loss, *found) if value is not None):
        raise Failed(f"in {types}, the loss or a gradient is not finite. Set model.dtype=float32")
    return f"in {types} the loss moves by {abs(loss.item() / exact.item() - 1):.1%}"


def _gradients(model: torch.nn.Module, batch: Batch, names: Sequence[str]) -> dict[str, Tensor]:
    """Of those of the named weights on which the loss depends, frozen or not."""
    weights = [model.get_parameter(name) for name in names]
    frozen = [weight.requires_grad_(True) for weight in weights if not weight.requires_grad]
    try:
        loss = SampleLosses(model)(model, batch)[0].sum()
        found = torch.autograd.grad(loss, weights, allow_unused=True) if loss.requires_grad else ()
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
    return {name: gradient for name, gradient in zip(names, found, strict=False) if gradient is not None}
