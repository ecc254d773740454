"""Which weights train, and how fast."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, WeightParts
from lit_mm.models.adapters import add_adapters
from lit_mm.models.optimizers import build_decay, build_optimizer
from lit_mm.models.options import ADAMW, COSINE, PARTS, Choice, TuningOptions


class Tuning(TuningOptions):
    """Applies the options to a model."""

    @property
    def frozen_type(self) -> torch.dtype:
        return getattr(torch, self.dtype or "float32")

    def _add_lora(self, model: Any, parts: WeightParts) -> None:
        """Put adapters on the language model. The other parts keep training, as do embeddings that grew new tokens."""
        head = model.get_output_embeddings()
        kept = [
            weight for name, weight in model.named_parameters() if weight.requires_grad and parts.of(name) != "language"
        ]
        kept += [head.weight, model.get_input_embeddings().weight] * getattr(model, "has_new_tokens", False)
        targets = [
            name for name, module in model.named_modules() if parts.of(name) == "language" and module is not head
        ]
        add_adapters(model, targets, self.lora_rank, self.lora_alpha, self.lora_dropout)
        for weight in kept:
            weight.requires_grad_(True)

    def apply(self, model: Any, parts: WeightParts = Family.weight_parts) -> Any:
        if self.lora_rank:
            self._add_lora(model, parts)
        for name, weight in model.named_parameters():
            if parts.of(name) in (*self.freeze, "unused") and "lora_" not in name:
                weight.requires_grad_(False)
        if self.gradient_checkpointing:
            _recompute_activations(model)
        return model.train()

    def optimizer(
        self, model: torch.nn.Module, parts: WeightParts = Family.weight_parts, choice: Choice = ADAMW
    ) -> torch.optim.Optimizer:
        if set(self.freeze) == set(PARTS) and not self.lora_rank:
            raise ConfigError("every part of the model is frozen, so nothing can train. Take one out of model.freeze.")
        rates = {"vision": self.vision_lr or self.lr, "projector": self.projector_lr or self.lr, "language": self.lr}
        groups: dict[tuple[str, bool], list[torch.nn.Parameter]] = {}
        for name, weight in model.named_parameters():
            if (weight.requires_grad or name in getattr(model, "idle_weights", ())) and parts.of(name) != "unused":
                # By name, as FSDP shows every weight as flat.
                decays = not re.search(r"bias$|norm|layrnorm|\bln_|class_embedding", name)
                groups.setdefault((parts.of(name), decays), []).append(weight)
        return build_optimizer(
            choice,
            [
                {"params": weights, "lr": rates[part], "weight_decay": self.weight_decay * decays, "part": part}
                for (part, decays), weights in groups.items()
            ],
            self.lr,
        )

    def schedule(self, steps: float, choice: Choice = COSINE) -> Callable[[int], float]:
        """The share of the full rate at each of a run's `steps`: a linear warm-up, then the chosen decay."""
        warmup = self.warmup if self.warmup >= 1 else math.ceil(self.warmup * steps) if math.isfinite(steps) else 0
        decay = build_decay(choice, max(1, steps - warmup), self.lr, self.final_lr_ratio)
        # A plain function, as LambdaLR would put the attributes of any other callable into the checkpoint.
        return lambda step: (step + 1) / warmup if step < warmup else decay(step - warmup)

    def check(self, optimizer: Choice, schedule: Choice) -> None:
        """Try both on a stand-in, so that a wrong name or option shows before the model loads."""
        self.optimizer(torch.nn.Linear(1, 1), choice=optimizer)
        build_decay(schedule, steps=1000, lr=self.lr, final_ratio=self.final_lr_ratio)(1)


def _recompute_activations(model: Any) -> None:
    # transformers has renamed the method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # It makes inputs ask for gradients too. Only the reentrant kind needs that, and a frozen tower would run twice.
    model.disable_input_require_grads()


def freeze_idle_weights(model: Any, inputs: Mapping[str, Any]) -> list[str]:
    """Freeze the weights that `inputs` do not pass through, and give their names. DDP would wait for their gradients.

    They keep their place in the optimizer, so that a checkpoint resumes on any number of devices.
    """
    unlabelled = {name: value for name, value in inputs.items() if name != "labels"}
    was_training = model.training
    idle = idle_weights(model, lambda: model.eval()(**unlabelled | {"use_cache": False}).logits)
    model.train(was_training)
    for name in idle:
        model.get_parameter(name).requires_grad_(False)
    model.idle_weights = {*getattr(model, "idle_weights", ()), *idle}
    return idle


def idle_weights(module: torch.nn.Module, forward: Callable[[], torch.Tensor]) -> list[str]:
    """The names of the module's trainable weights on which the result of `forward` does not depend."""
    # Only the graph is needed, so nothing is kept for a backward pass.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
        pending, seen = [forward().grad_fn], set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    used = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return [name for name, weight in module.named_parameters() if weight.requires_grad and id(weight) not in used]
