"""The family for whatever the user passed as `processor`."""

import os
from types import FunctionType
from typing import Any

from lit_mm.errors import warn
from lit_mm.families.family import Family
from lit_mm.families.generic import Generic
from lit_mm.families.hub import load
from lit_mm.families.idefics3 import Idefics3
from lit_mm.families.llava import Llava
from lit_mm.families.qwen2_vl import Qwen2VL
from lit_mm.families.tiny import tiny_spec

_BY_PROCESSOR = {
    "Idefics3Processor": Idefics3,
    "SmolVLMProcessor": Idefics3,
    "LlavaProcessor": Llava,
    "Qwen2VLProcessor": Qwen2VL,
    "Qwen2_5_VLProcessor": Qwen2VL,
}


def family_of(processor: Any) -> Family:
    if processor is None:
        warn("no `processor` was given, so batches are made for the tiny model. Pass your model's name or a ModelSpec.")
        return tiny_spec()
    if isinstance(processor, FunctionType):  # Lets a caller put off the download until the entries are checked.
        return family_of(processor())
    if isinstance(processor, Family):
        return processor
    if isinstance(processor, str | os.PathLike):
        processor = tiny_spec() if processor == "tiny" else load("AutoProcessor", os.fspath(processor))
        return family_of(processor)
    for kind in type(processor).__mro__:
        if kind.__name__ in _BY_PROCESSOR:
            return _BY_PROCESSOR[kind.__name__](processor)
    return Generic(processor)
