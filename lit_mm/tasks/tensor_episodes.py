"""N-way K-shot episodes as tensors, for metric and meta learners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lit_mm.errors import ConfigError, check_choice, check_count
from lit_mm.vision.geometry import FITS


@dataclass
class TensorEpisodes:
    """N-way, k-shot episodes as tensors. Its entries give an `EpisodeBatch`, and need no processor.

    A file of fixed episodes sets `n_way`, `k_shot`, `n_query` and `episodes` itself.
    """

    categories: Sequence[str] = ()
    """The categories that an episode may take as its classes, or ways. Default: all."""
    n_way: int | None = None
    """Classes in an episode. Default: 5."""
    k_shot: int | None = None
    """Support images of each class. Default: 1."""
    n_query: int | None = None
    """Query images of each class. Default: 5."""
    episodes: int | None = None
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
    min_side: int = 8
    """A box with a shorter side, in pixels, is not used. Nor are crowds and difficult objects."""
    size: int = 84
    """The side of the output images, in pixels."""
    fit: str = "stretch"
    """How an image becomes a square: `stretch`, `pad` or `crop`."""
    fill: int = 0
    """The grey level of padding, from 0 to 255."""
    grey: bool = False
    """One channel in place of three."""
    cache_mb: int = 512
    """Memory for the entry's decoded and resized images on each rank, in MiB. Images beyond it are decoded at each
    use. Forked workers share it; spawned ones each have their own."""

    needs: ClassVar = ("objects",)
    metrics: ClassVar = ("lit_mm.metrics.episodes.EpisodeAccuracy",)
    augmentation: ClassVar = ("affine",)
    takes_prompt: ClassVar = False
    batch_kind: ClassVar = "episode"

    def __post_init__(self) -> None:
        check_choice("fit", self.fit, FITS)
        for name, least in {"n_way": 2, "k_shot": 1, "n_query": 1, "episodes": 1}.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        check_count("size", self.size)
        for name in ("min_side", "fill", "cache_mb"):
            check_count(name, getattr(self, name), 0)
        if self.fill > 255:
            raise ConfigError(f"fill is a grey level from 0 to 255, not {self.fill}.")
        groups = self.within.values() if isinstance(self.within, Mapping) else [self.within]
        lists = all(isinstance(names, list | tuple) for names in groups)
        if not (isinstance(self.within, str | None) or (isinstance(self.within, Mapping) and self.within and lists)):
            raise ConfigError(
                "within must be folder, supercategory, a field's name, or lists of categories as in "
                f"{{pets: [cat, dog]}}, not {self.within!r}."
            )
