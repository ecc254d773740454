"""The header of a simple JPEG is read without Pillow, and must be what Pillow reads."""

import io

import numpy as np
import pytest
from PIL import Image

from lit_mm.errors import BadSample
from lit_mm.samples import ImageRef
from lit_mm.sources.headers import header_of, open_image, read_header


def jpeg(mode="RGB", size=(37, 21), format="JPEG", **options):
    file = io.BytesIO()
    Image.new(mode, size).save(file, format, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def with_segment(data, marker, content):
    """Put right before the pixels, where it is last in the header."""
    at = data.index(b"\xff\xda")
    return data[:at] + bytes((0xFF, marker)) + (len(content) + 2).to_bytes(2, "big") + content + data[at:]


SIMPLE = {
    "baseline": jpeg(),
    "grey": jpeg("L"),
    "progressive": jpeg(progressive=True),
    "full chroma": jpeg(subsampling=0),
    "with a profile": jpeg(icc_profile=bytes(3000)),
    "with a thumbnail": with_segment(jpeg(), 0xED, jpeg(size=(8, 4))),
}
OTHERS = {
    "CMYK": jpeg("CMYK"),
    "two pictures": jpeg(format="MPO", save_all=True, append_images=[Image.new("RGB", (5, 5))]),
    "twelve bits": jpeg().replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"),
    "too large": jpeg().replace(b"\x08\x00\x15\x00\x25", b"\x08\xf0\x00\xf0\x00"),
    "late EXIF": with_segment(with_segment(jpeg(), 0xFE, bytes(40_000)), 0xE1, turned(6).tobytes()),
    "PNG": jpeg(format="PNG"),
    "empty": b"",
    **{f"orientation {number}": jpeg(exif=turned(number)) for number in range(1, 9)},
}


def stored(folder, data):
    (folder / "a.jpg").write_bytes(data)
    return ImageRef(str(folder / "a.jpg"))


def by_pillow(image):
    with open_image(image, whole=True) as opened:
        return header_of(opened)


def outcome(read, image):
    try:
        return read(image)
    except BadSample as error:
        return str(error)


@pytest.mark.parametrize("name", [*SIMPLE, *OTHERS])
def test_the_header_or_the_refusal_is_that_of_pillow(tmp_path, name):
    image = stored(tmp_path, (SIMPLE | OTHERS)[name])
    assert outcome(read_header, image) == outcome(by_pillow, image)


@pytest.mark.parametrize("name", SIMPLE)
def test_a_simple_jpeg_is_measured_without_pillow_and_anew_at_each_visit(tmp_path, monkeypatch, name):
    other = jpeg(size=(9, 50))
    monkeypatch.delattr(Image, "open")
    assert read_header(stored(tmp_path, SIMPLE[name])).upright == (37, 21)
    assert read_header(stored(tmp_path, other)).upright == (9, 50)


def test_a_rotation_is_found_wherever_the_first_read_ends(tmp_path):
    plain = jpeg()
    for padding in range(16_384 - len(plain) - 24, 16_384 - len(plain) + 64):
        data = with_segment(with_segment(plain, 0xFE, bytes(padding)), 0xE1, turned(6).tobytes())
        assert read_header(stored(tmp_path, data)).upright == (21, 37)


@pytest.mark.slow
def test_a_damaged_header_is_judged_as_pillow_judges_it(tmp_path):
    whole, rng = np.frombuffer(SIMPLE["baseline"], np.uint8), np.random.default_rng(0)
    cut = [whole[:length] for length in range(0, len(whole), 3)]
    changed = [np.where(rng.random(len(whole)) < 0.003, rng.choice([0, 1, 8, 0xC0, 0xFF]), whole) for _ in range(250)]
    for data in (*cut, *changed):
        image = stored(tmp_path, data.astype(np.uint8).tobytes())
        assert outcome(read_header, image) == outcome(by_pillow, image)
