"""How a model's input is cut into tiles."""

from dataclasses import dataclass
from functools import lru_cache

from lit_mm.samples import Size

FITS = ("pad", "crop", "stretch")


@dataclass(frozen=True, slots=True)
class Tiling:
    tile: Size
    columns: int = 1
    rows: int = 1
    thumbnail: bool = False
    """Whether the whole canvas follows as a last tile."""
    fit: str = "stretch"
    zoom: float = 1.0
    """With `crop`: how far beyond the canvas the image's short side reaches."""
    worth: int = 1
    """How many of `max_tiles` a tile counts for, in families whose one tile has any size."""
    crop: bool = False
    """Whether it shows one object and not a whole image."""

    @property
    def canvas(self) -> Size:
        return self.columns * self.tile[0], self.rows * self.tile[1]

    @property
    def budget(self) -> int:
        """How much of `max_tiles` it uses."""
        return self.columns * self.rows * self.worth

    @property
    def count(self) -> int:
        return self.columns * self.rows + self.thumbnail


@lru_cache(maxsize=4096)
def nearest_grid(size: Size, tile: int, max_tiles: int) -> tuple[int, int]:
    """Columns and rows of the aspect nearest the image's. Of equals, a larger grid only if the image half fills it."""
    grids = [(columns, rows) for columns in range(1, max_tiles + 1) for rows in range(1, max_tiles // columns + 1)]
    best, least = (1, 1), float("inf")
    for columns, rows in sorted(grids, key=lambda grid: grid[0] * grid[1]):
        gap = abs(size[0] / size[1] - columns / rows)
        if gap < least or (gap == least and 2 * size[0] * size[1] > columns * rows * tile * tile):
            best, least = (columns, rows), gap
    return best
