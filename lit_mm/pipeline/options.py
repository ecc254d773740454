"""The options that hold for all entries: their limits, their defaults and their meanings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lit_mm.errors import ConfigError
from lit_mm.runtime.setting_rules import FORM, INCIDENTAL, SCORED_AS_TRAINED, SPEED, TRAINING, setting
from lit_mm.runtime.validation import Count, Flag, Positive, Share, Whole, checked
from lit_mm.text.codecs import Codec


@dataclass(frozen=True, kw_only=True)
@checked
class Options:
    """The keyword arguments of the DataModule that are plain settings, which are also the keys under `data`."""

    batch_size: Count = 4
    """Rows per device. A row is one sample, or several under `packing`."""
    eval_batch_size: Count | None = None
    """Rows per device outside training. Default: `batch_size`; on a GPU, `lit-mm train` takes as many as fit."""
    num_workers: Whole | None = setting(None, SPEED)
    """The processes that make each loader's batches, on each rank. They change no batch. Default: one for each CPU that
    this rank has to spare, up to 8."""
    max_length: Count | None = None
    """The most tokens of a training sample, image tokens included, and those of a packed row. A longer sample is bad.
    Evaluation cuts nothing. Default: the family's own, with packed rows of 2,048."""
    truncate: Flag = setting(False, TRAINING)
    """Cut a training sample that is longer than `max_length`, and train on what is left."""
    packing: Flag | None = setting(False, TRAINING)
    """Put several training samples in each row."""
    seed: Whole = 0
    """Decides order, prompts and augmentation in training. Evaluation does not use it."""
    family: str | Sequence[str] | None = setting(None, FORM)
    """The name or dotted path of the family that prepares the images. Of a list, the one for the processor's class
    is taken, and else the last. Default: the model's own."""
    template: str | None = setting(None, FORM)
    """The chat template: `plain`, `vicuna_v1.1`, `llama2`, `llama3`, `mistral`, `chatml`, or a Jinja file. Default: the
    model's own."""
    codec: str | Mapping[str, Any] | Codec | type[Codec] | None = setting(None, FORM)
    """How boxes and points are written. Default: the form that the model was trained on."""
    prompts: str | os.PathLike | None = None
    """A YAML or JSON file of prompt lists by task. Default: the built-in lists."""
    own_prompts: Flag = setting(True, FORM)
    """Ask the model as its makers do: in their words where a task's `prompts` are not set, and with all that its
    template adds to a generation prompt."""
    max_tiles: Count | None = setting(None, SCORED_AS_TRAINED)
    """The most tiles in an image's grid; a thumbnail comes on top. Default: the model's own limit."""
    image_tokens: Count | None = setting(None, SCORED_AS_TRAINED)
    """The tokens that a sample's images and clips share, in every stage. Default: the family's own, and at most three
    quarters of `max_length`."""
    max_row_tiles: Count | None = setting(None, TRAINING)
    """With packing, the most tiles in a row."""
    video: Literal["frames", "native"] | None = setting(None, FORM)
    """A video goes in as `frames`, which are images, or in the model's `native` form. Default: that, if it has one."""
    exact_pixels: Flag | None = None
    """Resize with the model's own image processor, at its speed. Default: in evaluation, and not in training."""
    pad_pages: Flag = setting(False, FORM)
    """Pad the pages of `ocr` and `extract` to the model's input, so that none is stretched. An export cannot."""
    resize_on_device: Flag | None = setting(False, SPEED)
    """Make tiles that are larger than their image where the batch lands, and not in a worker."""
    pad_to: Count | Literal["max_length"] = 8
    """Rows are padded to a multiple of this, or to `max_length`, which is then 2,048 by default."""
    group_by_length: Flag | None = setting(True, TRAINING)
    """Without packing, give each step rows of like length. `lit-mm train` also groups its evaluation batches."""
    temperature: Positive = setting(1.0, TRAINING)
    """The entries' shares are raised to the power 1/temperature, so a higher one evens them out."""
    steps_per_epoch: Count | None = setting(None, TRAINING)
    """The optimizer steps of an epoch. Default: enough to draw as many samples as the train entries hold."""
    min_steps_per_epoch: Count = setting(1, TRAINING)
    """Without `steps_per_epoch`, an epoch of a small dataset passes over it again until it has so many steps."""
    on_error: Literal["skip", "raise"] = "skip"
    """`skip` bad samples, or `raise` at the first."""
    error_budget: Share = 0.01
    """A run stops when more than this share of a train, val or test entry, rounded up, is bad."""
    allow_changed_data: Flag | None = setting(False, INCIDENTAL)
    """Resume though the datasets or the mix differ from the checkpoint's."""
    run_dir: str | os.PathLike | None = setting(None, INCIDENTAL)
    """Where skipped.jsonl and the few-shot manifest go. Default: the trainer's folder."""
    pin_memory: Flag | None = setting(None, SPEED)
    """Pin each batch, for a quicker copy to the GPU. Default: when there is a CUDA device."""
    prefetch_factor: Count = setting(2, SPEED)
    """The batches that each worker makes ahead."""
    multiprocessing_context: str | None = setting(None, SPEED)
    """How workers start: `fork`, `spawn` or `forkserver`. Default: the system's way."""

    @property
    def eval_rows(self) -> int:
        """Of an evaluation batch that is not sized to the device."""
        return self.eval_batch_size or self.batch_size

    @property
    def row_length(self) -> int:
        """The tokens up to which a packed row is filled."""
        return self.max_length or 2048

    def __post_init__(self) -> None:
        if self.pad_to == "max_length":
            object.__setattr__(self, "max_length", self.row_length)
        if self.resize_on_device and self.exact_pixels:
            raise ConfigError("exact_pixels needs the model's processor to resize. Set resize_on_device=false.")
        if self.max_row_tiles and not self.packing:
            raise ConfigError("max_row_tiles limits packed rows. Set packing=true, or use max_tiles.")
