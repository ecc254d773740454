"""An export's README.md: the lines that give the model, in plain transformers, what training gave it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent


@dataclass
class Usage:
    """How to ask the model what one train entry taught it."""

    task: str | None
    prompts: Sequence[str]
    instruction: str = ""
    options: dict[str, object] = field(default_factory=dict)
    """For the processor, with every image."""
    planned: bool = False
    """Whether the family's `plan` is called for each image."""
    max_tiles: int | None = None
    place: float | None = None
    """Where the image is padded to its canvas: 0 puts it at the top left, 0.5 in the centre."""
    template_file: str | None = None
    opening: tuple[str, str] | None = None
    """How the template's generation prompt ends, and what training had there instead, where the two differ."""


@dataclass(frozen=True)
class AdapterBase:
    """The model that an exported adapter goes on."""

    name: str
    revision: str | None
    vocabulary: int | None
    """The number of tokens, where training made room for more than the base has."""


_HEAD = """\
---
library_name: {library}
pipeline_tag: image-text-to-text
---

# A model fine-tuned with lit_mm

Set `FOLDER` to this folder. These lines need no lit_mm, and give the model an image and a prompt as its test run did.
`TASKS` has an item for each dataset that it was trained on. Any of an item's prompts will do; fill in a word in braces.
"""

_LOADING = """\
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

FOLDER = "."
processor = AutoProcessor.from_pretrained(FOLDER)
model = AutoModelForImageTextToText.from_pretrained(FOLDER)
"""

_ADAPTER_LOADING = """\
import torch
from peft import PeftModel
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

FOLDER = "."
processor = AutoProcessor.from_pretrained(FOLDER)
base = AutoModelForImageTextToText.from_pretrained({name!r}, revision={revision!r}, dtype=torch.float32)
{resize}base.generation_config = GenerationConfig.from_pretrained(FOLDER)
model = PeftModel.from_pretrained(base, FOLDER)
"""

_PADDED = """\
def padded(image, canvas, place):
    scale = min(canvas[0] / image.width, canvas[1] / image.height)
    width, height = (max(1, round(side * scale)) for side in image.size)
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, image.height, image.width, 3)
    pixels = pixels.permute(0, 3, 1, 2)
    pixels = torch.nn.functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
    page = Image.new("RGB", canvas, {fill})
    corner = int(place * (canvas[0] - width)), int(place * (canvas[1] - height))
    page.paste(Image.fromarray(pixels[0].permute(1, 2, 0).numpy()), corner)
    return page
"""

_READ = """\
def inputs_for(path, name, prompt=None):
    task = TASKS[name]
    prompt = task["prompts"][0] if prompt is None else prompt
    image, options = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), task.get("options", {})
"""
_INSTRUCT = """\
    if "instruction" in task:
        prompt += "\\n" + task["instruction"]
"""
_PLAN = """\
    if "max_tiles" in task:
        canvas, for_image = plan(image, task["max_tiles"])
        options = {**options, **for_image}
"""
_PAD = """\
    if "place" in task:
        image = padded(image, canvas, task["place"])
"""
_CHAT = """\
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
"""
_RENDER = """\
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
"""
_RENDER_OWN = """\
    template = open(f"{FOLDER}/{task['template']}", encoding="utf-8").read() if "template" in task else None
    text = processor.apply_chat_template(chat, template, add_generation_prompt=True)
"""
_REOPEN = """\
    if "opening" in task:
        written, trained = task["opening"]
        text = text.removesuffix(written) + trained
"""
_ASK = """\
    has_bos = text.startswith(processor.tokenizer.bos_token or "\\0")
    return processor(text=[text], images=[[image]], add_special_tokens=not has_bos, return_tensors="pt", **options)


def ask(path, name, prompt=None, max_new_tokens=256):
    inputs = inputs_for(path, name, prompt).to(model.device, model.dtype)
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    ids = model.generate(**inputs, **greedy, max_new_tokens=max_new_tokens)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], clean_up_tokenization_spaces=False)
"""

_LIMITS = """\
The answer keeps its control tokens, as boxes may be written with them. Coordinates refer to the image as the model
sees it, padding included. The lines cover one image and one question. Training gave a sample fewer tiles where it
would not have fitted `max_length`, and laid transparent images on white.
"""


def _item(usage: Usage) -> dict[str, object]:
    values = {
        "task": usage.task,
        "prompts": list(usage.prompts),
        "instruction": usage.instruction or None,
        "options": usage.options or None,
        "place": usage.place,
        "template": usage.template_file,
        "opening": usage.opening,
    }
    item: dict[str, object] = {key: value for key, value in values.items() if value is not None}
    return {**item, "max_tiles": usage.max_tiles} if usage.planned else item


def _table(items: Mapping[str, Mapping[str, object]]) -> str:
    lines = []
    for name, item in items.items():
        lines += [f"    {name!r}: {{", *(f"        {key!r}: {value!r}," for key, value in item.items()), "    },"]
    return "\n".join(["TASKS = {", *lines, "}\n"])


def _loading(base: AdapterBase | None) -> str:
    if base is None:
        return _LOADING
    resize = f"base.resize_token_embeddings({base.vocabulary}, mean_resizing=False)\n" if base.vocabulary else ""
    return _ADAPTER_LOADING.format(name=base.name, revision=base.revision, resize=resize)


def _code(usages: Mapping[str, Usage], plan: str, fill: tuple[int, ...], base: AdapterBase | None) -> str:
    """With only the steps that some entry needs."""
    items = {name: _item(usage) for name, usage in usages.items()}
    keys = {key for item in items.values() for key in item}
    steps = [
        _READ,
        _INSTRUCT * ("instruction" in keys),
        _PLAN * ("max_tiles" in keys),
        _PAD * ("place" in keys),
        _CHAT,
        _RENDER_OWN if "template" in keys else _RENDER,
        _REOPEN * ("opening" in keys),
        _ASK,
    ]
    parts = [
        f"{_loading(base)}\n{_table(items)}",
        f"def plan(image, max_tiles):\n{indent(plan.strip(), '    ')}\n" * ("max_tiles" in keys),
        _PADDED.format(fill=fill) * ("place" in keys),
        "".join(steps),
    ]
    return "\n\n".join(filter(None, parts))


def model_card(
    usages: Mapping[str, Usage], plan: str, fill: tuple[int, ...], gaps: Sequence[str], base: AdapterBase | None
) -> str:
    """`fill` is the colour of padding. `gaps` say what neither the processor nor the card's lines reproduce."""
    name, usage = next(iter(usages.items()))
    question = "" if usage.prompts else ', "Your question?"'
    parts = [
        _HEAD.format(library="peft" if base else "transformers"),
        f"```python\n{_code(usages, plan, fill, base)}```\n",
        f'For example: `ask("photo.jpg", {name!r}{question})`.\n',
        _LIMITS,
    ]
    if gaps:
        parts += ["## What differs from training\n", "".join(f"- {gap}\n" for gap in gaps)]
    return "\n".join(parts)
