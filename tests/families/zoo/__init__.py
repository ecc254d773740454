"""A small model of each architecture, built from a config, with its real processor class and a stand-in tokenizer.

Each module of this folder has a dict `MODELS`: by name, a function that gives a new processor and a new config.
"""

import pkgutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

from lit_mm.families.spec import tiny_tokenizer


def stand_in_tokenizer(*tokens, eos="<|im_end|>", bos=None, **named):
    """The tiny tokenizer with more control `tokens`. Those that are `named` become attributes, as `image_token`."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer().backend_tokenizer,
        extra_special_tokens=named,
        pad_token="<pad>",
        eos_token=eos,
        bos_token=bos,
    )
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def published_template(name):
    """One of the chat templates that TRL's package ships."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def all_models():
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {name: make for module in modules for name, make in module.MODELS.items()}


def built(config, seed=0):
    torch.manual_seed(seed)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def saved(name, folder):
    """A folder that `lit-mm verify` and `model=hf` take."""
    processor, config = all_models()[name]()
    processor.save_pretrained(folder)
    built(config).save_pretrained(folder)
    return folder
