"""The batch, and its collation from encoded samples."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_mm.encoding.language import Language
from lit_mm.families.family import Family, PixelLayout
from lit_mm.results import Skipped, Target
from lit_mm.text.masking import Tokens
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.tiling import Tiling

IGNORE = -100
_PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", "image_pos_index")
_PER_SAMPLE = ("keys", "tasks", "media_type", "prompt_len", "lengths")
_COUNTS = ("num_tiles", "num_image_chunks")


@dataclass(frozen=True, slots=True)
class Encoded:
    key: str
    task: str
    tokens: Tokens
    tiles: Sequence[Pixels] = ()
    tilings: Sequence[Tiling] = ()
    """One per image."""
    truncated: bool = False
    target: Target | None = None
    video: bool = False

    @property
    def media_type(self) -> str:
        return "video" if self.video else ("text", "image", "multi_image")[min(len(self.tilings), 2)]


class Shifted(NamedTuple):
    x: Tensor
    y: Tensor
    mask: Tensor


class Batch:
    """Rows of tokens with their tiles. A plain class: precision plugins refuse or recast dataclasses."""

    input_ids: Tensor
    """int64 (rows, length), as are the next four."""
    labels: Tensor
    """Aligned with `input_ids`; -100 where there is no loss."""
    attention_mask: Tensor
    position_ids: Tensor
    """They restart at each sample of a packed row."""
    image_pos_index: Tensor
    """-1 on text, and 0 to n-1 over the row's n image tokens."""
    images: Tensor | None
    """uint8 (tiles, 3, H, W) of all rows in order, or the family's own layout."""
    num_tiles: Tensor
    """Per image."""
    num_image_chunks: Tensor
    """Tiles per row."""
    keys: list[list[str]]
    """A list per row with an item per sample, as are the next four."""
    tasks: list[list[str]]
    media_type: list[list[str]]
    prompt_len: list[list[int]]
    lengths: list[list[int]]
    targets: Sequence[Target] = ()
    """One per sample, in evaluation."""
    skipped: Sequence[Skipped] = ()
    """The bad samples met while making this batch."""
    truncated: Sequence[str] = ()
    """The keys of the samples that were shortened to fit."""
    weight: int = 1
    """0 for a filler, which keeps ranks in step in evaluation. It has no keys or targets; ignore its loss."""
    packed: bool = False
    tilings: Sequence[Tiling] = ()
    processed: Mapping[str, Tensor] = MappingProxyType({})
    """What the generic adapter's processor made of the images."""
    layout: PixelLayout
    pad_id: int

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)
        self._check()

    def _check(self) -> None:
        shape = self.input_ids.shape
        for name in _PER_TOKEN:
            value = getattr(self, name)
            if value.dtype != torch.int64 or value.ndim != 2 or value.shape != shape:
                raise ValueError(
                    f"{name} must be int64 of shape {tuple(shape)}, not {value.dtype} {tuple(value.shape)}."
                )
        for name in _PER_SAMPLE:
            if [len(row) for row in getattr(self, name)] != [len(row) for row in self.keys] or len(self.keys) != shape[
                0
            ]:
                raise ValueError(f"{name} must have a list for each of the {shape[0]} rows, with an item per sample.")
        tiles = int(self.num_tiles.sum())
        if self.num_image_chunks.shape != shape[:1] or int(self.num_image_chunks.sum()) != tiles:
            raise ValueError(f"num_image_chunks must share the {tiles} tiles among the {shape[0]} rows.")
        if (self.images is None) != (tiles == 0):
            raise ValueError(f"images must be None exactly when there are no tiles, and there are {tiles}.")
        if self.images is not None and self.images.dtype != torch.uint8:
            raise ValueError(f"images must be uint8, not {self.images.dtype}.")
        if self.images is not None and self.images.ndim == 4 and self.images.shape[:2] != (tiles, 3):
            raise ValueError(f"images must have the shape ({tiles}, 3, H, W), not {tuple(self.images.shape)}.")

    def pixel_values(self, dtype: torch.dtype = torch.float32) -> Tensor | None:
        """`images`, normalised on the batch's device."""
        if "pixel_values" in self.processed:
            return self.processed["pixel_values"].to(dtype)
        return None if self.images is None else self.layout.normalise(self.images, dtype)

    def model_inputs(self, dtype: torch.dtype = torch.float32, *, flash_attention: bool = False) -> dict[str, Any]:
        """The keyword arguments of the Hugging Face model. For FlashAttention, packed rows become one flat row."""
        text: dict[str, Any] = {"input_ids": self.input_ids, "labels": self.labels}
        if not self.packed:
            text["attention_mask"] = self.attention_mask
        else:
            # transformers keeps packed samples apart only when it gets neither a mask nor a cache.
            text["position_ids"] = self.position_ids
            if flash_attention:
                text = {name: value.reshape(1, -1) for name, value in text.items()} | self._segments()
            text["use_cache"] = False
        return self.layout.inputs(self, text, dtype)

    def _segments(self) -> dict[str, Any]:
        spans = [n for row in self.lengths for n in (*row, self.input_ids.shape[1] - sum(row)) if n]
        ends = torch.tensor([0, *np.cumsum(spans)], dtype=torch.int32, device=self.input_ids.device)
        return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": max(spans), "max_length_k": max(spans)}

    def prompts(self) -> tuple[Tensor, Tensor]:
        """Ids and attention mask of each row up to where its last answer starts, padded on the left."""
        if self.packed:
            raise ValueError("packed rows cannot be generated from. Val, test and predict batches are never packed.")
        lengths = [row[0] if row else int(self.attention_mask[n].sum()) for n, row in enumerate(self.prompt_len)]
        ids = self.input_ids.new_full((len(lengths), max(lengths)), self.pad_id)
        mask = torch.zeros_like(ids)
        for row, length in enumerate(lengths):
            ids[row, -length:], mask[row, -length:] = self.input_ids[row, :length], 1
        return ids, mask

    def generation_inputs(self, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
        """The keyword arguments of `model.generate`."""
        ids, mask = self.prompts()
        return self.layout.inputs(self, {"input_ids": ids, "attention_mask": mask}, dtype)

    def shifted(self) -> Shifted:
        """For a model that computes its own loss: `y[i]` is the token after `x[i]`, and counts where `mask` is true."""
        return Shifted(self.input_ids[:, :-1], self.input_ids[:, 1:], self.labels[:, 1:] != IGNORE)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        moved = copy.copy(self)
        vars(moved).update({name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)})
        moved.processed = {name: change(value) for name, value in self.processed.items()}
        return moved

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return self._mapped(lambda value: value.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory)

    def __iter__(self) -> Iterator[Tensor]:
        """The per-token tensors. Lightning's `self.log` iterates a batch to learn its size."""
        return (getattr(self, name) for name in _PER_TOKEN)

    def __getstate__(self) -> dict[str, Any]:
        """Small tensors leave a worker as arrays: each tensor would cost a shared memory file of its own."""
        if torch.utils.data.get_worker_info() is None:
            return vars(self)
        return {**vars(self), **{name: getattr(self, name).numpy() for name in (*_PER_TOKEN, *_COUNTS)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({n: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for n, v in state.items()})


@dataclass(frozen=True)
class Collator:
    family: Family
    pad_id: int
    image_id: int
    multiple: int = 8
    least: int = 0
    """Pad to at least this length."""

    @classmethod
    def of(cls, language: Language, multiple: int = 8, least: int = 0) -> "Collator":
        return cls(language.family, language.pad_id, language.image_id, multiple, least)

    def __call__(
        self, rows: Sequence[Sequence[Encoded]], *, packed: bool = False, stand_in: Encoded | None = None, **more: Any
    ) -> Batch:
        """`stand_in` is an image that goes into the padding of a batch without one, where it changes no loss."""
        used = [sum(len(sample.tokens.ids) for sample in row) for row in rows]
        filled, host = [list(row) for row in rows], used.index(min(used))
        if stand_in is not None and not any(sample.tiles for row in rows for sample in row):
            filled[host].append(stand_in)
        longest = max(self.least, *(sum(len(sample.tokens.ids) for sample in row) for row in filled))
        shape = len(rows), -(-longest // self.multiple) * self.multiple
        ids, labels = np.full(shape, self.pad_id, np.int64), np.full(shape, IGNORE, np.int64)
        positions = np.tile(np.arange(shape[1]), (shape[0], 1))
        for number, row in enumerate(filled):
            start = 0
            for sample in row:
                tokens, end = sample.tokens, start + len(sample.tokens.ids)
                ids[number, start:end] = tokens.ids
                labels[number, start:end] = np.where(tokens.supervised, tokens.ids, IGNORE)
                if packed and end <= used[number]:
                    positions[number, end:] -= end - start
                start = end
        is_image = ids == self.image_id
        tiles = [tile for row in filled for sample in row for tile in sample.tiles]
        tilings = [tiling for row in filled for sample in row for tiling in sample.tilings]
        arrays = {
            "input_ids": ids,
            "labels": labels,
            "attention_mask": np.arange(shape[1]) < np.array(used)[:, None],
            "position_ids": positions,
            "image_pos_index": np.where(is_image, is_image.cumsum(axis=1) - 1, -1),
            "num_tiles": [tiling.count for tiling in tilings],
            "num_image_chunks": [sum(len(sample.tiles) for sample in row) for row in filled],
        }
        real = [[sample for sample in row if sample.key] for row in rows]
        samples = [sample for row in real for sample in row]
        return Batch(
            **{name: torch.from_numpy(np.asarray(value, np.int64)) for name, value in arrays.items()},
            images=self.family.layout.stack(tiles) if tiles else None,
            processed=self.family.process(tiles) if tiles else {},
            keys=[[sample.key for sample in row] for row in real],
            tasks=[[sample.task for sample in row] for row in real],
            media_type=[[sample.media_type for sample in row] for row in real],
            prompt_len=[[sample.tokens.answer_start for sample in row] for row in real],
            lengths=[[len(sample.tokens.ids) for sample in row] for row in real],
            targets=[sample.target for sample in samples if sample.target],
            truncated=[sample.key for sample in samples if sample.truncated],
            weight=int(bool(samples)),
            packed=packed,
            tilings=tilings,
            layout=self.family.layout,
            pad_id=self.pad_id,
            **more,
        )
