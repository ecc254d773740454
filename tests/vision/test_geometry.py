"""Paint a rectangle, send it through the whole pipeline, and find it where its text says."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from lit_mm import ModelSpec
from lit_mm.batches.budget import ImageBudget
from lit_mm.batches.encoder import Encoder
from lit_mm.batches.views import ViewChooser
from lit_mm.conversation import Boxes, Conversation, assistant, user
from lit_mm.errors import ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.results import Target
from lit_mm.runtime.seeding import generator
from lit_mm.samples import ImageRef, Object, corners
from lit_mm.sources.headers import sized
from lit_mm.text.codecs import Group
from lit_mm.vision.augmentation import Augmentation
from lit_mm.vision.geometry import View, scaling, transform
from lit_mm.vision.steps import Rotate
from tests.support import answers, batches, coco, module, painted, perfect

TILE = 96
STORED = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}
STEPS = [
    {"name": "resize", "factor": (0.3, 2.0)},
    {"name": "resize", "size": (300, 200)},
    {"name": "resize", "long_edge": (150, 900)},
    {"name": "crop", "scale": (0.6, 1.0)},
    {"name": "flip"},
    {"name": "flip", "vertical": True},
    {"name": "rotate", "degrees": 30},
    {"name": "rotate", "degrees": 180, "expand": False},
    {"name": "rotate", "degrees": (90, 90)},
    {"name": "perspective", "distortion": 0.4},
    {"name": "pad", "place": "random", "grow": (1.0, 1.3)},
    {"name": "pad", "place": "top_left"},
]
CODECS = {"plain": 0.001, "thousandths": 0.001, "pixels": 1 / TILE, "bins": 1 / 1024}


def red_rectangle(path, size, box, orientation=1):
    image = Image.new("RGB", size, (0, 0, 0))
    ImageDraw.Draw(image).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), (255, 0, 0))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image.transpose(Image.Transpose[STORED[orientation]]) if orientation > 1 else image
    stored.save(path, exif=exif, quality=95, subsampling=0)
    return sized(ImageRef(str(path)))


@pytest.fixture(scope="module")
def languages():
    with pytest.warns(UserWarning, match="codec added"):
        return {
            (codec, fit): ChatFormat(ModelSpec(template="plain", image_size=TILE, fit=fit), codec=codec)
            for codec in CODECS
            for fit in ("pad", "stretch", "crop")
        }


@pytest.mark.slow
@pytest.mark.parametrize("orientation", range(1, 9))
@settings(max_examples=40)
@given(
    size=st.sampled_from([(200, 150), (333, 501), (1080, 1920), (1603, 1201)]),
    place=st.tuples(st.floats(0, 0.5), st.floats(0, 0.5), st.floats(0.3, 0.5), st.floats(0.3, 0.5)),
    chain=st.lists(st.sampled_from(STEPS), max_size=4),
    codec=st.sampled_from(list(CODECS)),
    fit=st.sampled_from(["pad", "stretch", "crop"]),
    tiles=st.sampled_from([1, 4]),
    seed=st.integers(0, 10**6),
)
def test_the_written_box_encloses_the_painted_pixels_and_maps_back(
    languages, orientation, size, place, chain, codec, fit, tiles, seed
):
    x, y, width, height = (round(value * size[n % 2]) for n, value in enumerate(place))
    box, language = (x, y, min(x + width, size[0]), min(y + height, size[1])), languages[codec, fit]
    views = ViewChooser(ImageBudget(language.family, 3072, tiles), Augmentation.of(chain), Augmentation())
    encoder = Encoder(language, views, 4096)
    with tempfile.TemporaryDirectory() as folder:
        image = red_rectangle(Path(folder) / "a.jpg", size, box, orientation)
        plan = encoder.plan(Conversation(user(image), assistant(Boxes((Object("", box),)))), seed)
        rendered = encoder.render(plan)
    view, tiling = plan.pictures[0].view, plan.pictures[0].tiling
    grid = np.block(
        [[[rendered[row * tiling.columns + n]] for n in range(tiling.columns)] for row in range(tiling.rows)]
    )
    seen = painted(torch.from_numpy(grid).permute(2, 0, 1))
    ((_, written),), whole = language.codec.parse(plan.answer, view.size)
    slack = 1.5 + CODECS[codec] * max(view.size)
    assert whole and seen is not None
    assert min(seen[0] - written[0], seen[1] - written[1], written[2] - seen[2], written[3] - seen[3]) >= -slack
    # It is also tight, though a sharp corner fades a little before its tip.
    assert np.abs(np.subtract(seen, written)).max() <= slack + (
        2 if abs(view.matrix[0, 1] * view.matrix[0, 0]) > 1e-9 else 0
    )

    inverse = np.linalg.inv(view.matrix)
    if not all(view.point(corner) for corner in np.reshape(corners(box), (4, 2)).tolist()):
        return
    oriented = language.codec.write([Group("", [view.quad(Object("", box))])], view.size)
    ids = language.vocabulary.encode("".join(piece.text for piece in oriented))[0]
    (back,) = language.read(ids, Target("k", to_original=inverse.tolist(), input_size=view.size, oriented=True)).objects
    assert transform(view.matrix, back.quad) == pytest.approx(transform(view.matrix, corners(box)), abs=slack - 1.5)
    assert back.box == pytest.approx(box, abs=0.05 * max(size))


def test_centred_padding_is_in_the_text_and_undone_in_scoring(tmp_path):
    entry = coco(tmp_path, {1: [("all", [0, 0, 200, 100])]}, size=(200, 100))
    data = module(test={"e": {**entry, "task": "rec"}})
    (batch,) = data.test_dataloader()[0]
    assert next(answers(data, [batch]))[2] == "[0.000,0.250,1.000,0.750]<|im_end|>"
    assert perfect(data, batch)[0].objects[0].box == pytest.approx((0, 0, 200, 100))


def test_a_box_with_under_30_percent_in_view_is_gone():
    view = View.of((100, 100), (100, 100)).then(scaling(1, 1), (50, 100)).placed((100, 100), 0, 0)
    assert view.box(Object("", (40, 0, 70, 10))) == pytest.approx((40, 0, 50, 10))
    assert view.box(Object("", (41, 0, 72, 10))) is None


def test_a_turned_box_follows_its_polygon():
    view = Rotate((45, 45))(View.of((100, 100), (100, 100)), generator(0))
    x0, y0, x1, y1 = view.box(Object("", (0, 0, 100, 100), polygons=((50, 0, 100, 50, 50, 100, 0, 50),)))
    assert (x1 - x0, y1 - y0) == pytest.approx((50 * 2**0.5,) * 2)


@pytest.mark.parametrize("chain", [[], [{"name": "rotate", "degrees": (7, 7), "expand": False}]])
def test_shrinking_is_anti_aliased(tmp_path, chain):
    Image.fromarray((np.indices((700, 700)).sum(axis=0) % 2 * 255).astype(np.uint8)).save(tmp_path / "instances1.png")
    (batch,) = batches(
        module(train={"e": {**coco(tmp_path, {1: [("a", [1, 1, 9, 9])]}), "augment": chain}}, batch_size=1), 1
    )
    assert (batch.images.int() - 127).abs().max() <= 3


def test_a_users_step_gets_the_view_and_torchvisions_geometry_is_refused(tmp_path):
    entry = {**coco(tmp_path, {1: [("a", [0, 0, 32, 24])]}), "task": "rec"}
    data = module(train={"e": {**entry, "augment": [lambda view, rng: view.placed((128, 128), 1, 1)]}})
    assert next(answers(data, batches(data, 1)))[2].startswith("[0.500,0.625,0.750,0.812]")
    with pytest.raises(ConfigError, match="moves pixels without their boxes"):
        module(train={"e": {**entry, "augment": {"photometric": ["torchvision.transforms.v2.RandomHorizontalFlip"]}}})
