"""The options of tuning: their defaults and their limits. The command line reads them without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from lit_mm.errors import ConfigError, check_choice, check_count, check_flag, check_positive, check_share

PARTS = ("vision", "projector", "language")
REFERENCES = ("auto", "adapters_off", "stored")
DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class TuningOptions:
    lr: float = 2e-5
    """The learning rate of the language model, and the default for the other parts."""
    vision_lr: float | None = None
    """The learning rate of the vision tower. Default: `lr`."""
    projector_lr: float | None = None
    """The learning rate of the projector. Default: `lr`."""
    freeze: Sequence[str] = ()
    """The parts that do not train: any of `vision`, `projector` and `language`."""
    weight_decay: float = 0.0
    """The optimizer's weight decay. Biases and norms get none."""
    warmup: float = 0.05
    """How long the rates rise at the start: a share of the run if below 1, else a number of steps."""
    final_lr_ratio: float = 0.0
    """Where the schedule ends, as a share of each rate."""
    gradient_checkpointing: bool = False
    """Save memory by computing each layer again in the backward pass, which takes time."""
    compile: bool | None = None
    """Compile the model's repeated blocks and its loss for training. Default: on a GPU, in a run of at least 300
    batches."""
    lora_rank: int = 0
    """Above 0, the language model trains through LoRA adapters of this rank on all its linear layers. The other
    parts train unless they are frozen."""
    lora_alpha: int | None = None
    """An adapter's output is scaled by this over the rank. Default: twice the rank."""
    lora_dropout: float = 0.0
    """The dropout on the adapters' input."""
    dtype: str | None = None
    """The type that frozen weights are held in: `float32`, `bfloat16` or `float16`. A run's default: bfloat16 on
    GPUs that have it, else float32."""
    quantize: str | None = None
    """`nf4` holds the layers that have adapters in 4 bits (QLoRA)."""
    feature_cache_gb: float = 0
    """Above 0, a frozen tower's features are kept on disk, up to this many gigabytes."""
    dpo_beta: float = 0.1
    """For preference pairs. The higher it is, the closer the model stays to its reference."""
    dpo_sft_weight: float = 0.0
    """Adds this many times the chosen answer's mean loss per token to each pair's loss. It holds up the chosen
    answers, whose log-probabilities may otherwise fall too."""
    dpo_reference: str = "auto"
    """Where the reference's log-probabilities come from: the model with its `adapters_off`, or values that are
    `stored` first. `auto` takes the first where only adapters train."""

    def __post_init__(self) -> None:
        for name in ("lr", "vision_lr", "projector_lr"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.compile is not None:
            check_flag("compile", self.compile)
        check_count("lora_rank", self.lora_rank, 0)
        if self.feature_cache_gb != 0:
            check_positive("feature_cache_gb", self.feature_cache_gb)
        check_positive("dpo_beta", self.dpo_beta)
        if self.dpo_sft_weight != 0:
            check_positive("dpo_sft_weight", self.dpo_sft_weight)
        check_choice("dpo_reference", self.dpo_reference, REFERENCES)
        if self.dpo_reference == "adapters_off" and not self.lora_rank:
            raise ConfigError("there are no adapters to turn off. Set model.lora_rank, or model.dpo_reference=stored.")
        check_share("final_lr_ratio", self.final_lr_ratio)
        object.__setattr__(self, "freeze", [self.freeze] if isinstance(self.freeze, str) else self.freeze)
        for part in self.freeze:
            check_choice("part to freeze", part, PARTS)
        if self.dtype is not None:
            check_choice("dtype", self.dtype, DTYPES)
        if self.quantize is not None:
            check_choice("quantize", self.quantize, ("nf4",))
            if not self.lora_rank:
                raise ConfigError("4-bit weights train only through adapters. Set model.lora_rank, for example to 16.")


TUNING_KEYS = [item.name for item in fields(TuningOptions)]
