"""Decode an image at the smallest scale that serves, to 8-bit RGB."""

import math
import warnings
from contextlib import closing
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from lit_mm.errors import BadSample
from lit_mm.samples import ImageRef, Size
from lit_mm.sources import storage
from lit_mm.sources.documents import is_pdf, is_tiff, open_pdf, tiff_page
from lit_mm.sources.headers import Header, file_of, header_of, opened_image, sized
from lit_mm.sources.images import first_page
from lit_mm.sources.video import read_frames
from lit_mm.vision.deep import read_deep, stretched
from lit_mm.vision.geometry import Matrix, scaling
from lit_mm.vision.jpeg import damage_in, decode_strictly

_MOST_DRAWN_PIXELS = 32 << 20
_SAMPLED_SIDE = 128
Pixels = NDArray[np.uint8]
"""(H, W, 3)."""


class Decoded(NamedTuple):
    pixels: Pixels
    """As stored: an EXIF rotation is left to the one resample."""
    to_upright: Matrix
    """From these pixels to those of the upright image at full size."""


def decode(image: ImageRef, scale: float | None = 1.0) -> Decoded:
    """`scale` is the most by which any part will be magnified. A JPEG is decoded at 1/2, 1/4 or 1/8 if that serves.

    None asks for the very pixels that Pillow gives at full size.
    """
    if image.frame is not None:
        return Decoded(read_frames(image.path, image.frame[1])[image.frame[0]].copy(), np.eye(3))
    if scale is not None and (decoded := _plain_jpeg(image, scale)):
        return decoded
    with file_of(image, whole=image.page is None) as file, warnings.catch_warnings(action="ignore"):
        start = file.read(1024)
        if is_pdf(start):
            return _pdf_page(file, image, scale or 1.0)
        if deep := read_deep(file, image):
            pixels = stretched(deep, image.levels)
            return _placed(pixels, _unchanged(image, Header((pixels.shape[1], pixels.shape[0]), deep.orientation)), 1)
        opened = opened_image(file)
        if is_tiff(start):
            opened.seek(tiff_page(file, first_page(image))[0])
        header = _unchanged(image, header_of(opened))
        if isinstance(opened, JpegImageFile):
            _check_jpeg(image, opened)
        width, height = opened.size
        reduction = _reduction(opened.size, scale or 1.0)
        drafted = opened.draft("RGB", (width // reduction, height // reduction)) if reduction > 1 else None
        reduction = round(width / drafted[1][2]) if drafted else 1
        rgb = to_rgb(opened)
        pixels = np.frombuffer(bytearray(rgb.tobytes()), np.uint8).reshape(rgb.height, rgb.width, 3)
    return _placed(pixels, header, reduction)


def _unchanged(image: ImageRef, header: Header) -> Header:
    if image.width is not None and header.upright != image.size:
        raise BadSample(f"the image {image} changed its size while it was being read.")
    return header


def some_deep_values(image: ImageRef) -> NDArray[np.generic] | None:
    """The values on a grid over the image, if it has more than 8 bits. A document's first page stands for it."""
    if (image.name or image.path).lower().endswith((".jpg", ".jpeg", ".webp")) or image.path.lower().endswith(".pdf"):
        return None
    with file_of(image, whole=False) as file, warnings.catch_warnings(action="ignore"):
        if (deep := read_deep(file, image)) is None:
            return None
    down, across = (math.ceil(side / _SAMPLED_SIDE) for side in deep.values.shape[:2])
    return deep.values[::down, ::across].copy()


def _pdf_page(file: IO[bytes], image: ImageRef, scale: float) -> Decoded:
    """Drawn at the size at which it will be seen."""
    width, height = (image if image.width else sized(image)).size
    scale = min(scale, math.sqrt(_MOST_DRAWN_PIXELS / (width * height)))
    with open_pdf(file, image) as pdf:
        page = pdf[first_page(image) - 1]
        with closing(page.render(scale * width / page.get_width(), rev_byteorder=True)) as bitmap:
            pixels = bitmap.to_numpy().copy()
    return Decoded(pixels, scaling(width / pixels.shape[1], height / pixels.shape[0]))


def _reduction(size: Size, scale: float) -> int:
    return next(n for n in (8, 4, 2, 1) if n == 1 or (scale * n <= 1 + 1e-9 and min(size) >= n))


def _plain_jpeg(image: ImageRef, scale: float) -> Decoded | None:
    """Decoding straight into an array saves Pillow's two copies. Any doubt is left to Pillow."""
    if not image.jpeg_orientation:
        return None
    try:
        data = storage.read_bytes(image.path, image.span)
    except FileNotFoundError:
        return None
    header = Header(Header(image.size, image.jpeg_orientation).upright, image.jpeg_orientation)
    reduction = _reduction(header.stored, scale)
    pixels = decode_strictly(data, header.stored, reduction)
    return None if pixels is None else _placed(pixels, header, reduction)


def _check_jpeg(image: ImageRef, opened: JpegImageFile) -> None:
    assert opened.fp is not None
    opened.fp.seek(0)
    if damage := damage_in(opened.fp.read()):
        raise BadSample(f"the image {image} is damaged: {damage}.")


def _placed(pixels: Pixels, header: Header, reduction: int) -> Decoded:
    to_upright = np.array([*header.to_upright(), 0, 0, 1], float).reshape(3, 3)
    return Decoded(pixels, to_upright @ scaling(reduction, reduction))


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is laid on white."""
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")
