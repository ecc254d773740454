"""An image's size and orientation from its header, and a sample's coordinates brought into the upright frame."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import IO, NamedTuple

import simplejpeg
from PIL import Image, UnidentifiedImageError

from lit_mm.errors import BadSample, LitMMError, MissingMedia, StorageError, warn
from lit_mm.samples import ImageRef, Object, Polygon, Sample, Size, corners, hull
from lit_mm.sources import storage

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_JPEG_START = 16_384
"""So many bytes hold the header of most JPEGs that have no EXIF data."""
_PLAIN_FRAME = re.compile(rb"\xff[\xc0-\xc2]\x00[\x0b\x11]\x08")
"""The start of the segment that declares one or three channels of 8 bits."""
Affine = tuple[float, float, float, float, float, float]
"""a, b, c, d, e, f: the point (x, y) goes to (ax + by + c, dx + ey + f)."""


class Header(NamedTuple):
    stored: Size
    orientation: int
    """EXIF's 1 to 8."""
    plain_jpeg: bool = False

    @property
    def upright(self) -> Size:
        return (self.stored[1], self.stored[0]) if self.orientation > 4 else self.stored

    def to_upright(self) -> Affine:
        w, h = self.stored
        return (
            *((1, 0, 0, 0, 1, 0), (-1, 0, w, 0, 1, 0), (-1, 0, w, 0, -1, h), (1, 0, 0, 0, -1, h)),
            *((0, 1, 0, 1, 0, 0), (0, -1, h, 1, 0, 0), (0, -1, h, -1, 0, w), (0, 1, 0, -1, 0, w)),
        )[self.orientation - 1]


@lru_cache(maxsize=1)
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def open_image(image: ImageRef, *, whole: bool) -> Iterator[Image.Image]:
    """Open without decoding."""
    with _file_of(image, whole) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield Image.open(file, formats=_formats())


@contextmanager
def _file_of(image: ImageRef, whole: bool) -> Iterator[IO[bytes]]:
    """Whatever Pillow raises inside the block becomes a bad sample; disk faults do not."""
    try:
        in_memory = whole or image.span is not None or storage.is_remote(image.path)
        file = io.BytesIO(storage.read_bytes(image.path, image.span)) if in_memory else storage.open_file(image.path)
        with file:
            yield file
    except (LitMMError, MemoryError):
        raise
    except FileNotFoundError:
        raise MissingMedia(f"the image {image} is missing.") from None
    except UnidentifiedImageError:
        raise BadSample(f"the image {image} is empty or in no known format.") from None
    except Image.DecompressionBombError as error:
        raise BadSample(f"the image {image} is too large: {error}") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise StorageError(f"cannot read {image}: {error.strerror}.") from error
        raise BadSample(f"the image {image} is damaged: {error}.") from None


def header_of(opened: Image.Image) -> Header:
    # Pillow turns a TIFF upright by itself, and would decode a PNG to look for EXIF behind its pixels.
    tagged = opened.format != "TIFF" and "exif" in opened.info
    try:
        orientation = opened.getexif().get(0x0112, 1) if tagged else 1
    except (SyntaxError, ValueError, OSError):
        orientation = 1
    plain = opened.format == "JPEG" and opened.mode in ("RGB", "L")
    return Header(opened.size, int(orientation) if orientation in range(1, 9) else 1, plain)


def read_header(image: ImageRef) -> Header:
    with _file_of(image, whole=False) as file:
        if header := _simple_jpeg_header(file.read(_JPEG_START)):
            return header
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return header_of(Image.open(file, formats=_formats()))


def _simple_jpeg_header(start: bytes) -> Header | None:
    """Of an RGB or grey JPEG with one picture and no EXIF data. Pillow, which is slower, judges all other files."""
    if not start.startswith(b"\xff\xd8\xff") or b"Exif\0\0" in start or b"MPF\0" in start:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(start, strict=True)
    except (ValueError, KeyError):  # The second, for a rare chroma subsampling.
        return None
    plain = colours in ("YCbCr", "RGB", "Gray") and _PLAIN_FRAME.search(start)
    allowed = 0 < width * height <= (Image.MAX_IMAGE_PIXELS or math.inf)
    return Header((width, height), 1, True) if plain and allowed else None


def upright_size(image: ImageRef) -> Size | None:
    """The size that the annotation states, else the file's. None for a bad file, which is reported when it is used."""
    try:
        return image.size if image.width else read_header(image).upright
    except BadSample:
        return None


def sized(image: ImageRef) -> ImageRef:
    return _with_size(image, read_header(image))


def _with_size(image: ImageRef, header: Header) -> ImageRef:
    return ImageRef(
        image.path,
        image.name,
        *header.upright,
        span=image.span,
        jpeg_orientation=header.orientation * header.plain_jpeg,
    )


def measure(sample: Sample) -> Sample:
    """The sample with the true upright size of each image, and its coordinates in that frame."""
    if not sample.images:
        return sample
    stated, header = sample.image, read_header(sample.image)
    images = (_with_size(stated, header), *map(sized, sample.images[1:]))
    sample = replace(sample, images=images, parallels=tuple(map(sized, sample.parallels)))
    placed = sample.points or any(item.box for item in sample.objects) or any(word.box for word in sample.words)
    if placed and stated.width is not None and stated.size != header.upright:
        if stated.size != header.stored:
            raise BadSample(
                f"the annotation is for a {stated.width}×{stated.height} image, "
                f"but {stated} is {header.upright[0]}×{header.upright[1]}."
            )
        sample = _turned(sample, header.to_upright())
    elif placed and header.orientation != 1 and (stated.width is None or header.stored == header.upright):
        warn(
            "some annotated images carry an EXIF rotation, and their stated size does not tell whether the boxes "
            "were drawn before or after it. They are taken as drawn on the upright image."
        )
    if any(item.box is None for item in sample.objects):
        whole = (0.0, 0.0, float(header.upright[0]), float(header.upright[1]))
        sample = replace(sample, objects=tuple(replace(item, box=item.box or whole) for item in sample.objects))
    return sample


def _turned(sample: Sample, affine: Affine) -> Sample:
    a, b, c, d, e, f = affine

    def move(polygon: Polygon) -> Polygon:
        pairs = zip(polygon[0::2], polygon[1::2], strict=True)
        return tuple(value for x, y in pairs for value in (a * x + b * y + c, d * x + e * y + f))

    def turn(item: Object) -> Object:
        return replace(
            item,
            box=item.box and hull(move(corners(item.box))),
            quad=item.quad and move(item.quad),
            polygons=tuple(map(move, item.polygons)),
            rle=item.rle and {**item.rle, "to_upright": affine},
        )

    return replace(
        sample,
        objects=tuple(map(turn, sample.objects)),
        words=tuple(replace(word, box=word.box and hull(move(corners(word.box)))) for word in sample.words),
        points=tuple((a * x + b * y + c, d * x + e * y + f) for x, y in sample.points),
    )
