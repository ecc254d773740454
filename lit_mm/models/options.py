"""How a model trains, as a config says it: rates, adapters, optimizer and schedule. It is read without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from lit_mm.errors import ConfigError
from lit_mm.runtime import components
from lit_mm.runtime.setting_rules import SPEED, TRAINING, Rule, Start, setting
from lit_mm.runtime.validation import Flag, NonNegative, Positive, Share, Whole, checked

Part = Literal["vision", "projector", "language"]
PARTS = get_args(Part)
Dtype = Literal["float32", "bfloat16", "float16"]
DTYPES = get_args(Dtype)
_OF_THE_ADAPTERS = Rule(fixed=Start.WITH_CKPT)


@dataclass(frozen=True)
@checked
class TuningOptions:
    lr: Positive = setting(2e-5, TRAINING)
    """The learning rate of the language model, and the default for the other parts."""
    vision_lr: Positive | None = setting(None, TRAINING)
    """The learning rate of the vision tower. Default: `lr`."""
    projector_lr: Positive | None = setting(None, TRAINING)
    """The learning rate of the projector. Default: `lr`."""
    freeze: Part | Sequence[Part] = setting((), Rule(fixed=Start.RESUME))
    """The parts that do not train: any of `vision`, `projector` and `language`."""
    weight_decay: NonNegative = setting(0.0, TRAINING)
    """The optimizer's weight decay. Biases and norms get none."""
    warmup: NonNegative = setting(0.05, TRAINING)
    """How long the rates rise at the start: a share of the run if below 1, else a number of steps."""
    final_lr_ratio: Share = setting(0.0, TRAINING)
    """Where the schedule ends, as a share of each rate."""
    gradient_checkpointing: Flag | None = setting(False, TRAINING)
    """Save memory by computing each layer again in the backward pass, which takes time."""
    compile: Flag | None = setting(None, TRAINING)
    """Compile the model's repeated blocks and its loss for training. Default: on a GPU, in a run of at least 300
    batches."""
    lora_rank: Whole = setting(0, _OF_THE_ADAPTERS)
    """Above 0, the language model trains through LoRA adapters of this rank on all its linear layers. The other
    parts train unless they are frozen."""
    lora_alpha: int | None = setting(None, _OF_THE_ADAPTERS)
    """An adapter's output is scaled by this over the rank. Default: twice the rank."""
    lora_dropout: Share = setting(0.0, TRAINING)
    """The dropout on the adapters' input."""
    dtype: Dtype | None = None
    """The type that frozen weights are held in: `float32`, `bfloat16` or `float16`. A run's default: bfloat16 on
    GPUs that have it, else float32."""
    quantize: Literal["nf4"] | None = None
    """`nf4` holds the layers that have adapters in 4 bits (QLoRA)."""
    feature_cache_gb: NonNegative = setting(0, SPEED)
    """Above 0, a frozen tower's features are kept on disk, up to this many gigabytes."""
    dpo_beta: Positive = 0.1
    """For preference pairs. The higher it is, the closer the model stays to its reference."""
    dpo_sft_weight: NonNegative = 0.0
    """Adds this many times the chosen answer's mean loss per token to each pair's loss. It holds up the chosen
    answers, whose log-probabilities may otherwise fall too."""
    dpo_reference: Literal["auto", "adapters_off", "stored"] = "auto"
    """Where the reference's log-probabilities come from: the model with its `adapters_off`, or values that are
    `stored` first. `auto` takes the first where only adapters train."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "freeze", [self.freeze] if isinstance(self.freeze, str) else self.freeze)
        if self.dpo_reference == "adapters_off" and not self.lora_rank:
            raise ConfigError("there are no adapters to turn off. Set model.lora_rank, or model.dpo_reference=stored.")
        if self.quantize and not self.lora_rank:
            raise ConfigError("4-bit weights train only through adapters. Set model.lora_rank, for example to 16.")


TUNING_KEYS = [item.name for item in fields(TuningOptions)]


@dataclass(frozen=True)
class Choice:
    """The optimizer or the schedule that a config asks for."""

    name: str
    """A short name or a dotted path."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, group: str, config: object) -> "Choice":
        """From a config's section. `_target_` wins over `name`, and a null option keeps the class's default."""
        default = ADAMW if group == "optimizer" else COSINE
        if config is None:
            return default
        if not isinstance(config, Mapping):
            raise ConfigError(f"{group} must hold a `name` or a `_target_`, with options, and not be {config!r}.")
        options = {key: components.plain(value) for key, value in config.items() if value is not None}
        options.pop("_partial_", None)  # Hydra's mark of a class that is called later, as these always are.
        name, target = options.pop("name", None), options.pop("_target_", None)
        if options and not (name or target):
            raise ConfigError(f"{group} has options ({', '.join(options)}) but no `name` or `_target_`. Add one.")
        return cls(str(target or name or default.name), options)

    def config(self) -> dict[str, Any]:
        return {"_target_" if "." in self.name else "name": self.name, **self.options}

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name} ({options})" if options else self.name


ADAMW, COSINE = Choice("adamw"), Choice("cosine")
