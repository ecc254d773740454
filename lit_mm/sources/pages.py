"""The field `page` or `pages` of a record."""

from collections.abc import Callable
from contextlib import suppress

from lit_mm.errors import BadSample, DataError
from lit_mm.samples import ImageRef
from lit_mm.sources.headers import read_headers
from lit_mm.sources.images import is_image, named_pages, with_pages
from lit_mm.sources.parsing.records import Record, as_cell_list


def with_pages_of(record: Record, image: ImageRef, readable: ImageRef, doubt: Callable[[str, str], None]) -> ImageRef:
    """The image with the pages that the record names. Beside a scan of one page, the field only says which that was.

    `readable` is where the image can be read right now, and `doubt` is `Source.doubt_field`.
    """
    field, path = record.field_for("page"), image.path.lower()
    if field is None or named_pages(image) or (is_image(path) and not path.endswith((".tif", ".tiff"))):
        return image
    given = ",".join(map(str, as_cell_list(record.look("page"))))
    may_be_a_count = field.lower() == "pages" and str(record.look("page")).isdecimal() and not record.is_named("page")
    pages: list[int | None] = []
    if may_be_a_count or not path.endswith(".pdf"):
        with suppress(BadSample):  # It is reported when it is used.
            pages = list(read_headers(readable))
    if pages == [None]:
        return image
    if len(as_cell_list(record.look("image"))) > 1:
        raise DataError(f"`{field}` does not tell which of the files it is for. Write each as in a.pdf#page=3.")
    if may_be_a_count and given == str(len(pages)) != "1":
        fix = f"If so, set `ignore: [{field}]`. If it is the page to show, set `columns: {{page: {field}}}`."
        doubt(field, f"may be the document's number of pages. {fix}")
    record.whole("page")
    return with_pages(image, given)
