"""The inputs of the Qwen models: images and clips as flat patches, and token positions on three axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from lit_mm.families.family import InputLayout, ModelInputs, TokenRows, joined
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling, Timing

_MODELS_ORDER = 0, 3, 1, 4, 6, 2, 5
"""Token by token, then patch by patch, then colour by colour."""


@dataclass(frozen=True)
class QwenTower:
    """Works out the indexes that a Qwen tower needs for its images' grids. On a device it would wait for each image."""

    patch: int
    merge: int
    table_side: int
    """From Qwen3-VL on: the side of its table of learnt positions. Else 0."""
    window: int
    """Qwen2.5-VL's: the side in pixels of the windows within which most layers attend. Else 0."""

    @classmethod
    def of(cls, config: Any) -> "QwenTower":
        table_side = math.isqrt(getattr(config, "num_position_embeddings", 0))
        return cls(config.patch_size, config.spatial_merge_size, table_side, getattr(config, "window_size", 0))

    def indexes(self, grids: torch.Tensor) -> dict[str, torch.Tensor]:
        """By the names that the tower takes them under. `grids` is (images, 3): patches in time, height and width."""
        from transformers import vision_utils

        of_each = [_patch_indexes(self, *grid) for grid in grids.tolist()]
        found = {name: torch.cat([own[name] for own in of_each]) for name in of_each[0]}
        found["cu_seqlens"] = vision_utils.get_vision_cu_seqlens(grids)
        if self.window:
            windows = vision_utils.get_vision_window_index(grids, self.merge, self.window, self.patch)
            found["window_index"], found["cu_window_seqlens"] = windows
        return found

    def bounds(self, grids: list[list[int]]) -> dict[str, int]:
        """The most patches that attend to each other."""
        whole = {"max_seqlen": max(height * width for _, height, width in grids)}
        return whole | ({"max_window_seqlen": (self.window // self.patch) ** 2} if self.window else {})

    def inputs(self, medium: str, grids: list[list[int]], prepared: Any) -> dict[str, Any]:
        """The model's arguments for `image` or `video`. The grids stay on the host, where the model reads them."""
        indexes = {name: value for name, value in prepared.items() if name.startswith(f"{medium}_")}
        bounds = {f"{medium}_{name}": bound for name, bound in self.bounds(grids).items()}
        return {**indexes, **bounds, f"{medium}_grid_thw": torch.tensor(grids)}


@lru_cache(maxsize=64)
def _patch_indexes(tower: QwenTower, *sides: int) -> dict[str, torch.Tensor]:
    """Those with a row for each patch of one grid. Most images of a dataset share a few grids."""
    from transformers import vision_utils

    grid = torch.tensor([sides])
    found = {"position_ids": vision_utils.get_vision_position_ids(grid, tower.merge)}
    if tower.table_side:
        found["interp_indices"], found["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, tower.table_side, "bilinear", align_corners=True, spatial_merge_size=tower.merge
        )
    return found


@dataclass(frozen=True)
class Patches(InputLayout):
    """`images` is (patches, 3, patch²), in the model's order, and a clip's frames follow each other in it.

    The model's patches span `steps` frames. An image is repeated on the device to fill them.
    """

    patch: int
    merge: int
    steps: int
    image_id: int
    video_id: int
    tower: QwenTower | None
    """None where the model's config is not known."""

    def _blocks(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of a tile's tokens."""
        return height // (self.patch * self.merge), width // (self.patch * self.merge)

    def _grid(self, tiling: Tiling) -> list[int]:
        """Patches along time, height and width."""
        return [math.ceil(tiling.count / self.steps), tiling.tile[1] // self.patch, tiling.tile[0] // self.patch]

    def _split(self, images: torch.Tensor, tilings: Sequence[Tiling]) -> Iterator[tuple[Tiling, torch.Tensor]]:
        """Each tiling with its (tiles, patches, 3, patch²)."""
        counts = [tiling.count * math.prod(tiling.tile) // self.patch**2 for tiling in tilings]
        for tiling, patches in zip(tilings, images.split(counts), strict=True):
            yield tiling, patches.unflatten(0, (tiling.count, -1))

    def _by_patch(self, width: int, height: int) -> tuple[int, ...]:
        """The shape of a tile whose rows and columns are each split into tokens, patches and pixels."""
        rows, columns = self._blocks(width, height)
        return rows, self.merge, self.patch, columns, self.merge, self.patch, 3

    def stack(self, tiles: Sequence[Pixels]) -> torch.Tensor:
        blocks = [tile.reshape(self._by_patch(tile.shape[1], tile.shape[0])) for tile in tiles]
        return joined([block.transpose(_MODELS_ORDER) for block in blocks]).view(-1, 3, self.patch**2)

    def stack_on_device(self, tiles: Sequence[torch.Tensor]) -> torch.Tensor:
        blocks = [tile.reshape(self._by_patch(tile.shape[1], tile.shape[0])) for tile in tiles]
        return torch.cat([block.permute(_MODELS_ORDER).reshape(-1, 3, self.patch**2) for block in blocks])

    def unstack(self, images: torch.Tensor, tilings: Sequence[Tiling]) -> list[Pixels]:
        tiles = []
        for tiling, frames in self._split(images, tilings):
            for patches in frames:
                blocks = patches.view(*self._blocks(*tiling.tile), self.merge, self.merge, 3, self.patch, self.patch)
                tiles.append(blocks.permute(0, 2, 5, 1, 3, 6, 4).reshape(*tiling.tile[::-1], 3).numpy())
        return tiles

    def normalise(self, images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return super().normalise(images[:, :, None], dtype).expand(-1, -1, self.steps, -1).flatten(1)

    def _types(self, ids: torch.Tensor) -> torch.Tensor:
        """0 for text, 1 for an image's token and 2 for a clip's."""
        return (ids == self.image_id) + 2 * (ids == self.video_id)

    def _grids(self, tilings: Sequence[Tiling]) -> dict[str, list[list[int]]]:
        """Under `image` and `video`, where there are some."""
        grids: dict[str, list[list[int]]] = {}
        for tiling in tilings:
            grids.setdefault("video" if tiling.timing else "image", []).append(self._grid(tiling))
        return grids

    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        """Padded rows get their positions too, for the fast path makes one row of them."""
        prepared = super().prepare(rows)
        for medium, values in self._grids(rows.tilings).items():
            prepared[f"{medium}_grid_thw"] = grids = torch.tensor(values)
            if self.tower:
                prepared |= {f"{medium}_{name}": index for name, index in self.tower.indexes(grids).items()}
        plain = rows.packed_positions
        if plain is None:
            plain = torch.arange(rows.input_ids.shape[1]).expand_as(rows.input_ids)
        return prepared | {"position_ids": self._positions(self._types(rows.input_ids) > 0, plain, rows.tilings)}

    def tower_inputs(self, rows: TokenRows) -> ModelInputs:
        inputs: ModelInputs = {}
        for medium, grids in self._grids(rows.tilings).items():
            inputs |= self.tower.inputs(medium, grids, rows.prepared) if self.tower else {}
        return inputs

    def text_inputs(self, rows: TokenRows) -> ModelInputs:
        inputs = super().text_inputs(rows)
        inputs["mm_token_type_ids"] = self._types(rows.input_ids)
        if rows.packed_positions is not None:
            inputs["position_ids"] = rows.prepared["position_ids"].reshape(4, *rows.input_ids.shape)
        return inputs

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        if rows.images is None:
            return {}
        if not any(tiling.timing for tiling in rows.tilings):
            grids = rows.prepared["image_grid_thw"]
            return {"pixel_values": self.normalise(rows.images, dtype), "image_grid_thw": grids}
        parts = list(self._split(rows.images, rows.tilings))
        inputs: ModelInputs = {
            "pixel_values_videos": self._clip_values([frames for tiling, frames in parts if tiling.timing], dtype),
            "video_grid_thw": rows.prepared["video_grid_thw"],
        }
        if stills := [tiles[0] for tiling, tiles in parts if not tiling.timing]:
            tilings = [tiling for tiling in rows.tilings if not tiling.timing]
            inputs |= self.image_inputs(replace(rows, images=torch.cat(stills), tilings=tilings), dtype)
        return inputs

    def _clip_values(self, clips: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        patches = []
        for frames in clips:
            whole = torch.cat([frames, *[frames[-1:]] * (-len(frames) % self.steps)])
            # From (time, step, patch, colour, pixel) to (time and patch, colour, step, pixel).
            patches.append(whole.unflatten(0, (-1, self.steps)).permute(0, 2, 3, 1, 4).flatten(0, 1))
        return super().normalise(torch.cat(patches), dtype).flatten(1)

    def _times(self, timing: Timing) -> list[torch.Tensor]:
        """For each unbroken run of a clip's tokens, how far in time each of its patches is from the run's start."""
        return [torch.arange(math.ceil(len(timing.indexes) / self.steps))]

    def _positions(self, is_media: torch.Tensor, plain: torch.Tensor, tilings: Sequence[Tiling]) -> torch.Tensor:
        """(4, rows, length): the plain positions, which keep packed samples apart, then time, row and column."""
        runs = []
        for tiling in tilings:
            rows, columns = map(torch.arange, self._blocks(*tiling.tile))
            for times in self._times(tiling.timing) if tiling.timing else [torch.arange(1)]:
                offsets = torch.cartesian_prod(times, rows, columns).T
                advance = torch.zeros_like(offsets[:1])
                advance[0, -1] = offsets.max() + 1  # What follows a run starts behind its farthest position.
                runs.append(torch.cat([advance, offsets]))
        # Per token: how far it moves the position of what follows, and its own offsets on the three axes.
        moves = torch.zeros(4, *plain.shape, dtype=torch.int64)
        moves[0] = 1
        if runs:
            moves[:, is_media] = torch.cat(runs, dim=1)
        passed = moves[0].cumsum(dim=1) - moves[0]
        start = passed - passed.gather(1, torch.arange(plain.shape[1]) - plain)
        return torch.cat([plain[None], start + moves[1:]])


@dataclass(frozen=True)
class ClockedPatches(Patches):
    """Qwen2.5-VL's: a clip's positions on the time axis follow its seconds."""

    positions_per_second: int | None
    """None where the model's config is not known. Clips are then not packed, so their positions go unused."""

    def _seconds_per_patch(self, timing: Timing) -> float:
        return self.steps / timing.sampled_fps

    def prepare(self, rows: TokenRows) -> dict[str, torch.Tensor]:
        seconds = [self._seconds_per_patch(tiling.timing) for tiling in rows.tilings if tiling.timing]
        return super().prepare(rows) | ({"second_per_grid_ts": torch.tensor(seconds)} if seconds else {})

    def image_inputs(self, rows: TokenRows, dtype: torch.dtype) -> ModelInputs:
        inputs = super().image_inputs(rows, dtype)
        if any(tiling.timing for tiling in rows.tilings):
            inputs["second_per_grid_ts"] = rows.prepared["second_per_grid_ts"]
        return inputs

    def _times(self, timing: Timing) -> list[torch.Tensor]:
        # In float32 and in the model's order of products, which decide where a time falls next to a whole number.
        interval = (self.positions_per_second or 1) * torch.tensor(self._seconds_per_patch(timing))
        return [(times * interval).long() for times in super()._times(timing)]


@dataclass(frozen=True)
class StampedPatches(Patches):
    """Qwen3-VL's: time stamps in the text part a clip's patches, and each has the positions of an image."""

    def _times(self, timing: Timing) -> list[torch.Tensor]:
        return [torch.arange(1)] * math.ceil(len(timing.indexes) / self.steps)


@dataclass(frozen=True)
class RecurrentPatches(StampedPatches):
    """Qwen3.5's: the kernels of its linear attention keep samples apart only in one flat row, by their boundaries."""

    def inputs(self, rows: TokenRows, dtype: torch.dtype, flash_attention: bool = False) -> ModelInputs:
        return super().inputs(rows, dtype, flash_attention=True)

    def sample_boundaries(self, rows: TokenRows) -> ModelInputs:
        ends = rows.prepared["sample_ends"]
        places = torch.arange(rows.input_ids.numel(), dtype=ends.dtype, device=ends.device)
        samples = torch.searchsorted(ends[1:], places, right=True, out_int32=True)
        return super().sample_boundaries(rows) | {"seq_idx": samples[None]}
