"""Any other processor, by calling it: once per image size to learn its tokens, and once per sample for the pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_mm.conversation import Boxes, Listing, Part, Picture, Points
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.architecture import why_not_packed, why_not_served
from lit_mm.families.family import Family, InputLayout, ModelInputs, TokenRows, WeightParts, joined
from lit_mm.families.probing import Probe, TokenTypes, Unservable, padded_and_joined, typed
from lit_mm.families.processors import layout_values
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling

_TILE = 448
"""The processor does its own tiling, so `max_tiles` caps the pixels that it is given, at this side per tile."""
_TWO_TOKENS = 96
"""A side that is longer than one token of any model with a native resolution."""


@dataclass(frozen=True)
class _Whole(InputLayout):
    """`images` holds the images end to end, as the processor was given them."""

    token_types: TokenTypes

    def stack(self, tiles: Sequence[Pixels]) -> torch.Tensor:
        return joined(tiles)

    def unstack(self, images: torch.Tensor, tilings: Sequence[Tiling]) -> list[Pixels]:
        parts = images.split([3 * math.prod(tiling.tile) for tiling in tilings])
        return [part.view(*tiling.tile[::-1], 3).numpy() for tiling, part in zip(tilings, parts, strict=True)]

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        types = {name: typed(rows.input_ids, values) for name, values in self.token_types.items()}
        made = {name: value.to(dtype) if value.is_floating_point() else value for name, value in rows.processed.items()}
        return {**types, **made}


class Generic(Family):
    name = "generic"
    weight_parts = WeightParts(
        projector=r"projector|connector|merger|aligner|vision_projection|embed_vision",
        vision=r"vision_tower|vision_model|vision_encoder|visual",
    )

    def __init__(self, processor: Any, config: Any = None) -> None:
        try:
            self._probe = _probe_of(processor, config)
            image_id = _image_id(self._probe, config)
        except Unservable as reason:
            model = config.model_type if config is not None else f"the model of {type(processor).__name__}"
            raise ConfigError(
                f"{model} cannot be served: {reason}. Choose another model, or register a family for this one."
            ) from None
        super().__init__(processor, config)
        self.max_length = self.within_context(self.max_length)
        self.marker = self._probe.marker
        self.image_token = processor.tokenizer.convert_ids_to_tokens(image_id)
        self.reserved = tuple(processor.tokenizer.convert_ids_to_tokens(self._probe.control_ids()))
        self.layout = _Whole(*layout_values(processor.image_processor), self._probe.token_types)
        self.cannot_pack = self._why_not_packed()
        self._texts: dict[Size, ImageText] = {}

    def _why_not_packed(self) -> str | None:
        if self.config is not None and (reason := why_not_packed(self.config)):
            return reason
        if "image_grid_thw" in self._probe.image_input_names:
            return "its positions may have several axes (M-RoPE), which the generic adapter does not build."
        if self._probe.token_types.get("token_type_ids"):
            return "its image tokens attend both ways, and the generic adapter cannot keep that within a sample."
        return None

    @cached_property
    def change_of_frame(self) -> str | None:
        """What the processor does to an image that our boxes do not follow: `crops` or `pads`."""
        return self._probe.change_of_frame()

    @cached_property
    def _takes_several(self) -> bool:
        return self._probe.writes_each_image_alike(between="Z")

    @cached_property
    def _takes_neighbours(self) -> bool:
        return self._probe.writes_each_image_alike(between="")

    def check(self, parts: Sequence[Part]) -> None:
        processor, pictures = type(self.processor).__name__, [isinstance(part, Picture) for part in parts]
        if sum(pictures) > 1 and not self._takes_several:
            raise BadSample(f"it has several images, which {processor} writes in a way that lit_mm does not know.")
        if any(map(all, pairwise(pictures))) and not self._takes_neighbours:
            raise BadSample(f"it has two images in a row, which {processor} writes in a way that lit_mm does not know.")
        has_regions = any(isinstance(part, Boxes | Points | Listing) for part in parts)
        if has_regions and self.change_of_frame == "crops":
            raise BadSample(f"{processor} crops images, so the model may not see its boxes. Register a family for it.")

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        scale = min(1.0, math.sqrt((max_tiles or math.inf) * _TILE**2 / math.prod(size)))
        if max(size) < _TWO_TOKENS and len(self._text_for(size).repeats) == 1:
            scale = _TWO_TOKENS / max(size)  # Mistral 3 crashes on a batch with a single image token.
        width, height = (max(1, int(side * scale)) for side in size)
        return Tiling((width, height), worth=math.ceil(width * height / _TILE**2))

    def image_text(self, tiling: Tiling) -> ImageText:
        return self._text_for(tiling.tile)

    def _text_for(self, size: Size) -> ImageText:
        if size not in self._texts:
            text = self._probe.image_text(size)
            self._texts[size] = ImageText(text, (1,) * text.count(self.image_token))
        return self._texts[size]

    def stand_in(self) -> tuple[Tiling, list[Pixels]]:
        """Of an ordinary size, as some processors refuse an image that is smaller than a patch."""
        return self.tiling((_TWO_TOKENS,) * 2, 1), [np.full((_TWO_TOKENS, _TWO_TOKENS, 3), 255, np.uint8)]

    def process(self, samples: Sequence[Sequence[Pixels]]) -> dict[str, torch.Tensor]:
        images = ([Image.fromarray(np.ascontiguousarray(tile)) for tile in tiles] for tiles in samples)
        return padded_and_joined([self._probe.image_inputs(own) for own in images])


class NarrowGeneric(Generic):
    """The generic family with the default, shorter lists of names for the vision tower's and the projector's weights.

    A weight with any other name counts as the language model's, so it gets that part's rate and adapters.
    """

    name = "generic_narrow"
    weight_parts = WeightParts()


def _probe_of(processor: Any, config: Any) -> Probe:
    if config is not None and (reason := why_not_served(config)):
        raise Unservable(reason)
    if not all(getattr(processor, name, None) for name in ("tokenizer", "image_processor", "image_token")):
        raise ConfigError(
            f"{type(processor).__name__} lacks a tokenizer, an image processor or an image token. "
            "Describe the model with a ModelSpec."
        )
    return Probe(processor)


def _image_id(probe: Probe, config: Any) -> int:
    """Of the token that takes the image's features, which need not be the marker."""
    written, stated = probe.control_ids(), getattr(config, "image_token_id", None)
    if not written or stated not in (None, *written):
        raise Unservable("its processor does not write the model's image token")
    return written[0] if stated is None else int(stated)
