"""The images and videos that a conversation names or holds."""

import base64
import binascii
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from lit_mm.errors import BadSample, DataError
from lit_mm.samples import ImageRef, Size, Video
from lit_mm.sources.headers import header_of, read_header
from lit_mm.sources.parsing.records import Record, as_number
from lit_mm.sources.source import Source

_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{32,}")
"""How JPEG, PNG, GIF and WebP files begin."""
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


class Media:
    """Finds those of one record, each once."""

    def __init__(self, source: Source, file: str) -> None:
        self.source, self.file = source, file
        self._found: dict[object, ImageRef] = {}

    def image(self, value: Any) -> ImageRef:
        """`value` is a path, a URL, base64, bytes, or an object that holds one of them."""
        name = image_in(Record(value)) if isinstance(value, dict) else value
        if name is None:
            raise DataError(f"an image must have a path, a URL or bytes, and this has none: {str(value)[:60]!r}.")
        if isinstance(name, str) and (name.startswith("data:") or _BASE64_IMAGE.fullmatch(name)):
            name = _decoded(name)
        if not isinstance(name, str | bytes):
            return self.source.image(name, self.file)
        if name not in self._found:
            self._found[name] = self.source.image(
                name.removeprefix("file://") if isinstance(name, str) else name, self.file
            )
        return self._found[name]

    def size(self, image: ImageRef) -> Size | None:
        """Upright. None where it cannot be read, which makes a bad sample later."""
        held = next((name for name, found in self._found.items() if found is image and isinstance(name, bytes)), None)
        try:
            return (header_of(Image.open(io.BytesIO(held))) if held else read_header(image)).upright
        except (BadSample, OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return None

    def video(self, record: Record, item: Any) -> Video:
        """`item` is a path, or an object with a path and times of its own; else the record's times apply."""
        own = Record(item) if isinstance(item, dict) else record
        start, end, fps = (
            None if (value := own.get(name)) is None else as_number(value, name) for name in ("start", "end", "fps")
        )
        name = video_in(own) if isinstance(item, dict) else item
        return Video(self.source.finder.find(name, self.source.roots(self.file, "videos", "frames")), start, end, fps)


def image_in(part: Record) -> Any:
    """The name or the bytes of the image that a part holds, at whatever depth its API puts them; or None."""
    for name in _ABOUT:
        part.get(name)
    if (data := part.get(*_ENCODED)) is not None:
        part.get("path")  # Hugging Face keeps the name that the file once had.
        return _decoded(data) if isinstance(data, str) else data
    value = part.get(*_NAMED)
    return image_in(Record(value)) if isinstance(value, dict) else value


def video_in(part: Record) -> Any:
    value = part.get("video", "path", "url", "video_url", "value", "file_data", "file_uri")
    return video_in(Record(value)) if isinstance(value, dict) else value


def _decoded(text: str) -> bytes:
    is_url = text.startswith("data:")
    try:
        return base64.b64decode(text.partition(",")[2] if is_url else text, altchars=b"-_")
    except (binascii.Error, ValueError):
        raise DataError(f"an image's data{' URL' * is_url} is not valid base64.") from None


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
