"""How one model's conversations are written and read back: its tokenizer, its templates and its box codec."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch

from lit_mm.errors import ConfigError, warn
from lit_mm.families.family import Family
from lit_mm.families.spec import ModelSpec
from lit_mm.families.wording import in_own_words
from lit_mm.results import Prediction, Target
from lit_mm.runtime import components
from lit_mm.runtime.components import Spec
from lit_mm.samples import Object, hull
from lit_mm.tasks.traits import traits_of
from lit_mm.text.codecs import CODECS, Codec
from lit_mm.text.loops import is_looping
from lit_mm.text.masking import TextEncoder
from lit_mm.text.templates import BUILT_IN, ChatTemplate, template_source
from lit_mm.text.vocabulary import Vocabulary
from lit_mm.vision.geometry import transform


def without_reasoning(text: str, end: str = "</think>") -> str:
    return text.rpartition(end)[2].strip()


def _bare(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(" ,;:.[]")


def _category_of(label: str, asked: Sequence[str]) -> str:
    """The category that a label names, whatever case, spacing and punctuation a model or its tokenizer gave it."""
    if label in asked:
        return label
    same_letters = (name for name in asked if name.casefold() == label.casefold())
    return next(same_letters, None) or next((name for name in asked if _bare(name) == _bare(label) != ""), label)


class ChatFormat:
    def __init__(
        self, family: Family, template: str | None = None, codec: Spec | None = None, own_prompts: bool = True
    ) -> None:
        self.family, self.tokenizer, self._own_prompts = family, family.tokenizer, own_prompts
        self.template = template or family.template
        known = self.tokenizer.get_added_vocab()
        self.codec: Codec = components.build(codec or family.codec, CODECS, "codec", known_tokens=known)
        if isinstance(family, ModelSpec) and self.template in BUILT_IN:
            # Its model is built to fit the tokenizer. A checkpoint's is not, and gets these tokens spelt out.
            self.tokenizer.add_tokens(re.findall(r"<\|\w+\|>", BUILT_IN[self.template]), special_tokens=True)
        if missing := [token for token in self.codec.tokens() if token not in known]:
            self.tokenizer.add_tokens(missing, special_tokens=True)
            warn(f"the codec added {len(missing)} tokens. The model needs resize_token_embeddings(len(dm.tokenizer)).")
        video_token = family.video.token if family.video else family.image_token
        reserved = (family.image_token, video_token, *family.reserved, *self.codec.tokens())
        self.vocabulary = Vocabulary(self.tokenizer, reserved)
        self.image_id = self.vocabulary.controls[family.image_token]
        self.video_id = self.vocabulary.controls.get(video_token, self.image_id)
        """Of the token that takes a clip's features. It is the image token's where the model has no other."""
        self.pad_id: int = next(
            n for n in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0) if n is not None
        )
        self._encoders: dict[str, TextEncoder] = {}

    @property
    def has_own_codec(self) -> bool:
        """False only where the model is known to have learnt another form of boxes."""
        own = components.factory_of(self.family.codec, CODECS, "codec")
        return own is CODECS["plain"] or isinstance(self.codec, own)

    def worded(self, task: object) -> object:
        """The task as this model is to be asked it. A model's prompts for boxes ask for its own form of them."""
        suits = self.has_own_codec or "objects" not in traits_of(task).needs
        return in_own_words(task, self.family.name) if self._own_prompts and suits else task

    def encoder(self, template: str | None = None) -> TextEncoder:
        template = template or self.template
        if not isinstance(template, str):
            raise ConfigError(
                f"the model has no chat template. Set `template` to one of {', '.join(BUILT_IN)}, or a Jinja file."
            )
        if template not in self._encoders:
            source, marker = template_source(template), self.family.marker or self.family.image_token
            name = f"the chat template {template}" if source != template else "the given chat template"
            if source == self.family.template:
                name = "the model's chat template"
            video = self.family.video
            video_marker, wrapped = (video.marker, video.wrapped_marker) if video else (None, None)
            chat = ChatTemplate(source, self.tokenizer, marker, name, video_marker)
            self._encoders[template] = TextEncoder(
                chat, self.vocabulary, self.image_id, self.video_id, wrapped, self._own_prompts
            )
        return self._encoders[template]

    def stop_ids(self, template: str | None = None) -> list[int]:
        ids = *map(self.vocabulary.controls.get, self.encoder(template).endings.stops), self.tokenizer.eos_token_id
        return list(dict.fromkeys(number for number in ids if number is not None))

    def read(self, ids: list[int], target: Target) -> Prediction:
        """What a model's new tokens say, with boxes and points in pixels of the original image."""
        stops = np.flatnonzero(np.isin(ids, self.stop_ids(target.template)))
        said = ids[: stops[0]] if len(stops) else ids
        text = self.family.text_of(said)
        encoder = self.encoder(target.template)
        ending = encoder.end_text
        # An ending for which the tokenizer has no token of its own is spelt out.
        text, ended, _ = (text, "", "") if ending in self.vocabulary.controls else text.partition(ending)
        text, finished = text.strip(), bool(len(stops) or ended)
        for end in filter(None, ("</think>", encoder.template.reasoning_end)):
            if target.answers and not any(end in answer.text for answer in target.answers):
                text = without_reasoning(text, end)
        if target.to_original is None or target.input_size is None:
            return Prediction(text, finished=finished)
        shapes, parsed = self.codec.parse(text, target.input_size, 8 if target.oriented else 4)
        if looped := bool(shapes and is_looping(torch.tensor([said]))):
            shapes, parsed = shapes[:-1], True  # The last is a repeat, and may have been ended within a number.
        objects, points = [], []
        for label, shape in dict.fromkeys(shapes):
            moved = transform(target.to_original, shape)
            if len(moved) == 2:
                points.append((moved[0], moved[1]))
            else:
                category = _category_of(label, target.categories)
                objects.append(Object(category, hull(moved), quad=moved if len(moved) == 8 else None))
        if not (parsed or shapes or target.objects):  # Words are a fit answer where the true one is in words too.
            parsed = not any(self.codec.parse(answer.text, target.input_size)[1] for answer in target.answers)
        return Prediction(text, tuple(objects), tuple(points), finished, parsed, looped=looped)
