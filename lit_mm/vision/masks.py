"""An object's mask in a view, without blending."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lit_mm.errors import BadSample, DataError
from lit_mm.samples import Object, Polygon, Size, corners
from lit_mm.sources.parsing.run_lengths import mask_size
from lit_mm.vision.geometry import View, clip, transform


def _filled(polygons: list[Polygon], size: Size) -> NDArray[np.bool_]:
    from pycocotools import mask as coco

    outlines = [list(polygon) for polygon in polygons if len(polygon) >= 6]
    if not outlines:
        return np.zeros(size[::-1], bool)
    return coco.decode(coco.merge(coco.frPyObjects(outlines, size[1], size[0]))).astype(bool)


def _run_lengths(item: Object) -> NDArray[np.uint8]:
    from pycocotools import mask as coco

    try:
        rle = {name: (item.rle or {})[name] for name in ("size", "counts")}
        rle["size"] = list(mask_size(rle)[::-1])
        packed = isinstance(rle["counts"], str | bytes)
        return coco.decode(rle if packed else coco.frPyObjects(rle, *rle["size"]))
    except (DataError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise BadSample(f"the mask of a {item.category} is not valid RLE: {error}") from None


def mask_of(item: Object, view: View) -> NDArray[np.bool_]:
    """(H, W): from the object's segmentation, else its oriented box, else its box."""
    if item.rle is None:
        polygons = item.polygons or (item.quad or corners(item.box or (0, 0, 0, 0)),)
        return _filled([clip(transform(view.matrix, polygon), view.window) for polygon in polygons], view.size)
    to_upright = np.array([*item.rle.get("to_upright", (1, 0, 0, 0, 1, 0)), 0, 0, 1], float).reshape(3, 3)
    inverse = np.linalg.inv(view.matrix @ to_upright)
    terms = (inverse / inverse[2, 2]).ravel().tolist()[:8]
    moved = Image.fromarray(_run_lengths(item)).transform(
        view.size, Image.Transform.PERSPECTIVE, terms, Image.Resampling.NEAREST
    )
    return np.asarray(moved).astype(bool) & _filled([view.window], view.size)
