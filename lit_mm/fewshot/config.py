"""The few-shot settings, and the split of categories that they name."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from lit_mm.errors import ConfigError, check_choice, unknown
from lit_mm.runtime.validation import Count, Whole, checked
from lit_mm.sources.parsing.tables import fold

_NOVEL = {
    "voc1": "bird, bus, cow, motorbike, sofa",
    "voc2": "aeroplane, bottle, cow, horse, sofa",
    "voc3": "boat, cat, motorbike, sheep, sofa",
    "coco": "airplane, bicycle, bird, boat, bottle, bus, car, cat, chair, couch, cow, dining table, dog, horse, "
    "motorcycle, person, potted plant, sheep, train, tv",
    "dior": "airplane, baseballfield, tenniscourt, trainstation, windmill",
    "dior1": "baseballfield, basketballcourt, bridge, chimney, ship",
    "dior2": "airplane, airport, Expressway-toll-station, harbor, groundtrackfield",
    "dior3": "dam, golffield, storagetank, tenniscourt, vehicle",
    "dior4": "Expressway-Service-area, overpass, stadium, trainstation, windmill",
    "dior5": "airport, chimney, dam, trainstation, windmill",
    "ruod": "corals, cuttlefish, jellyfish, turtle",
    "exdark": "Bus, Dog, Motorbike, Table",
}
_SAME_CATEGORY = ({"corals", "coral"}, {"motorbike", "motorcycle"}, {"table", "diningtable"})
"""Folded names that copies of one dataset give the same category."""
PRESETS = {name: tuple(novel.split(", ")) for name, novel in _NOVEL.items()}
"""The novel categories of the published splits."""


@dataclass(frozen=True)
@checked
class FewShot:
    """A phase of a few-shot study. A dict with these keys does as well.

    FewShot(novel=["cat", "dog"], phase="novel", k_shot=5)
    """

    novel: Sequence[str] | None = None
    """The categories that are learnt from a few shots."""
    base: Sequence[str] | None = None
    """The categories that are learnt from all their data. If you name only `novel` or only `base`, the other is the
    rest."""
    preset: str | None = None
    """A published split, in place of `novel`: `voc1` to `voc3`, `coco` (60 base and 20 novel categories), `dior`
    (airplane, baseball field, tennis court, train station, windmill), `dior1` to `dior4`, or one of those of
    "Envisioning Beyond the Few": `dior5`, `ruod` and `exdark`."""
    phase: Literal["base", "novel"] = "base"
    """`base` trains and validates on all data of the base categories only. `novel` trains on the shots."""
    k_shot: Whole = 5
    """How many shots, that is training examples, each category gets."""
    seed: Whole = 42
    """Chooses the shots, whatever the run's seed is. They depend on it, the category and the keys alone, and those
    of a smaller k are among those of a larger."""
    unit: Literal["image", "instance"] = "image"
    """`image` takes k images that hold the category; `instance` takes exactly k objects."""
    balanced: bool = False
    """Also take k shots of each base category. `experiment=fewshot_novel` turns this on."""
    novel_in_base: Literal["drop_annotation", "drop_image", "black_out"] = "drop_annotation"
    """What becomes of a novel object in an image of the base phase: its annotation is dropped, the image is dropped,
    or the object is painted black. An image with novel objects alone is always dropped."""
    extra_objects: Literal["no_loss", "black_out"] = "no_loss"
    """For objects that are in a shot's image and are no shots. With `no_loss`, the end of the answer's list carries
    no loss. `black_out` hides those of the trained categories."""
    max_inference_size: Count | None = None
    """Evaluate on at most this many images per category."""
    manifest: str | os.PathLike[str] | None = None
    """Take the shots from this file of `{category: [key or file name]}`, or from this folder of TFA split files."""
    min_reference_size: Whole = 8
    """In pixels. A box with a shorter side is no reference, unless its category has no other."""
    near_copy_seconds: Whole = 30
    """How many seconds the audit may look for near copies of val and test images. 0 turns that off."""

    def __post_init__(self) -> None:
        if self.preset is not None:
            check_choice("preset", self.preset, PRESETS)
            if self.novel:
                raise ConfigError("give `preset` or `novel`, not both.")
        if not (self.novel or self.base or self.preset):
            raise ConfigError("name the categories with `novel`, `base` or `preset`, as in novel=[cat,dog].")

    def split(self, known: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The base and the novel categories, sorted, in the dataset's own spelling."""
        novel = spelt(PRESETS[self.preset] if self.preset else self.novel, known)
        base = spelt(self.base, known)
        if both := sorted(base & novel):
            raise ConfigError(f"{both[0]!r} is both base and novel. Remove it from one side.")
        return tuple(sorted(base or set(known) - novel)), tuple(sorted(novel or set(known) - base))


def spelt(names: Sequence[str] | None, known: Collection[str]) -> set[str]:
    """`tennis court` finds DIOR's `tenniscourt`."""
    found = set()
    for name in map(str, [names] if isinstance(names, str | int) else names or ()):
        matches = [name] if name in known else [other for other in known if fold(other) == fold(name)]
        alike = next((same for same in _SAME_CATEGORY if fold(name) in same), ())
        matches = matches or [other for other in known if fold(other) in alike]
        if len(matches) != 1:
            raise unknown("category", name, known)
        found.add(matches[0])
    return found
