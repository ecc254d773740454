"""What a phase keeps of a sample's objects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lit_mm.boxes import is_hidden, uncovered
from lit_mm.samples import Box, Object, Sample


def _boxes(objects: list[Object]) -> list[Box]:
    return [item.box for item in objects if item.box]


@dataclass(frozen=True)
class OnlyCategories:
    """Forget all other objects, and paint those of the `blacked` categories black."""

    kept: tuple[str, ...]
    blacked: tuple[str, ...] = ()

    def __call__(self, sample: Sample) -> Sample:
        objects = [item for item in sample.objects if item.category in self.kept]
        hidden = _boxes([item for item in sample.objects if item.category in self.blacked])
        objects = [item for item in objects if not is_hidden(item.box, hidden)]
        return replace(sample, objects=tuple(objects), hidden=tuple(hidden))


@dataclass(frozen=True)
class OnlyShots:
    """Keep the `chosen` objects of each sample. The others stay known, so that no answer denies them."""

    chosen: Mapping[str, tuple[int, ...]]
    blacked: tuple[str, ...] = ()

    def __call__(self, sample: Sample) -> Sample:
        shots = [sample.objects[number] for number in self.chosen[sample.key]]
        others = [item for number, item in enumerate(sample.objects) if number not in self.chosen[sample.key]]
        hidden = uncovered(_boxes([item for item in others if item.category in self.blacked]), _boxes(shots))
        unlisted = tuple(item for item in others if item.category not in self.blacked)
        return replace(sample, objects=tuple(shots), unlisted=unlisted, hidden=tuple(hidden))
