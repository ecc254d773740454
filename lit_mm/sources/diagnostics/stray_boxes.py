"""Boxes that lie wholly outside their image. No answer can hold them, so they are counted as a source is indexed."""

from lit_mm.errors import BadSample
from lit_mm.samples import ImageRef, Object, Sample, Size
from lit_mm.sources import storage
from lit_mm.sources.headers import read_header

OUTSIDE = "boxes wholly outside their image are left out"


def stray_objects(sample: Sample) -> list[Object]:
    placed = [(item, item.box) for item in sample.objects if item.box]
    if not placed or not sample.images:
        return []
    width, height = _size(sample.image) or (float("inf"), float("inf"))
    return [item for item, (x0, y0, x1, y1) in placed if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height]


def _size(image: ImageRef) -> Size | None:
    """The one that the annotation states, else that of a local file. A request per remote image would take too long."""
    if image.width is not None:
        return image.size
    try:
        return None if image.span or storage.is_remote(image.path) else read_header(image).upright
    except BadSample:
        return None  # It is reported when the sample is used.
