"""The batch of conversations, and its collation from encoded samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_mm.batches.producer import AnyBatch
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import Family, InputLayout, TokenRows, joined
from lit_mm.results import Skipped, Target
from lit_mm.runtime.torch_private import count_of_changes
from lit_mm.text.masking import Tokens
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.device_tiles import LateTile, Shipped, Tile, make_tiles, to_ship
from lit_mm.vision.geometry import Tiling

IGNORE = -100
_PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", "image_pos_index")
_PER_SAMPLE = ("keys", "tasks", "media_type", "prompt_len", "lengths")


@dataclass(frozen=True, slots=True)
class Encoded:
    """One sequence of tokens with its tiles. A filler or a stand-in has no key."""

    key: str
    task: str
    tokens: Tokens
    tiles: Sequence[Tile] = ()
    tilings: Sequence[Tiling] = ()
    """One per image or clip."""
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


class _Stamp(NamedTuple):
    """Which tensor a device's labels were, and how often torch had changed it in place."""

    labels: Tensor
    """Kept alive, so that no later tensor gets its id."""
    id_and_version: tuple[int, int]


def _stamp_of(labels: Tensor) -> _Stamp | None:
    """None on the CPU, where the values tell; and for a tensor made in inference mode, which counts no changes."""
    return None if labels.is_cpu or labels.is_inference() else _Stamp(labels, (id(labels), count_of_changes(labels)))


def _supervised_places(labels: Tensor) -> NDArray[np.intp]:
    """Where the tokens with a loss are, counting row after row."""
    supervised = labels.numpy() != IGNORE
    supervised[:, 0] = False  # Nothing predicts a row's first token.
    return np.flatnonzero(supervised)


def _differ_on_the_cpu(labels: Tensor, places: Tensor) -> bool:
    return not np.array_equal(_supervised_places(labels), places.numpy())


