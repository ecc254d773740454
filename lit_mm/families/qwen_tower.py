"""The indexes that a Qwen tower works out from its images' grids. On a device it would wait for each image."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class QwenTower:
    """What the indexes depend on."""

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

    def indexes(self, grids: Tensor) -> dict[str, Tensor]:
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
def _patch_indexes(tower: QwenTower, *sides: int) -> dict[str, Tensor]:
    """Those with a row for each patch of one grid. Most images of a dataset share a few grids."""
    from transformers import vision_utils

    grid = torch.tensor([sides])
    found = {"position_ids": vision_utils.get_vision_position_ids(grid, tower.merge)}
    if tower.table_side:
        found["interp_indices"], found["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, tower.table_side, "bilinear", align_corners=True, spatial_merge_size=tower.merge
        )
    return found
