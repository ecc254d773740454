"""Images of more than 8 bits: their values, and the two levels between which those are stretched to 8 bits."""

import io
from collections.abc import Sequence
from typing import IO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from lit_mm.errors import BadSample
from lit_mm.samples import ImageRef
from lit_mm.sources.documents import is_tiff, tiff_page
from lit_mm.sources.headers import header_of, opened_image
from lit_mm.sources.images import first_page

Levels = tuple[float, float]
"""The values that become black and white."""
_GREY, _RGB = 1, 2
"""A TIFF's PhotometricInterpretation."""
_OF_ALL_PLANES = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.Orientation, Tag.Compression, Tag.Predictor),
    *(Tag.RowsPerStrip, Tag.TileWidth, Tag.TileLength),
)
_BY_PLANE = (
    Tag.BitsPerSample,
    Tag.SampleFormat,
    Tag.StripOffsets,
    Tag.StripByteCounts,
    Tag.TileOffsets,
    Tag.TileByteCounts,
)
_NO_DATA_GAP = 10
"""A value that lies so many times the others' range away from them marks pixels without data."""


class Deep(NamedTuple):
    values: NDArray[np.generic]
    """(H, W, 1 or 3), in the file's own type."""
    opacity: NDArray[np.floating | np.bool_] | None = None
    """(H, W, 1), from 0 to 1."""
    orientation: int = 1


def read_deep(file: IO[bytes], image: ImageRef) -> Deep | None:
    """None for an image of at most 8 bits. Pillow reads grey images, and OpenCV those that Pillow would cut down."""
    file.seek(0)
    start, frame = file.read(26), 0
    if is_tiff(start):
        frame, tags = tiff_page(file, first_page(image))
        bits, bands = max(tags.get(Tag.BitsPerSample, (1,))), tags.get(Tag.SamplesPerPixel, 1)
        if bits <= 8:
            return None
        if bands > 1 and tags.get(Tag.PhotometricInterpretation) != _RGB:
            raise BadSample(f"the {bands} deep bands of {image} are not marked as colours. Save it as grey or RGB.")
        if bands > 1 and tags.get(Tag.PlanarConfiguration) == 2:
            return Deep(np.dstack([_plane(file, tags, band) for band in range(3)]))
        if bands > 1 or bits > 32:
            return _read_by_opencv(file, frame, has_alpha=tags.get(Tag.ExtraSamples) != (0,))
    elif start.startswith(b"\x89PNG") and start[24:25] == b"\x10":
        if start[25]:
            return _read_by_opencv(file, 0)._replace(orientation=header_of(opened_image(file)).orientation)
    elif start.startswith(b"P6"):
        return deep if (deep := _read_by_opencv(file, 0)).values.itemsize > 1 else None
    elif not start.startswith((b"P2", b"P5", b"Pf")):
        return None
    opened = opened_image(file)
    opened.seek(frame)
    if not opened.mode.startswith(("I", "F")):
        return None
    orientation, values = header_of(opened).orientation, np.asarray(opened)[..., None]
    clear = opened.info.get("transparency")
    return Deep(values, None if clear is None else values != clear, orientation)


def _plane(file: IO[bytes], tags: ImageFileDirectory_v2, band: int) -> NDArray[np.generic]:
    """One colour of a TIFF that stores them apart, which both libraries garble. It is read as a grey TIFF."""
    grey, bands = ImageFileDirectory_v2(prefix=tags.prefix), tags[Tag.SamplesPerPixel]
    grey.update({Tag.PhotometricInterpretation: _GREY} | {tag: tags[tag] for tag in _OF_ALL_PLANES if tag in tags})
    grey.update({tag: np.reshape(tags[tag], (bands, -1))[band].tolist() for tag in _BY_PLANE if tag in tags})
    if Tag.TileOffsets in grey:  # The file follows the new tags. Pillow moves the strips' offsets by itself.
        grey[Tag.TileOffsets] = np.add(grey[Tag.TileOffsets], grey.save(io.BytesIO())).tolist()
    grey.save(copy := io.BytesIO())
    file.seek(0)
    copy.write(file.read())
    return np.asarray(opened_image(copy))


def _read_by_opencv(file: IO[bytes], frame: int, has_alpha: bool = True) -> Deep:
    file.seek(0)
    data = np.frombuffer(file.read(), np.uint8)
    logging = getattr(cv2.utils, "logging", cv2)  # Where OpenCV 5 has it, or else 4.
    logged = logging.setLogLevel(0)  # It would print a line for each tag of a GeoTIFF.
    try:
        _, found = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(frame, frame + 1))
    finally:
        logging.setLogLevel(logged)
    if not found:
        raise ValueError("its pixels cannot be decoded")
    values = np.atleast_3d(found[0])
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype.name).max
    return Deep(values[..., 2::-1], values[..., 3:] / opaque if values.shape[2] == 4 and has_alpha else None)


def stretched(deep: Deep, levels: Levels | None) -> NDArray[np.uint8]:
    """(H, W, 3). What is no number is black, and transparency is laid on white."""
    black, white = levels or _range_of_type(deep.values)
    grey = np.nan_to_num((deep.values.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)
    if deep.opacity is not None:
        grey = 255 - (255 - grey) * deep.opacity
    return np.broadcast_to(grey + 0.5, (*grey.shape[:2], 3)).astype(np.uint8, order="C")


def _range_of_type(values: NDArray[np.generic]) -> Levels:
    """For an image whose dataset has no levels."""
    top = float(np.nan_to_num(values).max())
    ends = (1, 255, 65535) if values.dtype.kind == "f" else (65535,)
    return 0, next((end for end in ends if top <= end), top)


def levels_of(images: Sequence[NDArray[np.generic]]) -> Levels | None:
    """The least and the greatest value, but for outliers and a value that marks missing data. None if all are alike."""
    values = np.concatenate([np.zeros(0), *(image.ravel() for image in images)])
    distinct = np.unique(values := values[np.isfinite(values)])
    if len(distinct) < 2:
        return None
    if len(inner := distinct[1:-1]) > 2:
        gap = _NO_DATA_GAP * (inner[-1] - inner[0])
        values = values[(values >= inner[0] - gap) & (values <= inner[-1] + gap)]
    low, high = np.percentile(values, (1, 99), method="nearest")
    if margin := (high - low) / 2:  # Else a plain ground fills the images, and the rest is all that they show.
        values = values[(values >= low - margin) & (values <= high + margin)]
    return float(values.min()), float(values.max())


def nearest(choices: Sequence[Levels], own: Levels | None) -> Levels | None:
    """Of several datasets' levels, those that suit images with levels of their `own`."""
    black, white = own or (0, 0)
    return min(choices, key=lambda levels: abs(levels[0] - black) + abs(levels[1] - white), default=None)
