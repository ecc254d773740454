"""The DataModule's options, each with its default and its meaning."""

from dataclasses import dataclass
from typing import Any

from lit_mm.errors import ConfigError, check_choice, check_count, check_positive, check_share


@dataclass(frozen=True)
class Options:
    batch_size: int = 4
    """Rows per device."""
    eval_batch_size: int | None = None
    """Default: `batch_size`."""
    num_workers: int = 2
    max_length: int = 2048
    """Tokens per row, image tokens included."""
    packing: bool = False
    """Put several training samples in each row."""
    seed: int = 0
    template: str | None = None
    """A built-in template's name or a Jinja file. Default: the model's own."""
    codec: Any = "plain"
    """How boxes and points are written."""
    prompts: str | None = None
    """A YAML or JSON file of prompt lists by task."""
    max_tiles: int | None = None
    """The most tiles in an image's grid; a thumbnail comes on top. Default: the model's own limit."""
    max_row_tiles: int | None = None
    """With packing: the most tiles in a row."""
    exact_pixels: bool = False
    """Resize with the model's own image processor, at its speed."""
    pad_to: int | str = 8
    """Rows are padded to a multiple of this, or to `max_length`."""
    group_by_length: bool = True
    """Without packing: give each step rows of like length."""
    temperature: float = 1.0
    """The entries' shares are raised to the power 1/temperature, so a higher one evens them out."""
    steps_per_epoch: int | None = None
    """Default: enough optimizer steps to draw as many samples as the train entries hold."""
    on_error: str = "skip"
    """`skip` bad samples, or `raise` at the first."""
    error_budget: float = 0.01
    """Training stops when more than this share of an entry, rounded up, is bad."""
    allow_changed_data: bool = False
    """Resume though the datasets or the mix differ from the checkpoint's."""
    run_dir: str | None = None
    """Where skipped.jsonl and the few-shot manifest go. Default: the Trainer's root folder."""
    pin_memory: bool | None = None
    """Default: when there is a CUDA device."""
    prefetch_factor: int = 2
    multiprocessing_context: str | None = None
    """`fork`, `spawn` or `forkserver`. Default: the system's."""

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_length", "prefetch_factor"):
            check_count(name, getattr(self, name))
        for name in ("eval_batch_size", "max_tiles", "max_row_tiles", "steps_per_epoch"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("num_workers", self.num_workers, 0)
        check_count("seed", self.seed, 0)
        check_positive("temperature", self.temperature)
        check_share("error_budget", self.error_budget)
        check_choice("on_error", self.on_error, ("skip", "raise"))
        if self.pad_to != "max_length":
            check_count("pad_to, unless it is `max_length`,", self.pad_to)
        if self.max_row_tiles and not self.packing:
            raise ConfigError("max_row_tiles limits packed rows. Set packing=true, or use max_tiles.")