class Batch(AnyBatch):
    """Rows of tokens with their tiles: `model(**batch.model_inputs()).loss`."""

    input_ids: Tensor
    """The tokens: int64 (rows, length), as are `labels`, `attention_mask`, `position_ids` and `image_pos_index`."""
    labels: Tensor
    """Aligned with `input_ids`; -100 where there is no loss."""
    attention_mask: Tensor
    """1 on the samples' tokens, and 0 on padding."""
    position_ids: Tensor
    """Each token's position. They restart at each sample of a packed row."""
    image_pos_index: Tensor
    """-1 on text, and 0 to n-1 over the row's n image and video tokens."""
    num_tiles: Tensor
    """How many tiles each image or clip has."""
    num_image_chunks: Tensor
    """How many tiles each row has."""
    keys: list[list[str]]
    """Each sample's key, as `entry/key`. It has a list per row with an item per sample, as have `tasks`,
    `media_type`, `prompt_len` and `lengths`."""
    tasks: list[list[str]]
    """The name of each sample's task."""
    media_type: list[list[str]]
    """`image`, `video` or `text`."""
    prompt_len: list[list[int]]
    """How many of a sample's tokens come before its last answer."""
    lengths: list[list[int]]
    """How many tokens each sample has."""
    targets: Sequence[Target] = ()
    """In evaluation, the truth for each sample, which metrics take."""
    packed: bool = False
    tilings: Sequence[Tiling] = ()
    processed: Mapping[str, Tensor] = MappingProxyType({})
    """What the generic adapter's processor made of the images."""
    layout: InputLayout
    pad_id: int
    entries: list[str]
    """The names of the entries that the samples come from."""
    prepared: dict[str, Tensor]
    """Small tensors that are worked out with the batch, in its worker, so that a step need not wait on the device.

    They are the layout's own, and five more. `loss_places`: where each supervised token is, counting row after row.
    `loss_samples`: the number of its sample. `sample_entries`: each sample's place in `entries`. `flat_places`: where
    the tokens are that are no padding. `flat_ends`: 0, and where each of the `spans` ends among those.
    """
    spans: list[int]
    """The lengths of all samples, row after row. A stand-in image counts as one."""
    sources: Tensor | None = None
    """Under `resize_on_device`, until `images` is first read: flat uint8, what the tiles will be made from."""
    shipped: Sequence[Shipped] = ()
    """What lies in `sources`."""
    _stamp: _Stamp | None = None

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)
        self._check()
        self._prepare()

    @cached_property
    def images(self) -> Tensor | None:
        """uint8 (tiles, 3, H, W) of all rows in order, or the family's own layout.

        Tiles that the worker has left to the device are made here, on the device where the batch is at that time.
        """
        if self.sources is None:
            return None
        images = self.layout.stack_on_device(make_tiles(self.sources, self.shipped))
        self.sources, self.shipped = None, ()
        return images

    def images_unmade(self) -> Tensor | None:
        """`images`, or a stand-in without values while they are still to be made."""
        if self.sources is None or "images" in vars(self):
            return self.images
        width, height = self.tilings[0].tile
        tiles = sum(tiling.count for tiling in self.tilings)
        return torch.empty((tiles, 3, height, width), dtype=torch.uint8, device="meta")

    def follow_labels(self) -> None:
        """Bring `prepared` up to date with an edit of `labels`. Only an edit on a device makes this wait for it."""
        if self._labels_may_be_edited():
            self._prepare()
            self._stamp = _stamp_of(self.labels)

    def _labels_may_be_edited(self) -> bool:
        places = self.prepared["loss_places"]
        if self.labels.is_cpu:
            return not places.is_cpu or _differ_on_the_cpu(self.labels, places)
        now = _stamp_of(self.labels)
        return now is None or self._stamp is None or now.id_and_version != self._stamp.id_and_version

    def to(self, device: torch.device | str, non_blocking: bool | None = None) -> Self:
        self.follow_labels()
        with torch.inference_mode(False):  # So that torch counts the changes to the moved labels.
            moved = super().to(device, non_blocking)
        moved._stamp = _stamp_of(moved.labels)
        return moved

    def _prepare(self) -> None:
        self.prepared = {}
        host = self if self.input_ids.is_cpu else super().to("cpu")
        places, width = _supervised_places(host.labels), self.labels.shape[1]
        starts = [n * width + sum(row[:at]) for n, row in enumerate(self.lengths) for at in range(len(row) or 1)]
        names = [key.partition("/")[0] for row in self.keys for key in row]
        self.entries = list(dict.fromkeys(names))
        flat_places, self.spans = host._without_padding()
        prepared = {
            "flat_places": torch.from_numpy(flat_places),
            "flat_ends": torch.from_numpy(np.cumsum([0, *self.spans], dtype=np.int32)),
            "loss_places": torch.from_numpy(places),
            "loss_samples": torch.from_numpy(np.searchsorted(starts, places, side="right") - 1),
            "sample_entries": torch.tensor([self.entries.index(name) for name in names], dtype=torch.int64),
            **self.layout.prepare(host.token_rows(host.images_unmade())),
        }
        self.prepared = {name: value.to(self.input_ids.device) for name, value in prepared.items()}

    def _without_padding(self) -> tuple[NDArray[np.intp], list[int]]:
        """The places of all tokens up to the last in each row that matters, and the `spans` that they form."""
        matters = (self.attention_mask.numpy() > 0) | (self.image_pos_index.numpy() >= 0)
        matters |= self.labels.numpy() != IGNORE
        kept = np.logical_or.accumulate(matters[:, ::-1], axis=1)[:, ::-1]
        rows = zip(self.lengths, kept.sum(axis=1).tolist(), strict=True)
        return np.flatnonzero(kept), [span for own, used in rows for span in (*own, used - sum(own)) if span]

    def _check(self) -> None:
        shape = self.input_ids.shape
        for name in _PER_TOKEN:
            value = getattr(self, name)
            if value.dtype != torch.int64 or value.ndim != 2 or value.shape != shape:
                raise ValueError(
                    f"{name} must be int64 of shape {tuple(shape)}, not {value.dtype} {tuple(value.shape)}."
                )
        for name in _PER_SAMPLE:
            if len(self.keys) != shape[0] or list(map(len, getattr(self, name))) != list(map(len, self.keys)):
                raise ValueError(f"{name} must have a list for each of the {shape[0]} rows, with an item per sample.")
        tiles, images = int(self.num_tiles.sum()), self.images_unmade()
        if self.num_image_chunks.shape != shape[:1] or int(self.num_image_chunks.sum()) != tiles:
            raise ValueError(f"num_image_chunks must share the {tiles} tiles among the {shape[0]} rows.")
        if (images is None) != (tiles == 0):
            raise ValueError(f"images must be None exactly when there are no tiles, and there are {tiles}.")
        if images is not None and images.dtype != torch.uint8:
            raise ValueError(f"images must be uint8, not {images.dtype}.")
        if images is not None and images.ndim == 4 and images.shape[:2] != (tiles, 3):
            raise ValueError(f"images must have the shape ({tiles}, 3, H, W), not {tuple(images.shape)}.")

    def pixel_values(self, dtype: torch.dtype = torch.float32) -> Tensor | None:
        """`images`, normalised on the batch's device."""
        if "pixel_values" in self.processed:
            return self.processed["pixel_values"].to(dtype)
        return None if self.images is None else self.layout.normalise(self.images, dtype)

    def model_inputs(self, dtype: torch.dtype = torch.float32, *, flash_attention: bool = False) -> dict[str, Any]:
        """The keyword arguments of the Hugging Face model. For FlashAttention, packed rows become one flat row."""
        return self.layout.inputs(self.token_rows(self.images), dtype, flash_attention)

    def token_rows(self, images: Tensor | None) -> TokenRows:
        return TokenRows(
            input_ids=self.input_ids,
            attention_mask=self.attention_mask,
            labels=self.labels,
            packed_positions=self.position_ids if self.packed else None,
            lengths=self.lengths,
            prompt_len=self.prompt_len,
            images=images,
            tilings=self.tilings,
            processed=self.processed,
            prepared=self.prepared,
        )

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
        rows = self.token_rows(self.images)
        rows = replace(rows, input_ids=ids, attention_mask=mask, labels=None, lengths=self.prompt_len)
        return self.layout.inputs(rows, dtype)

    def shifted(self) -> Shifted:
        """For a model that computes its own loss: `y[i]` is the token after `x[i]`, and counts where `mask` is true."""
        return Shifted(self.input_ids[:, :-1], self.input_ids[:, 1:], self.labels[:, 1:] != IGNORE)

    def loss_terms(self) -> int:
        """Its supervised tokens."""
        return int((self.labels[:, 1:] != IGNORE).sum())

    def __iter__(self) -> Iterator[Tensor]:
        """The per-token tensors. Lightning's `self.log` iterates a batch to learn its size."""
        return (getattr(self, name) for name in _PER_TOKEN)


