"""Find a model's vision tower, and spare it work: by one pass for several calls, or by cutting a call into pieces.

A piece is a tile, or a whole image or clip where the tower attends over all of it. Pieces do not see each other, so
their features can be cached.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_mm.errors import ConfigError
from lit_mm.families.family import WeightParts
from lit_mm.models.feature_store import Features
from lit_mm.runtime.patching import forward_replaced

Arguments = dict[str, Any]
"""Of a tower's `forward`, by name."""

TURN_OFF = "Set model.feature_cache_gb=0."
_OF_THE_TEXT = ("use_cache", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""Models pass these on to their tower, but they are meant for the language model."""
_LAST = "last_hidden_state"


class TileTower:
    """Each row of its inputs is a tile."""

    cut: Sequence[str] = (
        "pixel_values",
        "patch_attention_mask",
        "pixel_attention_mask",
        "spatial_shapes",
        "pixel_position_ids",
    )
    """The arguments that `pieces` knows how to cut."""
    joined_along = 0

    def __init__(self, module: Any, projectors: dict[str, torch.nn.Module]) -> None:
        self.module, self.forward = module, module.forward
        self.projectors = projectors
        """The parts of the projector that lie within the tower's module, by name. They are never cached."""

    def frozen_part(self) -> Iterator[tuple[str, torch.nn.Module]]:
        inner = {id(module) for projector in self.projectors.values() for module in projector.modules()}
        return ((name, module) for name, module in self.module.named_modules() if id(module) not in inner)

    def arguments(self, positional: Sequence[object], named: Arguments) -> Arguments:
        given = dict(zip(inspect.signature(self.forward).parameters, positional, strict=False)) | named
        given = {name: value for name, value in given.items() if value is not None and name not in _OF_THE_TEXT}
        if strange := [name for name, value in given.items() if isinstance(value, Tensor) and name not in self.cut]:
            raise ConfigError(f"the feature cache cannot tell which image the tower's {strange[0]} is for. {TURN_OFF}")
        return given | {"return_dict": True}

    def pieces(self, arguments: Arguments) -> Iterator[Arguments]:
        for row in range(len(arguments["pixel_values"])):
            yield {name: value[row : row + 1] if name in self.cut else value for name, value in arguments.items()}

    def features(self, piece: Arguments) -> Features:
        """Hidden states go by their place from the end. The tower gives only those that the model has asked for."""
        output = self.forward(**piece)
        layers = output.get("hidden_states") or ()
        kept = {str(at - len(layers)): states.clone() for at, states in enumerate(layers) if states is not None}
        kept["layers"] = torch.tensor([len(layers)])
        # InternVL asks for its last layer's states, and then takes the tower's output instead.
        if not layers or type(self.module).__name__ == "InternVLVisionModel":
            kept[_LAST] = output[_LAST]
        return kept

    def output(self, arguments: Arguments, features: Sequence[Features]) -> object:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        joined: Any = self._joined(features, arguments["pixel_values"].device)
        layers: Any = tuple(joined.get(str(at)) for at in range(-int(features[0]["layers"]), 0))
        return BaseModelOutputWithPooling(last_hidden_state=joined.get(_LAST), hidden_states=layers or None)

    def _joined(self, features: Sequence[Features], device: torch.device) -> Features:
        names = (name for name in features[0] if name != "layers")
        return {name: torch.cat([piece[name] for piece in features], self.joined_along).to(device) for name in names}


class PaddedTower(TileTower):
    """Pixtral's. Its images are padded to the batch's largest, and their tokens come out as one row."""

    cut = ("pixel_values", "image_sizes")
    joined_along = 1

    def pieces(self, arguments: Arguments) -> Iterator[Arguments]:
        for piece in super().pieces(arguments):
            height, width = piece["image_sizes"][0].tolist()
            yield piece | {"pixel_values": piece["pixel_values"][..., :height, :width]}


class GridTower(TileTower):
    """Qwen's. It takes the patches of all images end to end, and ends in mergers, which are the projector.

    The features are what goes into the mergers. To use them the tower runs without its blocks.
    """

    cut = ("hidden_states", "grid_thw")

    def pieces(self, arguments: Arguments) -> Iterator[Arguments]:
        grids = arguments["grid_thw"]
        for grid, patches in zip(grids, arguments["hidden_states"].split(grids.prod(-1).tolist()), strict=True):
            yield arguments | {"hidden_states": patches, "grid_thw": grid[None]}

    def features(self, piece: Arguments) -> Features:
        kept: Features = {}
        with self._before_mergers(lambda name, states: kept.setdefault(name, states.clone())):
            self.forward(**piece)
        return kept

    def output(self, arguments: Arguments, features: Sequence[Features]) -> object:
        joined = self._joined(features, arguments["hidden_states"].device)
        with self._before_mergers(lambda name, states: joined[name]) as changes:
            for block in self.module.blocks:
                changes.enter_context(forward_replaced(block, lambda states, *_, **__: states))
            output = self.forward(**arguments)
        output[_LAST] = None  # It has passed through no block.
        return output

    def _before_mergers(self, change: Callable[[str, Tensor], Tensor]) -> ExitStack:
        def hook(name: str, merger: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return change(name, *inputs)

        hooks = ExitStack()
        for name, merger in self.projectors.items():
            hooks.enter_context(merger.register_forward_pre_hook(partial(hook, name)))
        return hooks


TOWERS: dict[str, type[TileTower]] = {
    "CLIPVisionModel": TileTower,
    "Dinov2Model": TileTower,
    "Gemma4VisionModel": TileTower,
    "Idefics3VisionTransformer": TileTower,
    "InternVLVisionModel": TileTower,
    "Siglip2VisionModel": TileTower,
    "SiglipVisionModel": TileTower,
    "SmolVLMVisionTransformer": TileTower,
    "timm's vit_pe": TileTower,
    "PixtralVisionModel": PaddedTower,
    "Glm4vVisionModel": GridTower,
    "Qwen2VisionTransformerPretrainedModel": GridTower,
    "Qwen2_5_VisionTransformerPretrainedModel": GridTower,
    "Qwen3VLMoeVisionModel": GridTower,
    "Qwen3VLVisionModel": GridTower,
    "Qwen3_5MoeVisionModel": GridTower,
    "Qwen3_5VisionModel": GridTower,
}
"""The towers for which a test shows that the pieces give the whole call's result.

They go by their class, as published configs disagree on a tower's `model_type`.
"""


def tower_of(model: torch.nn.Module, parts: WeightParts) -> TileTower:
    found = outermost(model, lambda name: parts.of(name) == "vision")
    if len(found) != 1:
        raise ConfigError(f"the feature cache needs one vision tower, and this model has {len(found)}. {TURN_OFF}")
    ((place, module),) = found.items()
    name = _name_of(module)
    if name not in TOWERS:
        raise ConfigError(f"the feature cache does not know this model's vision tower, {name}. {TURN_OFF}")
    inner = outermost(module, lambda within: parts.of(f"{place}.{within}") == "projector")
    if bool(inner) != (TOWERS[name] is GridTower):
        raise ConfigError(f"the feature cache cannot tell this model's {name} from its projector. {TURN_OFF}")
    return TOWERS[name](module, inner)


def _name_of(tower: Any) -> str:
    """One class wraps all of timm's models, so those go by the start of their architecture's name."""
    if type(tower).__name__ != "TimmWrapperModel":
        return type(tower).__name__
    return "timm's " + "_".join(tower.config.architecture.split("_")[:2])


def outermost(root: torch.nn.Module, matches: Callable[[str], bool]) -> dict[str, torch.nn.Module]:
    """The modules with weights whose names match, without those within them. A list stands for its items."""
    found: dict[str, torch.nn.Module] = {}
    for name, module in root.named_modules():
        runs = not isinstance(module, torch.nn.ModuleList) and any(True for _ in module.parameters())
        if runs and matches(name) and not name.startswith(tuple(f"{outer}." for outer in found)):
            found[name] = module
    return found


@contextmanager
def one_tower_pass(model: torch.nn.Module, parts: WeightParts) -> Iterator[None]:
    """The model's first call runs the tower. Later calls get its output again, and add their gradients to it.

    A tower or projector that is frozen runs as in evaluation: without dropout, and without updating batch statistics.
    """
    towers = outermost(model, lambda name: parts.of(name) == "vision").values()
    image_parts = outermost(model, lambda name: parts.of(name) in ("vision", "projector")).values()
    frozen = [part for part in image_parts if not any(weight.requires_grad for weight in part.parameters())]
    with ExitStack() as changes:
        changes.enter_context(evaluating(frozen))
        for tower in towers:
            replay = _Replay(tower.forward)
            changes.enter_context(forward_replaced(tower, replay))
            changes.enter_context(model.register_forward_hook(replay.rewind))
        yield


@contextmanager
def evaluating(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """The modules are in evaluation mode meanwhile. Afterwards each module within them has the mode that it had."""
    were_training = [module for root in roots for module in root.modules() if module.training]
    for module in were_training:
        module.training = False
    try:
        yield
    finally:
        for module in were_training:
            module.training = True


class _Replay:
    """One call of a model may call its tower several times, as for images and then for clips."""

    def __init__(self, forward: Callable[..., object]) -> None:
        self._forward = forward
        self._outputs: list[object] = []
        self._next = 0

    def rewind(self, model: torch.nn.Module, arguments: object, output: object) -> None:
        """After each call of the model, and not before: `generate` runs the tower ahead of its first call."""
        self._next = 0

    def __call__(self, *positional: object, **named: object) -> object:
        if self._next == len(self._outputs):
            self._outputs.append(self._forward(*positional, **named))
        output = self._outputs[self._next]
        self._next += 1
        # Models put the projector's result into the fields of the tower's output.
        return output if isinstance(output, torch.Tensor) else copy.copy(output)
