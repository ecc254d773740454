"""A model described by hand, and the tiny model's tokenizer and sizes, which need no download."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from lit_mm.errors import ConfigError
from lit_mm.families.family import Family, InputLayout
from lit_mm.families.llava import square_images
from lit_mm.families.processors import load, processed
from lit_mm.runtime.validation import Count, checked
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling

if TYPE_CHECKING:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

IMAGE_SIZE, PATCH_SIZE = 48, 24

# Checkpoints depend on the ids that this list gives, so it must never change.
_WORDS = """a about above all an and answer any are as assistant at background below big black blue both bottom box
boxes briefly brown by can caption circle circles colour color cross crosses cyan dark describe description diamond
diamonds do does each every example examples find for from give gray green grey has have here holds how if image in is
it its kind label large left light like list locate magenta many me middle name no none not object objects of on one
or orange out picture pink purple read red region right ring rings say scene see sentence shape shapes short show
shown shows side small square squares system tell text that the there these they thing this three to top triangle
triangles two user what where which white with word words write yellow yes you"""


def tiny_tokenizer() -> "PreTrainedTokenizerBase":
    """Whole words where it knows them, and bytes for everything else, so any text can be encoded."""
    from transformers import PreTrainedTokenizerFast

    forms = [space + form for word in _WORDS.split() for form in (word, word.capitalize()) for space in ("", "Ġ")]
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *forms])
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\p{L}+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<|im_start|>", "<|im_end|>", "<image>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>")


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

    def serving(self, max_tiles: int | None) -> dict[str, object] | None:
        """It is exported with LLaVA's processor, which makes one tile."""
        return {} if (max_tiles or self.max_tiles) == 1 else None

    def exact_tiles(self, image: Image.Image, tiling: Tiling) -> list[Pixels] | None:
        return processed(square_images(tiling, self.layout), image) if tiling.count == 1 else None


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
