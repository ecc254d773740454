"""N-way K-shot episodes as tensors, for metric and meta learners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge, Le

from lit_mm.errors import ConfigError
from lit_mm.runtime.validation import Count, Whole, checked


@dataclass
@checked
class TensorEpisodes:
    """N-way, k-shot episodes as tensors. Its entries give an `EpisodeBatch`, and need no processor.

    A file of fixed episodes sets `n_way`, `k_shot`, `n_query` and `episodes` itself.
    """

    categories: Sequence[str] = ()
    """The categories that an episode may take as its classes, or ways. Default: all."""
    n_way: Annotated[int, Ge(2)] | None = None
    """Classes in an episode. Default: 5."""
    k_shot: Count | None = None
    """Support images of each class. Default: 1."""
    n_query: Count | None = None
    """Query images of each class. Default: 5."""
    episodes: Count | None = None
    """How many episodes an epoch or an evaluation has. Default: 600."""
    within: str | Mapping[str, Sequence[str]] | None = None
    """Take all ways of an episode from one group. `folder` groups `Greek/alpha` under `Greek`; `supercategory` is
    COCO's; another name is a field of the records; `{pets: [cat, dog]}` lists the groups. A group is drawn in
    proportion to its classes."""
    turned: bool = False
    """A category turned by 90, 180 and 270 degrees is three more classes."""
    mirrored: bool = False
    """The mirror image of a class is one more class: with `turned`, a category gives eight. The step `flip` then
    does nothing."""
    crop: bool = True
    """Cut out each box, with a tenth of its side around it. False takes whole images, of those that have one
    category."""
    min_side: Whole = 8
    """A box with a shorter side, in pixels, is not used. Nor are crowds and difficult objects."""
    size: Count = 84
    """The side of the output images, in pixels."""
    fit: Literal["pad", "crop", "stretch"] = "stretch"
    """How an image becomes a square: `stretch`, `pad` or `crop`."""
    fill: Annotated[int, Ge(0), Le(255)] = 0
    """The grey level of padding, from 0 to 255."""
    grey: bool = False
    """One channel in place of three."""
    cache_mb: Whole = 512
    """Memory for the entry's decoded and resized images on each rank, in MiB. Images beyond it are decoded at each
    use. Forked workers share it; spawned ones each have their own."""

    needs: ClassVar = ("objects",)
    metrics: ClassVar = ("lit_mm.metrics.episodes.EpisodeAccuracy",)
    augmentation: ClassVar = ("affine",)
    takes_prompt: ClassVar = False
    batch_kind: ClassVar = "episode"

    def __post_init__(self) -> None:
        groups = self.within.values() if isinstance(self.within, Mapping) else [self.within]
        lists = all(isinstance(names, list | tuple) for names in groups)
        if not (isinstance(self.within, str | None) or (isinstance(self.within, Mapping) and self.within and lists)):
            raise ConfigError(
                "within must be folder, supercategory, a field's name, or lists of categories as in "
                f"{{pets: [cat, dog]}}, not {self.within!r}."
            )
