"""The options that hold for all entries: their defaults and their limits. `arguments.py` says what each means."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lit_mm.errors import ConfigError, check_choice, check_count, check_positive, check_share
from lit_mm.text.codecs import Codec


@dataclass(frozen=True)
class Options:
    batch_size: int = 4
    eval_batch_size: int | None = None
    num_workers: int | None = None
    max_length: int = 2048
    packing: bool = False
    seed: int = 0
    family: str | Sequence[str] | None = None
    template: str | None = None
    codec: str | Mapping[str, Any] | Codec | type[Codec] | None = "plain"
    prompts: str | os.PathLike | None = None
    max_tiles: int | None = None
    max_row_tiles: int | None = None
    video: Literal["frames", "native"] = "frames"
    exact_pixels: bool = False
    resize_on_device: bool = False
    pad_to: int | Literal["max_length"] = 8
    group_by_length: bool = True
    temperature: float = 1.0
    steps_per_epoch: int | None = None
    on_error: Literal["skip", "raise"] = "skip"
    error_budget: float = 0.01
    allow_changed_data: bool = False
    run_dir: str | os.PathLike | None = None
    pin_memory: bool | None = None
    prefetch_factor: int = 2
    multiprocessing_context: str | None = None

    @property
    def eval_rows(self) -> int:
        """Of an evaluation batch that is not sized to the device."""
        return self.eval_batch_size or self.batch_size

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_length", "prefetch_factor"):
            check_count(name, getattr(self, name))
        for name in ("eval_batch_size", "max_tiles", "max_row_tiles", "steps_per_epoch"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.num_workers is not None:
            check_count("num_workers, unless it is null to suit the machine,", self.num_workers, 0)
        check_count("seed", self.seed, 0)
        check_positive("temperature", self.temperature)
        check_share("error_budget", self.error_budget)
        check_choice("video", self.video, ("frames", "native"))
        check_choice("on_error", self.on_error, ("skip", "raise"))
        if self.pad_to != "max_length":
            check_count("pad_to, unless it is `max_length`,", self.pad_to)
        if self.resize_on_device and self.exact_pixels:
            raise ConfigError("exact_pixels needs the model's processor to resize. Set resize_on_device=false.")
        if self.max_row_tiles and not self.packing:
            raise ConfigError("max_row_tiles limits packed rows. Set packing=true, or use max_tiles.")
