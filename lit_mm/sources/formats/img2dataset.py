"""What img2dataset writes beside its images. The images themselves are read as captions, tar shards or Parquet."""

import posixpath

from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.parsing.records import Record
from lit_mm.sources.source import Source

_IMAGE_COLUMNS = ("jpg", "jpeg", "png", "webp")


def is_download_report(record: Record) -> bool:
    """Whether it tells how the download of one image went."""
    return all(map(record.has, ("key", "url", "status")))


def is_sidecar(source: Source, file: str) -> bool:
    """Whether it is the Parquet file of reports that lies beside a shard, and holds no image."""
    if not posixpath.splitext(posixpath.basename(file))[0].isdecimal():
        return False
    record = source.peek(file)
    return is_download_report(record) and not any(map(record.has, ("image", *_IMAGE_COLUMNS)))


def with_image_column(source: Source, record: Record) -> Record | None:
    """The record with a column such as `jpg` as its image and `txt` as its caption; None for a failed download."""
    column = None if record.has("image") else next(filter(record.has, _IMAGE_COLUMNS), None)
    if column is None:
        return record
    if is_download_report(record) and record.get("status") != "success":
        source.leave_out("failed downloads are left out")
        use_whole(record.values)
        return None
    if record.has("txt") and record.look("txt") == record.look("caption"):
        record.get("txt")
    caption = {"caption": "txt"} if record.has("txt") and not record.has("caption") else {}
    return Record(record.values, {"image": column, **caption, **source.columns})
