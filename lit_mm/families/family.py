"""A family owns all that differs between models: its tokens and tiles, its inputs, its packing and its weights."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from PIL import Image

from lit_mm.conversation import Part
from lit_mm.families.video_form import VideoForm
from lit_mm.runtime.components import Spec
from lit_mm.runtime.shared_memory import LEAST_BUFFER, own_lender
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling

if TYPE_CHECKING:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

ModelInputs = dict[str, torch.Tensor | dict[str, torch.Tensor] | bool | int]
"""The keyword arguments of a Hugging Face model."""
LARGE_IMAGES = ((4096, 4096), (4096, 3072), (4096, 2048), (4096, 1024))
"""The sizes with which a family is asked how many tokens an image can take."""


@dataclass(frozen=True)
class WeightParts:
    """Patterns that tell from a weight's name which part of the model it is in."""

    projector: str = "multi_modal_projector|connector|merger"
    vision: str = "vision_tower|vision_model|visual"
    unused: str | None = None
    """What no batch ever runs, such as an audio tower. It never trains."""

    def of(self, name: str) -> str:
        """`unused`, `projector`, `vision` or `language`."""
        if self.unused and re.search(self.unused, name):
            return "unused"
        if re.search(self.projector, name):
            return "projector"
        return "vision" if re.search(self.vision, name) else "language"


@dataclass(frozen=True)
class TokenRows:
    """What a model's inputs are made from. The fields mean what those of `Batch` do."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor | None
    """None in generation, where each row is one prompt, padded on the left."""
    packed_positions: torch.Tensor | None
    """None unless the rows are packed."""
    lengths: Sequence[Sequence[int]]
    prompt_len: Sequence[Sequence[int]]
    """Per row and sample: where its last answer starts."""
    images: torch.Tensor | None
    """In `prepare`, tiles that are left to the device have no values yet: they are (tiles, 3, H, W) on `meta`."""
    tilings: Sequence[Tiling]
    processed: Mapping[str, torch.Tensor]
    prepared: Mapping[str, torch.Tensor]
    """What `InputLayout.prepare` gave for the batch."""


@dataclass(frozen=True)
class InputLayout:
    """How tiles are stored in a batch, and how rows become a model's inputs. It travels with every batch."""

    mean: tuple[float, ...]
    """What is subtracted from each channel of pixels that go from 0 to 1."""
    std: tuple[float, ...]
    """What each channel is then divided by."""
    needs_masks: ClassVar[bool] = False
    """Whether the model's attention is other than plainly causal, so that samples' boundaries cannot replace a mask."""

    def stack(self, tiles: Sequence[Pixels]) -> torch.Tensor:
        """(tiles, 3, H, W), with channels last in memory so that filling it is a plain copy of rows."""
        return joined(tiles).view(len(tiles), *tiles[0].shape).permute(0, 3, 1, 2)

    def stack_on_device(self, tiles: Sequence[torch.Tensor]) -> torch.Tensor:
        """What `stack` gives, of tiles that `resize_on_device` has made. A layout overrides both or neither."""
        return torch.stack(list(tiles)).permute(0, 3, 1, 2)

    def unstack(self, images: torch.Tensor, tilings: Sequence[Tiling]) -> list[Pixels]:
        return list(images.permute(0, 2, 3, 1).numpy())

    def normalise(self, images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        mean, std = (_per_channel(values, images.device) for values in (self.mean, self.std))
        values = images.to(torch.float32, memory_format=torch.contiguous_format)
        return values.sub_(255 * mean).div_(255 * std).to(dtype)

    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        """The small tensors that `inputs` needs, made on the CPU as the batch is.

        `inputs` runs in the step. It would wait for the device if it read a tensor's values, or made one from a list.
        """
        if rows.packed_positions is None:
            return {}
        return {"sample_ends": torch.tensor([0, *np.cumsum(_spans(rows))], dtype=torch.int32)}

    def inputs(self, rows: TokenRows, dtype: torch.dtype, flash_attention: bool = False) -> ModelInputs:
        """For FlashAttention, packed rows become one flat row."""
        if rows.packed_positions is not None and flash_attention:
            flat = _flattened(rows)
            return self.text_inputs(flat) | self.sample_boundaries(rows) | self.image_inputs(flat, dtype)
        return self.text_inputs(rows) | self.image_inputs(rows, dtype)

    def text_inputs(self, rows: TokenRows) -> ModelInputs:
        inputs: ModelInputs = {"input_ids": rows.input_ids}
        if rows.labels is not None:
            inputs["labels"] = rows.labels
        if rows.packed_positions is None:
            return {**inputs, "attention_mask": rows.attention_mask}
        # transformers keeps packed samples apart only when it gets neither a mask nor a cache.
        return {**inputs, "position_ids": rows.packed_positions, "use_cache": False}

    def sample_boundaries(self, rows: TokenRows) -> ModelInputs:
        """Where FlashAttention is to cut the flat row."""
        return boundary_inputs(rows.prepared["sample_ends"], max(_spans(rows)))

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        return {} if rows.images is None else {"pixel_values": self.normalise(rows.images, dtype)}

    def tower_inputs(self, rows: TokenRows) -> ModelInputs:
        """On the fast path: further inputs, which spare the vision tower work that `prepare` has done."""
        return {}


def boundary_inputs(ends: torch.Tensor, longest: int) -> ModelInputs:
    """How transformers is told where the samples of a flat row end."""
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}


