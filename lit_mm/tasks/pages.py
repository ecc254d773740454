"""A sample's images as a task shows them."""

from lit_mm.conversation import Picture
from lit_mm.errors import BadSample
from lit_mm.samples import Sample
from lit_mm.sources.images import by_document


def pictures_by_marker(sample: Sample, markers: int = 0) -> list[list[Picture]]:
    """What each `<image>` stands for: a whole document, unless there are as many `markers` as pages."""
    groups = [[image] for image in sample.images] if markers == len(sample.images) else by_document(sample.images)
    return [[Picture(image, sample.hidden if image is sample.image else ()) for image in group] for group in groups]


def first_document(sample: Sample) -> list[Picture]:
    """The sample's image, or all its pages."""
    if not sample.images:
        raise BadSample("the sample has no image.")
    return pictures_by_marker(sample)[0]
