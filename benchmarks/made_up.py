"""The work of the training benchmark: random weights in Qwen3-VL's shapes, and made-up chats about real images."""

import json
import shutil
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from random import Random
from typing import Any

TOKENIZER_OF = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = "<image>\n"
TURNS = (1, 1, 2, 3)
"""A chat's number of questions is drawn from these."""
MOST_SENTENCES = 16
SHARE_OF_RECEIPTS = 0.2
PIXELS_OF_A_TOKEN = 32 * 32


@dataclass(frozen=True)
class Stack:
    """The blocks of a language model or a tower."""

    depth: int
    width: int
    inner_width: int
    heads: int


@dataclass(frozen=True)
class Shape:
    language: Stack
    tower: Stack
    taps: tuple[int, ...]
    """The tower's blocks whose output also goes to the language model's first blocks."""
    tied: bool
    """Whether the head shares the embeddings' weights."""
    key_heads: int = 8
    vocabulary: int = 151_936
    most_image_tokens: int = 768


SHAPES = {
    "2b": Shape(Stack(28, 2048, 6144, 16), Stack(24, 1024, 4096, 16), (5, 11, 17), tied=True),
    "8b": Shape(Stack(36, 4096, 12288, 32), Stack(27, 1152, 4304, 16), (8, 16, 24), tied=False),
    "shrunken": Shape(
        Stack(2, 64, 64, 2), Stack(2, 64, 64, 2), (0,), tied=True, key_heads=1, vocabulary=51_200, most_image_tokens=96
    ),
}


def write_chats(data: Path, file: Path, count: int) -> None:
    """Chats in LLaVA's format, with COCO's captions as their sentences. A shorter file is the start of a longer one."""
    captions = json.loads((data / "coco/annotations/captions_train2017.json").read_text(encoding="utf-8"))
    sentences = [annotation["caption"].strip() for annotation in captions["annotations"]]
    photos, receipts = _images(data / "coco/train2017"), _images(data / "sroie/img")
    rng, lines = Random(0), []
    for number in range(count):
        messages = _messages(sentences, rng)
        images = receipts if rng.random() < SHARE_OF_RECEIPTS else photos
        lines.append(json.dumps({"id": number, "image": rng.choice(images), "conversations": messages}))
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _images(folder: Path) -> list[str]:
    if not (found := sorted(folder.glob("*.jpg"))):
        raise FileNotFoundError(f"{folder} has no .jpg file.")
    return [str(path.resolve()) for path in found]


def _messages(sentences: list[str], rng: Random) -> list[dict[str, str]]:
    """Most answers have a few sentences, and some have many."""
    messages = []
    for _ in range(rng.choice(TURNS)):
        length = min(int(rng.lognormvariate(mu=1.2, sigma=1.0)) + 1, MOST_SENTENCES)
        answer = rng.choices(sentences, k=length)
        messages.append({"from": "human", "value": rng.choice(sentences)})
        messages.append({"from": "gpt", "value": " ".join(answer)})
    messages[0]["value"] = IMAGE + messages[0]["value"]
    return messages


def write_model(shape: Shape, folder: Path, tokenizer_file: Path | None, device: str) -> None:
    """A checkpoint with its processor. The folder appears only once it is whole."""
    import torch
    from transformers import AutoModelForImageTextToText

    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    processor = _processor(shape, tokenizer_file or _published_tokenizer())
    processor.save_pretrained(unfinished)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(_config(shape, processor.tokenizer), dtype=torch.bfloat16)
    model.save_pretrained(unfinished)
    unfinished.rename(folder)


def _published_tokenizer() -> Path:
    """The cache is asked first, so that a machine without internet does not wait for the Hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(TOKENIZER_OF, "tokenizer.json")
    return Path(cached if isinstance(cached, str) else hf_hub_download(TOKENIZER_OF, "tokenizer.json"))


def _processor(shape: Shape, tokenizer_file: Path) -> Any:
    """SmolVLM's words with Qwen's control tokens, and Qwen's chat template as TRL ships it."""
    from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_file), eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    controls = ("im_start", "im_end", "vision_start", "image_pad", "vision_end", "video_pad")
    tokenizer.add_tokens([f"<|{name}|>" for name in controls], special_tokens=True)
    pixels = {"shortest_edge": 64 * PIXELS_OF_A_TOKEN, "longest_edge": shape.most_image_tokens * PIXELS_OF_A_TOKEN}
    halves = [0.5, 0.5, 0.5]
    template = distribution("trl").locate_file("trl/chat_templates/qwen3_vl.jinja")
    return Qwen3VLProcessor(
        image_processor=Qwen2VLImageProcessor(patch_size=16, size=pixels, image_mean=halves, image_std=halves),
        video_processor=Qwen3VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=template.read_text(encoding="utf-8"),
    )


def _config(shape: Shape, tokenizer: Any) -> Any:
    from transformers import Qwen3VLConfig

    language, tower, id_of = shape.language, shape.tower, tokenizer.convert_tokens_to_ids
    return Qwen3VLConfig(
        text_config={
            "vocab_size": shape.vocabulary,
            "num_hidden_layers": language.depth,
            "hidden_size": language.width,
            "intermediate_size": language.inner_width,
            "num_attention_heads": language.heads,
            "num_key_value_heads": shape.key_heads,
            "head_dim": 128,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 5_000_000.0,
                "mrope_interleaved": True,
                "mrope_section": [24, 20, 20],
            },
        },
        vision_config={
            "depth": tower.depth,
            "hidden_size": tower.width,
            "intermediate_size": tower.inner_width,
            "num_heads": tower.heads,
            "out_hidden_size": language.width,
            "deepstack_visual_indexes": list(shape.taps),
        },
        tie_word_embeddings=shape.tied,
        image_token_id=id_of("<|image_pad|>"),
        video_token_id=id_of("<|video_pad|>"),
        vision_start_token_id=id_of("<|vision_start|>"),
        vision_end_token_id=id_of("<|vision_end|>"),
    )
