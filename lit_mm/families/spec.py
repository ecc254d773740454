"""A model described by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, InputLayout, Serving
from lit_mm.families.processors import load
from lit_mm.families.tiny import IMAGE_SIZE, PATCH_SIZE, tiny_tokenizer
from lit_mm.runtime.validation import Count, checked
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.geometry import Tiling


@dataclass
@checked
class ModelSpec(Family):
    """Serves a model that has no Hugging Face processor. Pass it as the DataModule's `processor`."""

    tokenizer: Any = None
    """A fast Hugging Face tokenizer, or its name or folder. Default: the tiny model's."""
    template: str | None = None
    """A built-in template's name or a Jinja file. Default: the tokenizer's own."""
    image_size: Count = 224
    """The side of a tile, in pixels."""
    mean: Sequence[float] = (0.5, 0.5, 0.5)
    """What is subtracted from each channel of pixels that go from 0 to 1."""
    std: Sequence[float] = (0.5, 0.5, 0.5)
    """What each channel is then divided by."""
    image_token: str = "<image>"
    """The token that stands for an image. It is added to the tokenizer if it is not there."""
    tokens_per_tile: Count | None = None
    """How many image tokens a tile gets. None writes one marker per image, for a model that expands it itself."""
    max_tiles: Count = 1
    """The most tiles in an image's grid."""
    thumbnail: bool = True
    """Add the whole image as a last tile when there are several."""
    fit: Literal["pad", "crop", "stretch"] = "pad"
    """How an image meets a grid of another shape: `pad`, `crop` or `stretch`."""
    packs: bool | None = None
    """Whether the model keeps packed samples apart by their `position_ids`. With None, packing gets a warning."""

    max_length = 2048

    def __post_init__(self) -> None:
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0 or max(self.mean) > 1:
            raise ConfigError("mean and std must be three numbers each, for pixels from 0 to 1, with std above 0.")
        if self.tokenizer is None:
            self.tokenizer = tiny_tokenizer()
        elif isinstance(self.tokenizer, str):
            self.tokenizer = load("AutoTokenizer", self.tokenizer)
        if self.image_token not in self.tokenizer.get_added_vocab():
            self.tokenizer.add_tokens([self.image_token], special_tokens=True)
        self.template = self.template or self.tokenizer.chat_template
        if self.packs is False:
            self.cannot_pack = "its ModelSpec has packs=False."
        self.layout = InputLayout(tuple(self.mean), tuple(self.std))

    @property
    def packing_is_proven(self) -> bool:
        return bool(self.packs)

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        columns, rows = nearest_grid(size, self.image_size, max_tiles or self.max_tiles)
        return Tiling(
            (self.image_size, self.image_size), columns, rows, self.thumbnail and columns * rows > 1, self.fit
        )

    def image_text(self, tiling: Tiling) -> ImageText:
        return ImageText(self.image_token, (self.tokens_per_tile * tiling.count if self.tokens_per_tile else 1,))

    def serving(self, max_tiles: int | None) -> Serving:
        """It is exported with LLaVA's processor, which makes one tile."""
        one_tile = (max_tiles or self.max_tiles) == 1
        return Serving.fixed((self.image_size, self.image_size)) if one_tile else Serving(None)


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


def tiny_spec(image_size: int = IMAGE_SIZE, patch_size: int = PATCH_SIZE, **options: Any) -> ModelSpec:
    tokens = (image_size // patch_size) ** 2
    return ModelSpec(tiny_tokenizer(), "chatml", image_size=image_size, tokens_per_tile=tokens, packs=True, **options)
