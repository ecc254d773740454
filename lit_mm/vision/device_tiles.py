"""Tiles that are larger than their source leave the worker as that source, and are made where the batch lands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lit_mm.samples import Size
from lit_mm.vision.decoding import Decoded, Pixels
from lit_mm.vision.geometry import Tiling, View
from lit_mm.vision.rendering import Colour, Placement, placement_of, thumbnail_is_of_canvas

BYTE_KERNELS = ("cpu",)
"""The kinds of device on which torch resizes uint8 with anti-aliasing. The others work in float32."""
_MOST_SHRINKING = 8
"""Along one axis, as of a long strip. CUDA's kernel refuses a filter that is too wide for its shared memory."""


class Recipe(NamedTuple):
    """How one image's tiles are made from its source."""

    canvas: Placement
    thumbnail: Placement | None
    """None where the tiling has no thumbnail, or it is made from the canvas."""
    tiling: Tiling
    fill: Colour


class LateTile(NamedTuple):
    """Stands for a tile that the device will make. Those of one image share their source and recipe."""

    source: Pixels
    recipe: Recipe
    number: int


Tile = Pixels | LateTile


class Shipped(NamedTuple):
    """One of the arrays that a batch carries end to end in place of its tiles."""

    shape: tuple[int, ...]
    recipe: Recipe | None
    """None for a tile that the worker has made."""


def late_tiles(decoded: Decoded, view: View, tiling: Tiling, fill: Colour) -> list[Tile]:
    """Empty where the worker is to make the tiles: the view is a warp, or its source is no smaller than they are."""
    canvas, thumbnail = placement_of(decoded, view), None
    if canvas is None:
        return []
    source = decoded.pixels[canvas.part]
    if tiling.thumbnail and not thumbnail_is_of_canvas(decoded, view):
        thumbnail = placement_of(decoded, view.resized(*tiling.tile))
        if thumbnail is None or thumbnail.part != canvas.part:
            return []
    height, width, _ = source.shape
    shrinking = max(max(width / step.scaled[0], height / step.scaled[1]) for step in (canvas, thumbnail or canvas))
    if width * height >= tiling.count * math.prod(tiling.tile) or shrinking > _MOST_SHRINKING:
        return []
    recipe = Recipe(canvas, thumbnail, tiling, fill)
    return [LateTile(source, recipe, number) for number in range(tiling.count)]


def to_ship(tiles: Sequence[Tile]) -> tuple[list[Pixels], list[Shipped]]:
    """Each source once, and the finished tiles between them."""
    arrays, shipped = [], []
    for tile in tiles:
        if not isinstance(tile, LateTile):
            arrays.append(tile)
            shipped.append(Shipped(tile.shape, None))
        elif tile.number == 0:
            arrays.append(tile.source)
            shipped.append(Shipped(tile.source.shape, tile.recipe))
    return arrays, shipped


def make_tiles(sources: Tensor, shipped: Sequence[Shipped]) -> list[Tensor]:
    """uint8 (H, W, 3) each, on the device of the flat `sources`, which this does not wait for."""
    tiles: list[Tensor] = []
    for flat, (shape, recipe) in zip(sources.split([math.prod(item.shape) for item in shipped]), shipped, strict=True):
        tiles += [flat.view(shape)] if recipe is None else _tiles(flat.view(shape), recipe)
    return tiles


def _tiles(source: Tensor, recipe: Recipe) -> list[Tensor]:
    tiling = recipe.tiling
    canvas = _placed(source, recipe.canvas, recipe.fill)
    grid = canvas if tiling.canvas == tiling.grid else _on(canvas, tiling.grid, tiling.canvas_in_grid, (0, 0, 0))
    tiles = [grid[cell] for cell in tiling.cells]
    if recipe.thumbnail is not None:
        tiles.append(_placed(source, recipe.thumbnail, recipe.fill))
    elif tiling.thumbnail:
        tiles.append(_resized(canvas, tiling.tile))
    return tiles


def _placed(source: Tensor, placement: Placement, fill: Colour) -> Tensor:
    scaled = _resized(source, placement.scaled)
    if placement.turned:
        scaled = scaled.transpose(0, 1)
    if placement.flips:
        scaled = scaled.flip(placement.flips)
    shown = scaled[placement.shown]
    return shown if placement.fills_output else _on(shown, placement.size, placement.place, fill)


def _on(pixels: Tensor, size: Size, place: tuple[slice, slice], fill: Colour) -> Tensor:
    """The pixels on a blank canvas. Its colour is written on the device, as a copy from the CPU would wait for it."""
    row = torch.stack([pixels.new_full((size[0],), value) for value in fill], dim=1)
    canvas = row.repeat(size[1], 1, 1)
    canvas[place] = pixels
    return canvas


def _resized(pixels: Tensor, size: Size) -> Tensor:
    """As the worker's `resize`. Its kernel rounds and clips between its two passes, so floats go the same way."""
    (height, width, _), batch = pixels.shape, pixels[None].permute(0, 3, 1, 2)
    if (width, height) == size:
        return pixels
    if pixels.device.type in BYTE_KERNELS:
        batch = interpolate(batch, (size[1], size[0]), mode="bicubic", antialias=True)
    else:
        for shape in ((height, size[0]), (size[1], size[0])):
            batch = interpolate(batch.float(), shape, mode="bicubic", antialias=True).round_().clamp_(0, 255)
    return batch[0].permute(1, 2, 0).to(torch.uint8)
