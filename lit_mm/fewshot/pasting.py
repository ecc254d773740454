"""The augmentation `paste`: references are put into a training image, as further objects of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from numpy.random import Generator

from lit_mm.boxes import MIN_VISIBLE, area, is_hidden, shared_area
from lit_mm.errors import BadSample
from lit_mm.fewshot.references import Reference, ReferenceTable
from lit_mm.samples import Object, Patch, Sample, corners, hull
from lit_mm.vision.geometry import clip, transform
from lit_mm.vision.patches import matrix_of

_FACTORS = 0.8, 1.25
_TRIES = 10
_MOST_OVERLAP = 0.2
"""Of a patch with a labelled object, as a share of the smaller of the two."""
_LEAST_OF_A_QUAD = 0.95
"""The share that must lie in its image, as an oriented box cannot be clipped to the patch."""


@dataclass(frozen=True)
class Pasting:
    references: ReferenceTable
    categories: Sequence[str]
    """Each is drawn as often as any other, so the rare ones gain most."""
    most: int

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        names = [self.categories[at] for at in rng.integers(len(self.categories), size=rng.integers(self.most + 1))]
        for name in names:
            with suppress(BadSample):  # A reference that cannot be read is reported when its own sample is visited.
                for reference in self.references.draw(name, 1, rng):
                    if patch := _placed(reference, sample, rng):
                        sample = self._with_patch(sample, reference, patch)
        return sample

    def _with_patch(self, sample: Sample, reference: Reference, patch: Patch) -> Sample:
        """Whatever else the patch shows may be no shot, so it is neither a label nor background."""
        name, matrix = reference.object.category, matrix_of(patch)
        checked = replace(sample, unlisted=()).checked_for(self.categories, ignored_too=True)
        others, checked_there = self.references.beside(reference)
        unlisted, slivers = [Object(other, patch.place) for other in checked if other not in checked_there], []
        for other in others:
            if other.box and (shown := shared_area(other.box, patch.source)):
                box = hull(transform(matrix, clip(corners(other.box), corners(patch.source))))
                if other.crowd or shown >= MIN_VISIBLE * area(other.box):
                    unlisted.append(Object(other.category, box))
                else:
                    slivers.append(box)
        return replace(
            sample,
            objects=(*sample.objects, Object(name, patch.place, reference.quad and transform(matrix, reference.quad))),
            unlisted=(*sample.unlisted, *unlisted),
            withheld=(*sample.withheld, *slivers),
            # A pasted object is no sign that anybody looked for its category in the rest of the image.
            incomplete=sample.incomplete if name in checked else (*sample.incomplete, name),
            pasted=(*sample.pasted, patch),
        )


def _placed(reference: Reference, sample: Sample, rng: Generator) -> Patch | None:
    """At a random free place, if any. From a larger image, it is shrunk as that image would be to this one's size."""
    source, image = reference.box or (0, 0, 0, 0), (0, 0, *reference.image.size)
    in_image, is_class_label = shared_area(source, image), source == image
    is_cut = in_image <= (_LEAST_OF_A_QUAD * area(source) if reference.quad else 0)
    if is_cut or is_class_label or is_hidden(source, reference.hidden):
        return None
    x0, y0, x1, y1 = source = hull(clip(corners(source), corners(image)))
    left, top, right, bottom = sample.window.box if sample.window else (0, 0, *sample.image.size)
    shrinking = 1.0 if sample.window else min(1.0, max(sample.image.size) / max(reference.image.size))
    factor = shrinking * rng.uniform(*_FACTORS)
    width, height = round((x1 - x0) * factor), round((y1 - y0) * factor)
    is_too_small = sample.window and max(width, height) <= sample.window.least
    if is_too_small or not (0 < width < right - left and 0 < height < bottom - top):
        return None
    taken = [item.box for item in sample.objects if item.box]
    for x, y in rng.uniform((left, top), (right - width, bottom - height), (_TRIES, 2)).round().tolist():
        place = x, y, x + width, y + height
        if all(shared_area(place, box) <= _MOST_OVERLAP * min(area(place), area(box)) for box in taken):
            return Patch(reference.image, source, place, reference.hidden)
    return None
