"""The augmentation `paste`: references are put into a training image, as further objects of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from numpy.random import Generator

from lit_mm.boxes import MIN_VISIBLE, area, is_hidden, shared_area
from lit_mm.fewshot.references import Reference, ReferenceTable
from lit_mm.samples import Object, Patch, Sample, corners, hull
from lit_mm.vision.geometry import clip, transform
from lit_mm.vision.patches import matrix_of

_FACTORS = 0.8, 1.25
_TRIES = 10
_MOST_OVERLAP = 0.2
"""Of a patch with a labelled object, as a share of the smaller of the two."""


@dataclass(frozen=True)
class Pasting:
    references: ReferenceTable
    categories: Sequence[str]
    """Each is drawn as often as any other, so the rare ones gain most."""
    most: int

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        names = [self.categories[at] for at in rng.integers(len(self.categories), size=rng.integers(self.most + 1))]
        for reference in [reference for name in names for reference in self.references.draw(name, 1, rng)]:
            if patch := _placed(reference, sample, rng):
                sample = self._with_patch(sample, reference, patch)
        return sample

    def _with_patch(self, sample: Sample, reference: Reference, patch: Patch) -> Sample:
        name, quad = reference.object.category, reference.quad and transform(matrix_of(patch), reference.quad)
        # A pasted object is no sign that anybody looked for its category in the rest of the image.
        was_checked = replace(sample, unlisted=()).checked_for([name], ignored_too=True)
        return replace(
            sample,
            objects=(*sample.objects, Object(name, patch.place, quad)),
            unlisted=(*sample.unlisted, *self._brought_along(reference, patch)),
            incomplete=sample.incomplete if was_checked else (*sample.incomplete, name),
            pasted=(*sample.pasted, patch),
        )

    def _brought_along(self, reference: Reference, patch: Patch) -> Iterator[Object]:
        """The other objects that the patch shows. They may be no shots, so they are neither labels nor background."""
        for other in self.references.beside(reference):
            if other.box and shared_area(other.box, patch.source) >= MIN_VISIBLE * area(other.box) > 0:
                in_patch = clip(corners(other.box), corners(patch.source))
                yield Object(other.category, hull(transform(matrix_of(patch), in_patch)))


def _placed(reference: Reference, sample: Sample, rng: Generator) -> Patch | None:
    """At a random free place, if any. From a larger image, it is shrunk as that image would be to this one's size."""
    in_image = clip(corners(reference.box or (0, 0, 0, 0)), corners((0, 0, *reference.image.size)))
    if not in_image or is_hidden(reference.box, reference.hidden):
        return None
    x0, y0, x1, y1 = source = hull(in_image)
    left, top, right, bottom = sample.window.box if sample.window else (0, 0, *sample.image.size)
    shrinking = 1.0 if sample.window else min(1.0, max(sample.image.size) / max(reference.image.size))
    factor = shrinking * rng.uniform(*_FACTORS)
    width, height = round((x1 - x0) * factor), round((y1 - y0) * factor)
    if not (0 < width < right - left and 0 < height < bottom - top):
        return None
    taken = [item.box for item in sample.objects if item.box]
    for x, y in rng.uniform((left, top), (right - width, bottom - height), (_TRIES, 2)).round().tolist():
        place = x, y, x + width, y + height
        if all(shared_area(place, box) <= _MOST_OVERLAP * min(area(place), area(box)) for box in taken):
            return Patch(reference.image, source, place, reference.hidden)
    return None
