import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from lit_mm.samples import ImageRef
from lit_mm.tools.review.page import Pictures
from tests.support import picture


def held(*images, share=10**6):
    pictures = Pictures(10**7)
    return [pictures.held[number] for number in pictures.add(images, share)]


def pixels_of(shown):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(shown["source"].partition(",")[2]))), float)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_picture_is_upright_as_pillow_turns_it(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    Image.open(picture(tmp_path / "a.png", (120, 80))).save(path, exif=exif)
    expected, [shown] = ImageOps.exif_transpose(Image.open(path)), held(ImageRef(str(path)))
    assert shown["size"] == expected.size and np.abs(pixels_of(shown) - np.asarray(expected)).mean() < 4


def test_a_shrunk_picture_keeps_the_size_that_its_boxes_refer_to(tmp_path):
    [shown] = held(ImageRef(str(picture(tmp_path / "a.jpg", (4201, 301)))), share=3000)
    assert shown["size"] == (4201, 301) and len(shown["source"]) <= 3100 and pixels_of(shown).shape[1] < 2048


def test_an_image_of_several_samples_takes_room_once(tmp_path):
    image, pictures = ImageRef(str(picture(tmp_path / "a.png"))), Pictures(10**6)
    first, room = pictures.add([image], 10**5), pictures.room
    assert pictures.add([image], 10**5) == first and pictures.room == room < 10**6


def test_a_video_shows_frames_from_its_first_to_its_last_and_a_broken_one_says_why(tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=64, height=48)
        for second in range(15):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 15 * second, np.uint8))))
        container.mux(stream.encode())
    times = tuple(map(float, range(15)))
    frames = held(*(ImageRef(str(tmp_path / "a.mp4"), frame=(number, times)) for number in range(15)))
    assert [round(pixels_of(frame).mean() / 15) for frame in frames] == list(range(0, 15, 2))
    (tmp_path / "b.mp4").write_bytes(b"no video")
    for name in ("b.mp4", "missing.mp4"):
        assert name in held(ImageRef(str(tmp_path / name), frame=(0, times)))[0]["problem"]
