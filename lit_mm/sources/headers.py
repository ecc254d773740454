"""The size and orientation of an image or its pages, and a sample's coordinates brought into the upright frame."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, NamedTuple

import simplejpeg
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from lit_mm.errors import BadSample, LitMMError, MissingMedia, StorageError, warn
from lit_mm.samples import ImageRef, Object, Polygon, Sample, Size, corners, hull
from lit_mm.sources import storage
from lit_mm.sources.documents import is_pdf, is_tiff, open_pdf, tiff_pages
from lit_mm.sources.images import MOST_PAGES, check_one_page, named_pages

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_JPEG_START = 16_384
"""So many bytes hold the header of most JPEGs that have no EXIF data."""
_PLAIN_FRAME = re.compile(rb"\xff[\xc0-\xc2]\x00[\x0b\x11]\x08")
"""The start of the segment that declares one or three channels of 8 bits."""
_PIXELS_PER_POINT = 2
"""A PDF's page counts as an image of 144 dpi."""
_MOST_PDF_BYTES = 256 << 20
Affine = tuple[float, float, float, float, float, float]
"""a, b, c, d, e, f: the point (x, y) goes to (ax + by + c, dx + ey + f)."""


class Header(NamedTuple):
    stored: Size
    orientation: int
    """EXIF's 1 to 8."""
    plain_jpeg: bool = False
    is_pdf: bool = False

    @property
    def upright(self) -> Size:
        return (self.stored[1], self.stored[0]) if self.orientation > 4 else self.stored

    def to_upright(self) -> Affine:
        w, h = self.stored
        return (
            *((1, 0, 0, 0, 1, 0), (-1, 0, w, 0, 1, 0), (-1, 0, w, 0, -1, h), (1, 0, 0, 0, -1, h)),
            *((0, 1, 0, 1, 0, 0), (0, -1, h, 1, 0, 0), (0, -1, h, -1, 0, w), (0, 1, 0, -1, 0, w)),
        )[self.orientation - 1]


@contextmanager
def open_image(image: ImageRef, *, whole: bool) -> Iterator[Image.Image]:
    """Open without decoding."""
    with file_of(image, whole) as file, warnings.catch_warnings(action="ignore"):
        yield opened_image(file)


def opened_image(file: IO[bytes]) -> Image.Image:
    return Image.open(file, formats=_FORMATS)


@contextmanager
def file_of(image: ImageRef, whole: bool) -> Iterator[IO[bytes]]:
    """Whatever a decoder raises inside the block becomes a bad sample; disk faults do not."""
    try:
        if image.path[-4:].lower() == ".pdf":
            if storage.size(image.path) > _MOST_PDF_BYTES:
                raise BadSample(f"the PDF {image} has over {_MOST_PDF_BYTES >> 20} MB. Split it.")
            whole = storage.archive_of(image.path, None) is not None  # PDFium seeks, which is slow in a zip file.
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
        raise BadSample(f"the image {image} is damaged: {str(error).rstrip('.')}.") from None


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
    """Of a document, that of its first page, or of the first that is named."""
    return next(iter(read_headers(image).values()))


def read_headers(image: ImageRef) -> dict[int | None, Header]:
    """By page: of those that are named, or else of all. A file that is one image has only the page None."""
    with file_of(image, whole=False) as file:
        start = file.read(_JPEG_START)
        if not named_pages(image) and (header := _simple_jpeg_header(start)):
            return {None: header}
        with warnings.catch_warnings(action="ignore"):
            if is_pdf(start):
                return _pdf_headers(file, image)
            if is_tiff(start):
                return _tiff_headers(file, image)
            _chosen_pages(image, 1)
            return {None: header_of(opened_image(file))}


def _pdf_headers(file: IO[bytes], image: ImageRef) -> dict[int | None, Header]:
    with open_pdf(file, image) as pdf:
        sizes = {page: pdf.get_page_size(page - 1) for page in _chosen_pages(image, len(pdf))}
    return {
        page: Header(_allowed_size(width * _PIXELS_PER_POINT, height * _PIXELS_PER_POINT), 1, is_pdf=True)
        for page, (width, height) in sizes.items()
    }


def _tiff_headers(file: IO[bytes], image: ImageRef) -> dict[int | None, Header]:
    found = [tags for _, tags in islice(tiff_pages(file), max(named_pages(image), default=MOST_PAGES) + 1)]
    headers: dict[int | None, Header] = {}
    for page in _chosen_pages(image, len(found)):
        tags = found[page - 1]
        size = _allowed_size(tags[Tag.ImageWidth], tags[Tag.ImageLength])
        is_turned = tags.get(Tag.Orientation) in range(5, 9)  # The decoders turn it upright by themselves.
        headers[page if len(found) > 1 else None] = Header((size[1], size[0]) if is_turned else size, 1)
    return headers


def _chosen_pages(image: ImageRef, count: int) -> Sequence[int]:
    pages = named_pages(image)
    if (last := max(pages, default=1)) > count:
        raise BadSample(f"{image} has no page {last:,}, as it has {count:,}. Pages are counted from 1.")
    if not pages and count > MOST_PAGES:
        raise BadSample(f"{image} has over {MOST_PAGES:,} pages. Name those that the sample is about, in `pages`.")
    return pages or range(1, count + 1)


def _allowed_size(width: float, height: float) -> Size:
    """Under the limit at which Pillow refuses an image."""
    if width * height > (most := 2 * (Image.MAX_IMAGE_PIXELS or math.inf)):
        raise Image.DecompressionBombError(f"a page has {width:,.0f}×{height:,.0f} pixels, and the limit is {most:,}.")
    return max(1, round(width)), max(1, round(height))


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
    return _with_size(image, image.page, read_header(image))


def pages_of(image: ImageRef) -> list[ImageRef]:
    """A document's pages, or else the image alone, with their sizes."""
    return [_with_size(image, page, header) for page, header in read_headers(image).items()]


def _with_size(image: ImageRef, page: int | None, header: Header) -> ImageRef:
    orientation = header.orientation * header.plain_jpeg
    return ImageRef(image.path, image.name, *header.upright, image.span, None, orientation, page, image.levels)


def measure(sample: Sample) -> Sample:
    """The sample with an image for each page, the true upright size of each, and its coordinates in that frame."""
    if not sample.images:
        return sample
    stated, headers = sample.image, read_headers(sample.image)
    placed = sample.points or any(item.box for item in sample.objects) or any(word.box for word in sample.words)
    page, header = next(iter(headers.items()))
    if placed and header.is_pdf and len(headers) == 1:
        header = headers[page] = _as_stated(stated, header)
    images = [_with_size(stated, *item) for item in headers.items()]
    images += [page for image in sample.images[1:] for page in pages_of(image)]
    sample = replace(sample, images=tuple(images), parallels=tuple(map(sized, sample.parallels)))
    if placed:
        check_one_page(sample)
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


def _as_stated(image: ImageRef, header: Header) -> Header:
    """A PDF has no pixels, so its page takes the annotation's size if that has the page's shape."""
    if image.width is None:
        raise BadSample(f"its boxes have no unit, as {image} is a PDF. Give fractions, or a `width` and a `height`.")
    has_the_shape = math.isclose(image.size[0] * header.stored[1], image.size[1] * header.stored[0], rel_tol=0.01)
    return header._replace(stored=image.size) if has_the_shape else header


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
