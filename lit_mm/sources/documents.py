"""The pages inside PDF and TIFF files. `headers.file_of` makes a bad sample of any error that is not ours."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

from lit_mm.errors import BadSample, ConfigError
from lit_mm.samples import ImageRef

_REDUCED, _MASK = 1, 4
"""Bits of a TIFF's NewSubfileType."""
_PDFIUM = threading.RLock()
"""PDFium takes one thread at a time, whichever document it has. A fork waits, so no worker inherits half a call."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_PDFIUM.acquire, after_in_parent=_PDFIUM.release, after_in_child=_PDFIUM.release)


def is_pdf(start: bytes) -> bool:
    """By a file's first bytes. A web server may have put blank lines or a byte order mark before them."""
    return start.lstrip(b"\xef\xbb\xbf\r\n\t ").startswith(b"%PDF-")


def is_tiff(start: bytes) -> bool:
    return start[:4] in PREFIXES


@contextmanager
def open_pdf(file: IO[bytes], image: ImageRef) -> Iterator[Any]:
    """pypdfium2's document, which reads only the parts of the file that are asked for."""
    try:
        import pypdfium2
    except ImportError:
        raise ConfigError(f'{image} is a PDF, which needs the extra `pdf`: pip install ".[pdf]".') from None
    file.seek(max(0, file.seek(0, io.SEEK_END) - 65_536))
    if b"%%EOF" not in file.read().rstrip(b"\0\r\n ")[-1024:]:  # PDFium would show the lost parts as blank paper.
        raise BadSample(f"the PDF {image} is damaged: its end is missing.")
    with _PDFIUM:
        try:
            document = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            is_locked = error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
            fault = "locked. Save a copy without its password" if is_locked else "damaged, or has no pages"
            raise BadSample(f"the PDF {image} is {fault}.") from None
        with document:
            if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                raise BadSample(f"the PDF {image} is an XFA form, whose pages are not stored. Print it to a new PDF.")
            document.init_forms()
            yield document


def tiff_page(file: IO[bytes], page: int) -> tuple[int, ImageFileDirectory_v2]:
    return next(islice(tiff_pages(file), page - 1, None))


def tiff_pages(file: IO[bytes]) -> Iterator[tuple[int, ImageFileDirectory_v2]]:
    """Each page's number among the file's frames, and its tags. Thumbnails, masks and pyramid levels are no pages."""
    file.seek(0)
    start = file.read(16)
    start = start if b"+" in start[2:4] else start[:8]  # The longer one is BigTIFF's.
    offset, seen, first_width = ImageFileDirectory_v2(start).next, set[int](), 0
    while offset and offset not in seen:
        tags = ImageFileDirectory_v2(start)
        file.seek(offset)
        tags.load(file)
        if tags.next is None or Tag.ImageWidth not in tags:
            raise ValueError("a page's description is cut off")
        is_unmarked_level = Tag.TileWidth in tags and tags[Tag.ImageWidth] <= (first_width + 1) // 2
        if not (tags.get(Tag.NewSubfileType, 0) & (_REDUCED | _MASK) and (seen or tags.next)) and not is_unmarked_level:
            first_width = first_width or tags[Tag.ImageWidth]
            yield len(seen), tags
        seen.add(offset)
        offset = tags.next