def _per_channel(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """(3, 1, 1), filled on the device, as a copy from the CPU would wait for it."""
    return torch.stack([torch.full((1, 1), value, dtype=torch.float32, device=device) for value in values])


def _spans(rows: TokenRows) -> list[int]:
    """The lengths of all samples. The padding of each row counts as one."""
    width = rows.input_ids.shape[1]
    return [length for row in rows.lengths for length in (*row, width - sum(row)) if length]


def _flattened(rows: TokenRows) -> TokenRows:
    per_token = ("input_ids", "attention_mask", "labels", "packed_positions")
    return replace(rows, **{name: getattr(rows, name).reshape(1, -1) for name in per_token})


def thumbnails_first(images: torch.Tensor, tilings: Sequence[Tiling]) -> torch.Tensor:
    """The tiles of a batch with each thumbnail before its grid, as some models take them, and not after it."""
    parts: list[torch.Tensor] = []
    for tiling, tiles in zip(tilings, images.split([tiling.count for tiling in tilings]), strict=True):
        parts += [tiles[-1:], tiles[:-1]] if tiling.thumbnail else [tiles]
    return torch.cat(parts)


def joined(parts: Sequence[Pixels]) -> torch.Tensor:
    """The arrays end to end, flat. In a worker they go straight into the buffer in which they are handed over."""
    size, start = sum(part.size for part in parts), 0
    in_worker = torch.utils.data.get_worker_info() is not None
    buffer = own_lender().empty(size) if in_worker and size >= LEAST_BUFFER else None
    whole = torch.from_numpy(np.empty(size, np.uint8)) if buffer is None else buffer
    flat = whole.numpy()
    for part in parts:
        flat[start : start + part.size].reshape(part.shape)[...] = part
        start += part.size
    return whole


class Family:
    """How one kind of model takes images. A subclass sets `layout`, and gives `tiling` and `image_text`."""

    name: ClassVar[str] = ""
    """What the option `family` and checkpoints call it."""
    model_types: ClassVar[tuple[str, ...]] = ()
    """The `model_type` of each config that it serves."""
    processors: ClassVar[tuple[str, ...]] = ()
    """The processor classes that it serves where there is no config to go by."""
    packs_with: ClassVar[tuple[str, ...]] = ()
    """The `model_type` of each language model with which a test shows that packed samples do not see each other."""
    packs_on_cpu: ClassVar[bool] = True
    """False where only a GPU's kernels keep packed samples apart."""
    weight_parts: ClassVar[WeightParts] = WeightParts()

    processor: Any = None
    config: Any = None
    """The model's transformers config, where it is known."""
    tokenizer: "PreTrainedTokenizerBase"
    template: str | None
    """The model's own chat template."""
    image_token: str
    """The token whose places the image's features fill."""
    marker: str | None = None
    """What the template writes for an image, where that is not the image token."""
    layout: InputLayout
    """How tiles are stored and normalised."""
    reserved: tuple[str, ...] = ()
    """Tokens of `image_text` that the tokenizer may not flag as special."""
    codec: Spec = "plain"
    """How the model wrote boxes in its own training, which is the default."""
    max_length: int = 8192
    """The default of that option."""
    image_tokens: int | None = None
    """The default of that option, where it is less than three quarters of `max_length`."""
    cannot_pack: str | None = None
    """Why samples that share a row would see each other, where they would."""
    video: VideoForm | None = None
    """How the model takes a clip, where it has a way of its own."""

    def __init__(self, processor: Any, config: Any = None) -> None:
        self.processor, self.config, self.tokenizer = processor, config, processor.tokenizer
        self.template = processor.chat_template or self.tokenizer.chat_template
        self.image_token = str(processor.image_token)

    @classmethod
    def suits(cls, processor: Any) -> bool:
        """False leaves a processor, whose settings this family cannot follow, to the generic one."""
        return True

    @property
    def packing_is_proven(self) -> bool:
        if self.cannot_pack or self.config is None or self.config.model_type not in self.model_types:
            return False
        return self.config.get_text_config().model_type in self.packs_with

    @property
    def cannot_resize_on_device(self) -> str | None:
        """Why the tiles must be made in the worker, where they must."""
        if type(self).process is not Family.process:
            return "its processor needs the finished tiles in the worker"
        stacking = next(kind for kind in type(self.layout).__mro__ if {"stack", "stack_on_device"} & set(vars(kind)))
        return None if "stack_on_device" in vars(stacking) else "its layout has a `stack` and no `stack_on_device`"

    def text_of(self, ids: Sequence[int]) -> str:
        """The tokens as they are spelt, control tokens included."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        """How an image of this size is cut into tiles.

        `max_tiles` caps the grid; a thumbnail comes on top. None stands for the model's own limit.
        """
        raise NotImplementedError

    def cap_within(self, tokens: float, max_tiles: int | None) -> int | None:
        """The largest cap up to `max_tiles` under which an image takes no more than `tokens`, or else the smallest."""

        def most_tokens(cap: int | None) -> int:
            return max(self.tokens_of(self.tiling(size, cap)) for size in LARGE_IMAGES)

        def most_tiles(cap: int | None) -> int:
            return max(self.tiling(size, cap).budget for size in LARGE_IMAGES)

        if most_tokens(max_tiles) <= tokens or most_tokens(max_tiles) == most_tokens(1):
            return max_tiles
        cap = max(1, bisect_right(range(1, most_tiles(max_tiles)), tokens, key=most_tokens))
        return min(cap, most_tiles(cap))  # An image of another shape could use the tiles that these leave.

    def tokens_of(self, tiling: Tiling) -> int:
        """How many image tokens an image or a clip takes."""
        return sum(self.media_text(tiling).repeats)

    def within_context(self, length: int) -> int:
        """That many tokens, or fewer if the config says that the model has learnt fewer positions."""
        text = self.config and self.config.get_text_config()
        return min(length, getattr(text, "max_position_embeddings", None) or length)

    def frame_tiling(self, size: Size) -> Tiling:
        """Of one frame of a video that goes in as images."""
        return self.tiling(size, 1)

    def crop_tiling(self) -> Tiling:
        """Of a crop of one object, which gets one whole tile whatever its size."""
        return replace(self.tiling((4096, 4096), 1), fit="pad", crop=True)

    def among_others(self, tiling: Tiling) -> Tiling:
        """What becomes of an image's tiling in a sample that has more images."""
        return tiling

    def stand_in(self) -> tuple[Tiling, list[Pixels]]:
        """The cheapest image that makes the vision tower run. It is white: Idefics3 drops one that normalises to 0."""
        tiling = self.tiling((1, 1), 1)
        width, height = tiling.tile
        return tiling, [np.full((height, width, 3), 255, np.uint8)] * tiling.count

    def image_text(self, tiling: Tiling) -> ImageText:
        """The tokens that stand for an image with this tiling."""
        raise NotImplementedError

    def media_text(self, tiling: Tiling) -> ImageText:
        """Of an image or a clip."""
        if tiling.timing is None or self.video is None:
            return self.image_text(tiling)
        return self.video.text(tiling, tiling.timing)._replace(video=True)

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels] | None:
        """The tiles as the model's own processor makes them, or None where it has no say."""
        return None

    def serving(self, max_tiles: int | None) -> Mapping[str, object] | None:
        """The settings with which the model's image processor tiles as `tiling` does, or None where it has none."""
        return None if max_tiles else {}

    def check(self, parts: Sequence[Part]) -> None:
        """Raise `BadSample` for a conversation of these parts, if the model cannot be given it."""

    def process(self, samples: Sequence[Sequence[Pixels]]) -> dict[str, torch.Tensor]:
        """Model inputs that cannot be made on the device, from the uint8 tiles of each sample that has some."""
        return {}
