"""Checks of what a batch holds. Each returns what it measured, or raises `Failed`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_mm.batches.batch import IGNORE, Batch
from lit_mm.families.generic import Generic
from lit_mm.families.small_copy import TOLERANCE, gap, states_of
from lit_mm.tools.verify.examples import BOX, BOX_IMAGE_SIZE, ONE_IMAGE, tokenizer_ids
from lit_mm.tools.verify.trial import Failed, Skipped, Trial
from lit_mm.training.losses.sample_losses import SampleLosses
from lit_mm.vision.decoding import Pixels

_MEAN_LEVELS, _EXACT_LEVELS = 2.0, 1.01
"""Of 255: how far pixels may be from the processor's on average, and under `exact_pixels` at most."""
_BOX_SHARE = 0.015
"""Of the image's side: how far a box may be off, beyond a pixel of rounding."""


def _compared(trial: Trial) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each example's name, our inputs, and the processor's."""
    if trial.family.processor is None:
        raise Skipped("the model has no processor")
    for example, theirs in trial.references.items():
        yield example.name, trial.alone(trial.uncapped[example]).model_inputs(), theirs


def ids(trial: Trial) -> str:
    if trial.family.processor is None:
        pairs = [
            (example.name, torch.from_numpy(sample.tokens.ids), tokenizer_ids(trial.chat_format, example))
            for example, sample in trial.uncapped.items()
        ]
        image = trial.chat_format.image_id
        pairs = [(name, ours[ours != image], theirs[theirs != image]) for name, ours, theirs in pairs]
    else:
        pairs = [(name, ours["input_ids"][0], theirs["input_ids"][0]) for name, ours, theirs in _compared(trial)]
    for name, ours, theirs in pairs:
        if ours.tolist() != theirs.tolist():
            shared = min(len(ours), len(theirs))
            at = int((ours[:shared] == theirs[:shared]).cumprod(0).sum())
            got, wanted = (trial.family.text_of(row[at : at + 3].tolist()) for row in (ours, theirs))
            raise Failed(f"{name}: {len(ours)} tokens for {len(theirs)}, and at {at} {got!r} for {wanted!r}")
    return f"{sum(len(ours) for _, ours, _ in pairs):,} tokens" + ", without max_tiles" * bool(trial.cap)


def labels(trial: Trial) -> str:
    endings = trial.chat_format.encoder().endings
    for example, sample in trial.samples.items():
        inputs = trial.alone(sample).model_inputs()
        given = inputs["labels"][0]
        if not torch.equal(given[given != IGNORE], inputs["input_ids"][0][given != IGNORE]):
            raise Failed(f"{example.name}: a label is not the token in its place")
        runs = [list(run) for counted, run in groupby(given.tolist(), lambda label: label != IGNORE) if counted]
        texts = [trial.family.text_of(run).strip() for run in runs]
        if len(texts) != len(example.answers) or not all(
            text.startswith(answer) and text.removeprefix(answer).strip() in (endings.last, endings.earlier)
            for text, answer in zip(texts, example.answers, strict=True)
        ):
            raise Failed(f"{example.name}: the loss is on {texts}, and not on {example.answers} with their end tokens")
    batch = trial.alone(trial.samples[ONE_IMAGE])
    with torch.no_grad():
        total, count = SampleLosses(trial.model)(trial.model, batch)
        own, expected = float(trial.model(**batch.model_inputs()).loss), float(total / count)
    if not abs(own - expected) <= 10 * TOLERANCE * expected:  # A mixture of experts may add a small term.
        raise Failed(f"the model's own loss is {own:.3f}, and that of the answer's tokens {expected:.3f}")
    return f"each with {endings.last!r}"


def _pixel_names(inputs: dict[str, Any]) -> list[str]:
    return [name for name, value in inputs.items() if torch.is_tensor(value) and _holds_pixels(name, value)]


def _holds_pixels(name: str, value: Tensor) -> bool:
    return value.is_floating_point() and ("pixel_values" in name or "patches" in name)


def _filled(values: Tensor, other: Tensor) -> Tensor:
    """Where `values` are no padding. Only tensors of different sizes can differ in their padding."""
    if values.numel() == other.numel():
        return torch.ones_like(values, dtype=torch.bool)
    return values.ne(0).any(dim=-1, keepdim=True).expand_as(values)


def pixels(trial: Trial) -> str:
    exact, worst = trial.pipeline.options.exact_pixels, 0.0
    for name, ours, theirs in _compared(trial):
        for key in _pixel_names(theirs):
            if key not in ours:
                raise Failed(f"{name}: the batch has no {key}")
            got, wanted = ours[key][_filled(ours[key], theirs[key])], theirs[key][_filled(theirs[key], ours[key])]
            if got.shape != wanted.shape:
                raise Failed(f"{name}: {key} has the shape {tuple(ours[key].shape)}, not {tuple(theirs[key].shape)}")
            levels = (got - wanted).abs() * 255 * max(trial.family.layout.std)
            off = float(levels.max() if exact else levels.mean())
            if not off <= (_EXACT_LEVELS if exact else _MEAN_LEVELS):
                raise Failed(f"{name}: {key} is off by {off:.1f} of 255 levels")
            worst = max(worst, off)
    return f"within {worst:.2f} of 255 levels" + " on average" * (not exact)


def other_inputs(trial: Trial) -> str:
    """Inputs may take another form than the processor's, if the model's output is the same."""
    other_form: set[str] = set()
    for name, ours, theirs in _compared(trial):
        if ours["input_ids"].shape != theirs["input_ids"].shape:
            raise Skipped("the ids differ")
        names = {*ours, *theirs} - {"input_ids", "labels", *_pixel_names(theirs)}
        differing = sorted(key for key in names if not np.array_equal(ours.get(key, np.nan), theirs.get(key, np.nan)))
        differing += [key for key in _pixel_names(theirs) if ours[key].shape != theirs[key].shape]
        if not differing:
            continue
        with_our_pixels = {
            key: theirs[key].masked_scatter(_filled(theirs[key], ours[key]), ours[key][_filled(ours[key], theirs[key])])
            for key in _pixel_names(theirs)
        }
        expected = states_of(trial.light_model, theirs | with_our_pixels | {"input_ids": ours["input_ids"]})
        off = gap(states_of(trial.light_model, ours), expected)
        if off > TOLERANCE:
            raise Failed(f"{name}: the difference in {', '.join(differing)} changes the output by {off:.1%}")
        other_form.update(differing)
    return f"the same output, with another form of {', '.join(sorted(other_form))}" if other_form else "equal"


def box(trial: Trial) -> str:
    if isinstance(trial.family, Generic) and (change := trial.family.change_of_frame):
        raise Failed(f"the processor {change} images, and boxes are written for the image before that")
    entry = trial.pipeline.entry("box", "test")
    sample = entry.producer.render(entry.producer.plan(entry.dataset.visit(0)))
    batch = trial.alone(sample)
    (said,) = trial.pipeline.decode(batch, batch.input_ids[:, sample.tokens.answer_start :])
    canvas = _seen(batch)
    size = canvas.shape[1], canvas.shape[0]
    rows, columns = np.nonzero(canvas[..., 0].astype(int) - canvas[..., 1] > 127)
    if not len(rows):
        raise Failed("the model's input does not show the box")
    painted = (int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1)
    written = [shape for _, shape in trial.chat_format.codec.parse(said.text, size)[0]]
    if len(written) != 1 or not _is_near(written[0], painted, size):
        raise Failed(f"the answer is {said.text!r}, and the model sees the box at {painted} of {size[0]}×{size[1]}")
    if not _is_near(said.objects[0].box or (), BOX, BOX_IMAGE_SIZE):
        raise Failed(f"the box {BOX} is read back as {tuple(map(round, said.objects[0].box or ()))}")
    return said.text


def _is_near(found: tuple[float, ...], true: tuple[int, ...], size: tuple[int, int]) -> bool:
    return bool((np.abs(np.subtract(found, true)) <= 1 + _BOX_SHARE * np.tile(size, 2)).all())


def _seen(batch: Batch) -> Pixels:
    """The batch's one image. Where the model gets it in one piece, it is taken from that very input."""
    values, layout = batch.model_inputs().get("pixel_values"), batch.layout
    if values is not None and values.ndim > 3 and values.shape[-3] == values.shape[:-2].numel() == 3:
        planes = values.reshape(values.shape[-3:]).permute(1, 2, 0).numpy()
        return np.asarray(255 * (planes * layout.std + layout.mean)).clip(0, 255).astype(np.uint8)
    assert batch.images is not None
    tiles, (tiling,) = layout.unstack(batch.images, batch.tilings), batch.tilings
    grid = np.vstack([np.hstack(tiles[row * tiling.columns :][: tiling.columns]) for row in range(tiling.rows)])
    return grid[tiling.canvas_in_grid]
