"""The known families, and the one for whatever the user passed as `processor`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol

from lit_mm.errors import ConfigError, warn
from lit_mm.families.family import Family
from lit_mm.families.gemma3 import Gemma3
from lit_mm.families.gemma4 import Gemma4, Gemma4Unified
from lit_mm.families.generic import Generic, NarrowGeneric
from lit_mm.families.idefics3 import Idefics3, Idefics3AnyGrid
from lit_mm.families.internvl import InternVL
from lit_mm.families.llava import Llava, LlavaNext, LlavaOnevision
from lit_mm.families.paligemma import PaliGemma
from lit_mm.families.perception_lm import PerceptionLM
from lit_mm.families.processors import config_beside, load
from lit_mm.families.qwen import Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from lit_mm.families.spec import tiny_spec
from lit_mm.runtime import components

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        NarrowGeneric,
        Generic,
        Gemma3,
        Gemma4,
        Gemma4Unified,
        PaliGemma,
        Idefics3AnyGrid,
        Idefics3,
        InternVL,
        Llava,
        LlavaNext,
        LlavaOnevision,
        PerceptionLM,
        Qwen2VL,
        Qwen25VL,
        Qwen3VL,
        Qwen35,
    )
}
"""By name. Where two serve the same model, the later one is taken."""

FamilyChoice = str | Sequence[str]
"""A family's name or dotted path. Of several, the one for the processor's class is taken, and else the last."""


def is_registered(choice: FamilyChoice) -> bool:
    """Whether the choice names only known families, so that taking it imports nothing."""
    return all(components.is_ours(name, FAMILIES) for name in ([choice] if isinstance(choice, str) else choice))


def register_family(family: type[Family]) -> type[Family]:
    """Have a family of your own serve the models that its `model_types` and `processors` name. Also a decorator."""
    if not (isinstance(family, type) and issubclass(family, Family)) or not vars(family).get("name"):
        raise ConfigError(f"{family!r} must be a subclass of Family with a `name` of its own.")
    taken = FAMILIES.get(family.name)
    if taken is not None and (taken.__module__, taken.__qualname__) != (family.__module__, family.__qualname__):
        raise ConfigError(f"the family {taken.__qualname__} has the name {family.name!r} already. Choose another.")
    FAMILIES[family.name] = family
    return family


class Processor(Protocol):
    """A Hugging Face processor."""

    def __call__(self, *arguments: Any, **options: Any) -> Any: ...


class ModelConfig(Protocol):
    """A transformers config."""

    def get_text_config(self) -> Any: ...


@dataclass(frozen=True)
class WithConfig:
    """A processor, or a `ModelSpec`, and the config of its model."""

    processor: Family | Processor
    config: object


ProcessorArgument = str | Path | Family | Processor


def family_of(
    processor: ProcessorArgument | WithConfig | None, config: object = None, choice: components.Spec | None = None
) -> Family:
    """`config` is the model's, or a name or folder that has it. `choice` overrules the model's own family."""
    if isinstance(config, str | os.PathLike):
        config = load("AutoConfig", os.fspath(config))
    if processor is None:
        warn("no `processor` was given, so batches are made for the tiny model. Pass your model's name or a ModelSpec.")
        processor = "tiny"
    if isinstance(processor, FunctionType):  # Lets a caller put off the download until the entries are checked.
        return family_of(processor(), config, choice)
    if isinstance(processor, WithConfig):
        return family_of(processor.processor, config or processor.config, choice)
    if processor == "tiny":
        processor = tiny_spec()
    if isinstance(processor, str | os.PathLike):
        name = os.fspath(processor)
        return family_of(load("AutoProcessor", name), config or config_beside(name), choice)
    if not isinstance(processor, Family):
        if (kind := kind_for(processor, config, choice)) is NarrowGeneric:
            _tell_of_its_own_family(processor, config)
        return kind(processor, config)
    if choice not in (None, processor.name) and not isinstance(choice, list | tuple):
        raise ConfigError(f"`family` has no effect on a {type(processor).__name__}, which is one itself. Remove it.")
    processor.config = config or processor.config
    return processor


def kind_for(processor: object, config: Any, choice: components.Spec | None = None) -> type[Family]:
    """The chosen family; else by the model's config where there is one, as models share processor classes."""
    if isinstance(choice, list | tuple):
        *preferred, last = choice or [None]
        kinds = [components.factory_of(name, FAMILIES, "family") for name in preferred]
        return _by_processor(processor, kinds) or kind_for(processor, config, last)
    if choice is not None:
        return _chosen(choice, processor, config)
    families = tuple(reversed(FAMILIES.values()))
    found = _by_processor(processor, families)
    if config is not None:
        by_type = next((family for family in families if config.model_type in family.model_types), None)
        # Pixtral has LLaVA's config, and a processor that no family reads.
        found = by_type if by_type and (found or not by_type.processors) else None
    return found if found and found.suits(processor) else Generic


def _by_processor(processor: object, families: Sequence[type[Family]]) -> type[Family] | None:
    classes = [kind.__name__ for kind in type(processor).__mro__]
    return next((family for name in classes for family in families if name in family.processors), None)


def _chosen(choice: components.Spec, processor: object, config: Any) -> type[Family]:
    family: type[Family] = components.factory_of(choice, FAMILIES, "family")
    lineage = [kind for kind in family.__mro__ if issubclass(kind, Family) and kind.processors]
    serves = getattr(config, "model_type", None) in family.model_types or _by_processor(processor, lineage)
    if family in FAMILIES.values() and lineage and not serves:
        raise ConfigError(
            f"the family {family.name} cannot serve a {type(processor).__name__}. "
            f"Remove `family`, or set it to {kind_for(processor, config).name}."
        )
    return family


def _tell_of_its_own_family(processor: object, config: Any) -> None:
    if (own := kind_for(processor, config)) is not Generic:
        warn(
            f"these weights were trained through the generic family, and keep it. family={own.name} is faster and "
            "knows the model's boxes, videos and packing, but may change box frames and token counts."
        )
