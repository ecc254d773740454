"""What the model's own processor makes of an example."""

from typing import Any

import numpy as np
import torch

from lit_mm.families.chat_format import ChatFormat
from lit_mm.text.templates import Said, Slot
from lit_mm.tools.verify.examples import CLIP_RATE, FRAMES_TAKEN, Example


def reference_inputs(chat_format: ChatFormat, example: Example) -> dict[str, Any] | None:
    """None where the processor has no form for such an example."""
    processor, images = chat_format.family.processor, example.images()
    if _takes_a_suffix(processor) and chat_format.template == chat_format.family.template:
        if len(example.rounds) > 1 or not images:
            return None
        ((question, answer),) = example.rounds
        prompt = str(processor.image_token) * len(images) + question
        return dict(processor(text=[prompt], images=[images], suffix=[answer], return_tensors="pt"))
    text = _with_end_tokens(_text(chat_format, example), chat_format, example)
    # As `apply_chat_template` does: a template that writes the first token gets no second one.
    first = chat_format.tokenizer.bos_token
    options: dict[str, bool] = {"add_special_tokens": False} if first and text.startswith(first) else {}
    if len(images) > 1 and type(processor).__name__ == "PerceptionLMProcessor":
        return _with_joined_tiles(processor(text=[text], images=[images], **options))
    media = _clip_arguments(example) if example.video else {"images": [images] if images else None}
    made = processor(text=[text], return_tensors="pt", **media, **options)
    return {name: value for name, value in made.items() if name != "video_metadata"}


def _clip_arguments(example: Example) -> dict[str, Any]:
    """The processor gets every frame, and chooses among them itself."""
    frames = np.stack([np.asarray(frame) for frame in example.frames()])
    facts = {"total_num_frames": len(frames), "fps": CLIP_RATE, "duration": len(frames) / CLIP_RATE}
    sampling = {"do_sample_frames": True, "num_frames": FRAMES_TAKEN, "fps": None}
    return {"videos": [frames], "video_metadata": [facts], **sampling}


def _with_joined_tiles(made: Any) -> dict[str, Any]:
    """PerceptionLM's processor cannot stack images whose grids differ. Its model takes the tiles in any grouping."""
    tiles = torch.cat(list(made.pop("pixel_values")))
    return {name: torch.as_tensor(value) for name, value in made.items()} | {"pixel_values": tiles[None]}


def tokenizer_ids(chat_format: ChatFormat, example: Example) -> torch.Tensor:
    """For a model without a processor: the ids of the template's text, with one token for each image."""
    text, tokenizer = _with_end_tokens(_text(chat_format, example), chat_format, example), chat_format.tokenizer
    written = bool(tokenizer.bos_token and text.startswith(str(tokenizer.bos_token)))
    return torch.tensor(tokenizer.encode(text, add_special_tokens=not written))


def _takes_a_suffix(processor: Any) -> bool:
    """PaliGemma's has no template. It takes the question, and the answer apart from it."""
    return any(kind.__name__ == "PaliGemmaProcessor" for kind in type(processor).__mro__)


def _text(chat_format: ChatFormat, example: Example) -> str:
    turns = [Said(("user", "assistant")[number % 2], [text]) for number, text in enumerate(example.texts)]
    turns[0] = Said("user", [*[None] * len(example.sizes), *[Slot.VIDEO] * example.video, example.texts[0]])
    template, processor = chat_format.encoder().template, chat_format.family.processor
    messages = [{"role": turn.role, "content": list(map(_typed, turn.content))} for turn in turns]
    if processor is not None and template.typed:
        text = str(processor.apply_chat_template(messages, chat_template=template.source, tokenize=False))
        if not example.video or str(processor.video_token) in text:
            return text
        if template.source == processor.chat_template:  # SmolVLM's knows no clips, so its processor has a second one.
            return str(processor.apply_chat_template(messages, tokenize=False))
    text = template.render(turns)  # The processor would not know where such a template wants the images.
    return text.replace(template.image_token, str(processor.video_token)) if example.video else text


def _typed(part: str | Slot | None) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image" if part is None else "video"}


def _with_end_tokens(text: str, chat_format: ChatFormat, example: Example) -> str:
    """Where a template writes nothing that ends an answer, lit_mm adds a token, so that the model learns to stop."""
    endings = chat_format.encoder().endings
    for answer in example.answers:
        if not text.partition(answer)[2].lstrip().startswith((endings.last, endings.earlier)):
            text = text.replace(answer, answer + endings.last)
    return text
