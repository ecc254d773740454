"""The words in which a model's makers ask it, as options of the built-in tasks. docs/boxes.md names the sources."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lit_mm.tasks.caption import Caption
from lit_mm.tasks.detection import Detection
from lit_mm.tasks.ocr import Ocr
from lit_mm.tasks.referring import Rec, Reg
from lit_mm.tasks.vqa import Vqa

Wording = Mapping[type, Mapping[str, Any]]
"""By the class of a task, its options."""


def _asked(prompt: str, **options: str) -> Mapping[str, Any]:
    return {"prompts": [prompt], **options}


_GEMMA4: Wording = {Detection: _asked("detect {categories}", separator=" and "), Rec: _asked("detect {phrase}")}
_QWEN_REC = _asked("Locate {phrase}, output its bbox coordinates using JSON format.")
_QWEN3: Wording = {
    Detection: _asked(
        "Locate every instance that belongs to the following categories: '{categories}'. "
        "Report bbox coordinates in JSON format."
    ),
    Rec: _QWEN_REC,
}
_BY_FAMILY: Mapping[str, Wording] = {
    "paligemma": {
        Caption: _asked("caption en"),
        Ocr: _asked("ocr"),
        Vqa: {"question_prefix": "answer en "},
        Detection: _asked("detect {categories}", separator=" ; "),
        Rec: _asked("detect {phrase}"),
    },
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "qwen2_5_vl": {
        Detection: _asked("Outline the position of each {categories} and output all the coordinates in JSON format."),
        Rec: _QWEN_REC,
    },
    "qwen3_vl": _QWEN3,
    "qwen3_5": _QWEN3,
    "internvl": {
        Rec: _asked(
            "Please provide the bounding box coordinate of the region this sentence describes: <ref>{phrase}</ref>"
        )
    },
    "perception_lm": {
        Rec: _asked(
            "Provide a bounding box of the region this sentence describes: '{phrase}'.\n"
            "Use the format [x1, y1, x2, y2]."
        ),
        Reg: _asked("Please describe the region ({box}) in details.\nThe region is in the format of [x1, y1, x2, y2]."),
    },
}


def in_own_words(task: Any, family: str) -> object:
    """The task with the family's wording, but for what the user has set. Their own `prompts` keep all of it out."""
    options = _BY_FAMILY.get(family, {}).get(type(task), {})
    unset = {name: value for name, value in options.items() if getattr(task, name) == getattr(type(task), name)}
    has_own_prompts = "prompts" in options and "prompts" not in unset
    return task if has_own_prompts or not unset else replace(task, **unset)
