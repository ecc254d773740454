import numpy as np
import pytest
from PIL import Image, ImageOps

from lit_mm.errors import BadSample
from lit_mm.samples import ImageRef
from lit_mm.sources.headers import sized
from lit_mm.vision import rendering
from lit_mm.vision.decoding import decode
from lit_mm.vision.geometry import View
from tests.support import picture


def shown(path, size=None):
    image = sized(ImageRef(str(path)))
    view = View.of(image.size, image.size).resized(*(size or image.size))
    return rendering.render(rendering.load(image, view), view, (0, 0, 0)).astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_comes_out_upright(data, orientation):
    path = data / f"exif-orientation/Landscape_{orientation}.jpg"
    expected = ImageOps.exif_transpose(Image.open(path)).resize((180, 120), Image.Resampling.BICUBIC)
    assert np.abs(shown(path, (180, 120)) - np.asarray(expected)).mean() < 3


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_other_formats_are_turned_upright_too(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.open(picture(tmp_path / "upright.png"))
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.array_equal(shown(tmp_path / f"a.{suffix}"), np.asarray(upright))


@pytest.mark.parametrize(("scale", "width"), [(1.0, 801), (0.51, 801), (0.5, 401), (0.2, 201), (0.01, 101)])
def test_a_jpeg_is_decoded_at_the_smallest_scale_that_serves(tmp_path, scale, width):
    assert decode(ImageRef(str(picture(tmp_path / "a.jpg", (801, 603)))), scale).pixels.shape[1] == width


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "jpg", (90, 90, 90)),
        ("RGBA", (255, 0, 0, 128), "png", (255, 127, 127)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("I;16", 32896, "png", (128, 128, 128)),
        ("I;16", 32896, "tiff", (128, 128, 128)),
        ("F", 0.5, "tiff", (128, 128, 128)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("RGB", (10, 200, 30), "gif", (10, 200, 30)),
    ],
)
@pytest.mark.parametrize("size", [(1, 1), (10_000, 20)])
def test_any_mode_becomes_rgb_whatever_the_extension(tmp_path, mode, colour, suffix, expected, size):
    Image.new(mode, size, colour).save(tmp_path / f"a.{suffix}")
    path = (tmp_path / f"a.{suffix}").rename(tmp_path / "a.bmp")
    assert np.abs(shown(path, (16, 16)) - expected).max() <= 1


def test_the_png_suite_decodes_with_its_contrast(data):
    for path in (data / "pngsuite").glob("bas*.png"):
        pixels = shown(path)
        assert pixels.shape == (32, 32, 3) and pixels.std() > 20, path


@pytest.mark.parametrize(("keep", "cause"), [(0, "empty"), (0.8, "damaged"), (None, "missing")])
def test_an_unusable_file_is_a_bad_sample(tmp_path, keep, cause):
    path = picture(tmp_path / "a.jpg", (300, 300))
    content = path.read_bytes()
    path.unlink() if keep is None else path.write_bytes(content[: int(keep * len(content))])
    with pytest.raises(BadSample, match=f"a.jpg is {cause}"):
        shown(path)
