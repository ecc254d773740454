"""How one model's conversations are written and read back: its tokenizer, its templates and its box codec."""

import re

import numpy as np

from lit_mm.errors import ConfigError, warn
from lit_mm.families.family import Family
from lit_mm.families.spec import ModelSpec
from lit_mm.results import Prediction, Target
from lit_mm.runtime import components
from lit_mm.runtime.components import Spec
from lit_mm.samples import Object, hull
from lit_mm.text.codecs import CODECS, Codec
from lit_mm.text.masking import TextEncoder
from lit_mm.text.templates import BUILT_IN, ChatTemplate, template_source
from lit_mm.text.vocabulary import Vocabulary
from lit_mm.vision.geometry import transform


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


class ChatFormat:
    def __init__(self, family: Family, template: str | None = None, codec: Spec | None = "plain") -> None:
        self.family, self.tokenizer = family, family.tokenizer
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
            self._encoders[template] = TextEncoder(chat, self.vocabulary, self.image_id, self.video_id, wrapped)
        return self._encoders[template]

    def stop_ids(self, template: str | None = None) -> list[int]:
        ids = *map(self.vocabulary.controls.get, self.encoder(template).endings.stops), self.tokenizer.eos_token_id
        return list(dict.fromkeys(number for number in ids if number is not None))

    def read(self, ids: list[int], target: Target) -> Prediction:
        """What a model's new tokens say, with boxes and points in pixels of the original image."""
        stops = np.flatnonzero(np.isin(ids, self.stop_ids(target.template)))
        text = self.family.text_of(ids[: stops[0]] if len(stops) else ids)
        ending = self.encoder(target.template).end_text
        # An ending for which the tokenizer has no token of its own is spelt out.
        text, ended, _ = (text, "", "") if ending in self.vocabulary.controls else text.partition(ending)
        text, finished = text.strip(), bool(len(stops) or ended)
        if target.answers and not any("</think>" in answer.text for answer in target.answers):
            text = without_reasoning(text)
        if target.to_original is None or target.input_size is None:
            return Prediction(text, finished=finished)
        shapes, parsed = self.codec.parse(text, target.input_size, 8 if target.oriented else 4)
        objects, points = [], []
        for label, shape in shapes:
            moved = transform(target.to_original, shape)
            if len(moved) == 2:
                points.append((moved[0], moved[1]))
            else:
                objects.append(Object(label, hull(moved), quad=moved if len(moved) == 8 else None))
        return Prediction(text, tuple(objects), tuple(points), finished, parsed)
