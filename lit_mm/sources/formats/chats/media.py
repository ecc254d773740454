"""The images and videos that a conversation names or holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef, Video
from lit_mm.sources.images import embedded_or_named, from_base64
from lit_mm.sources.parsing.records import Record, as_number
from lit_mm.sources.source import Source

_ENCODED = "bytes", "base64", "b64_json", "image_base64", "data"
_NAMED = "image_url", "url", "image", "value", "source", "inline_data", "file_data", "file_uri", "uri", "content"
_ABOUT = "type", "media_type", "mime_type", "format"
"""What the file's own bytes tell."""


@dataclass(frozen=True, slots=True)
class Listed:
    """A marker that takes one of the images that the record lists: the one at `index`, or else the next."""

    index: int | None = None
    is_part: bool = False


Slot = ImageRef | Listed


@dataclass(frozen=True, slots=True)
class Media:
    """Finds the images and videos of the records of one file."""

    source: Source
    file: str

    def image(self, value: Any) -> ImageRef:
        """`value` is a path, a URL, base64, bytes, or an object that holds one of them."""
        name = image_in(Record(value)) if isinstance(value, dict) else value
        if name is None:
            raise DataError(f"an image must have a path, a URL or bytes, and this has none: {str(value)[:60]!r}.")
        name = embedded_or_named(name)
        return self.source.image(name.removeprefix("file://") if isinstance(name, str) else name, self.file)

    def video(self, record: Record, item: Any) -> Video:
        """`item` is a path, or an object with a path and times of its own; else the record's times apply."""
        own = Record(item) if isinstance(item, dict) else record
        start, end, fps = (
            None if (value := own.get(name)) is None else as_number(value, name) for name in ("start", "end", "fps")
        )
        if (metadata := own.get("video_metadata")) is not None:  # Gemini's. Its `fps` only says how to sample.
            start, end = (_seconds(Record(metadata), name) for name in ("start_offset", "end_offset"))
        name = video_in(own) if isinstance(item, dict) else item
        return Video(self.source.finder.find(name, self.source.roots(self.file, "videos", "frames")), start, end, fps)


def _seconds(holder: Record, name: str) -> float | None:
    """A duration of Protocol Buffers: `"1.5s"`, or its fields `seconds` and `nanos`."""
    value = holder.get(name)
    if isinstance(value, dict):
        return as_number(value.get("seconds") or 0, name) + as_number(value.get("nanos") or 0, name) / 1e9
    return None if value is None else as_number(str(value).removesuffix("s"), name)


def image_in(part: Record) -> Any:
    """The name or the bytes of the image that a part holds, at whatever depth its API puts them; or None."""
    for name in _ABOUT:
        part.get(name)
    if (data := part.get(*_ENCODED)) is not None:
        part.get("path")  # Hugging Face keeps the name that the file once had.
        return from_base64(data) if isinstance(data, str) else data
    value = part.get(*_NAMED)
    return image_in(Record(value)) if isinstance(value, dict) else value


def video_in(part: Record) -> Any:
    part.get("mime_type")
    value = part.get("video", "path", "url", "video_url", "value", "file_data", "file_uri")
    return video_in(Record(value)) if isinstance(value, dict) else value


def in_marker_order(slots: Sequence[Slot], listed: Sequence[ImageRef]) -> list[ImageRef]:
    """The image of each marker, then the listed ones that no marker took. A record may list what a part names."""
    images, rest, named = [], iter(listed), []
    for slot in slots:
        if isinstance(slot, Listed) and slot.index is not None and slot.index < len(listed):
            slot = listed[slot.index]
        if isinstance(slot, ImageRef):
            images.append(slot)
            named.append(slot)
        elif slot.index is None and (image := next(rest, None)):
            images.append(image)
        elif slot.is_part:
            raise DataError(f"an image part names no image, and the record lists only {len(listed)}.")
    return images + [image for image in rest if image not in named]