@dataclass(frozen=True)
class Collator:
    family: Family
    pad_id: int
    image_id: int
    multiple: int
    """Pad to a multiple of this."""
    least: int
    """Pad to at least this length."""
    video_id: int = -1

    @classmethod
    def of(cls, chat_format: ChatFormat, multiple: int = 1, least: int = 0) -> "Collator":
        return cls(chat_format.family, chat_format.pad_id, chat_format.image_id, multiple, least, chat_format.video_id)

    def __call__(
        self,
        rows: Sequence[Sequence[Encoded]],
        skipped: Sequence[Skipped] = (),
        *,
        packed: bool = False,
        stand_in: Encoded | None = None,
    ) -> Batch:
        """`stand_in` is an image that goes into the padding of a batch without one, where it changes no loss."""
        samples = [*(sample for row in rows for sample in row), *filter(None, [stand_in])]
        pixels = self._pixel_fields([sample.tiles for sample in samples if sample.tiles])
        return Batch(**self.text_fields(rows, skipped, packed=packed, stand_in=stand_in), **pixels)

    def text_fields(
        self, rows: Sequence[Sequence[Encoded]], skipped: Sequence[Skipped], *, packed: bool, stand_in: Encoded | None
    ) -> dict[str, object]:
        """The fields of the `Batch`, but for its pixels."""
        used = [sum(len(sample.tokens.ids) for sample in row) for row in rows]
        filled, host = [list(row) for row in rows], used.index(min(used))
        if stand_in is not None:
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
        is_image = (ids == self.image_id) | (ids == self.video_id)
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
        return dict(
            **{name: torch.from_numpy(np.asarray(value, np.int64)) for name, value in arrays.items()},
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
            skipped=skipped,
        )

    def _pixel_fields(self, samples: Sequence[Sequence[Tile]]) -> dict[str, object]:
        tiles = [tile for sample in samples for tile in sample]
        if not tiles:
            return {"images": None, "processed": {}}
        if any(isinstance(tile, LateTile) for tile in tiles):
            arrays, shipped = to_ship(tiles)
            return {"sources": joined(arrays), "shipped": shipped, "processed": {}}
        images = self.family.layout.stack(cast(list[Pixels], tiles))
        return {"images": images, "processed": self.family.process(cast(list[list[Pixels]], samples))}


def stand_in(chat_format: ChatFormat, supervised: bool = False) -> Encoded:
    """The family's stand-in image with its tokens, and one token after them.

    It makes the vision tower run on a rank that drew only text. With `supervised`, its last token carries a loss,
    so that a filler batch gives a finite one.
    """
    tiling, tiles = chat_format.family.stand_in()
    image_tokens = sum(chat_format.family.image_text(tiling).repeats)
    ids = np.array([chat_format.image_id] * image_tokens + [chat_format.pad_id], np.int64)
    counted = np.zeros(len(ids), bool)
    counted[-1] = supervised
    return Encoded("", "", Tokens(ids, counted, len(ids) - 1), tiles, [tiling])
