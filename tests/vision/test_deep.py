"""Images of more than 8 bits keep their contrast, by levels that belong to the dataset."""

import pickle
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from lit_mm import ChatSession
from lit_mm.errors import BadSample, ConfigError, LitMMWarning
from lit_mm.samples import ImageRef
from lit_mm.vision import rendering
from lit_mm.vision.decoding import decode
from lit_mm.vision.deep import levels_of
from tests.support import command, module, python, train, write_json
from tests.training.test_export import card_of

GROUND, BLOCK = (4, 4), (32, 32)


def scene(low, high, dtype, block=0.3):
    """A ground that rises a little to `high`, a block at this share of the range, and a strip at `low`."""
    shares = np.tile(np.linspace(0.97, 1, 64), (64, 1))
    shares[20:44, 20:44], shares[60:] = block, 0
    return (low + shares * (high - low)).astype(dtype)


def entry(folder, *arrays, suffix="tif"):
    folder.mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        assert cv2.imwrite(str(folder / f"{number}.{suffix}"), array[..., ::-1] if array.ndim == 3 else array)
    rows = [{"id": n, "image": f"{n}.{suffix}", "caption": "A block."} for n in range(len(arrays))]
    return {"path": str(write_json(folder / "all.jsonl", rows)), "overlap": "keep"}


def seen(data, stage="train", name="a", number=0):
    return decode(data.pipeline.datasets[stage][name][number].image).pixels.astype(int)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        (0, 4095, "uint16", "png"),
        (0, 4095, "uint16", "pgm"),
        (7400, 7800, "uint16", "tif"),
        (-1000, 400, "int16", "tif"),
        (-25, -5, "float32", "tif"),
        (1e-9, 3e-9, "float64", "tif"),
        (0, 255, "int32", "tif"),
    ],
)
def test_a_block_stands_out_in_the_batch(tmp_path, low, high, dtype, suffix):
    data = module(train={"a": entry(tmp_path, scene(low, high, dtype), suffix=suffix) | {"augment": False}})
    assert seen(data)[BLOCK] == pytest.approx([0.3 * 255] * 3, abs=2)
    tile = next(iter(data.train_dataloader())).images[0].int()
    middle = tile.shape[-1] // 2
    assert tile[0, 1, middle] - tile[0, middle, middle] > 160


@pytest.mark.parametrize(("dtype", "suffix"), [("uint16", "png"), ("uint16", "tif"), ("uint16", "ppm"), ("f4", "tif")])
def test_colours_keep_their_low_bits_and_their_order(tmp_path, dtype, suffix):
    colours = np.stack([scene(0, 200, dtype, block) for block in (0.8, 0.4, 0.1)], axis=2)
    data = module(train={"a": entry(tmp_path, colours, suffix=suffix)})
    assert seen(data)[BLOCK] == pytest.approx([204, 102, 25], abs=2)


def test_one_value_is_one_grey_in_every_image_and_stage(tmp_path):
    cold, warm = scene(7000, 7400, "uint16", 1), scene(7400, 7800, "uint16", 0)
    other = entry(tmp_path / "other", scene(7300, 7500, "uint16", 0.5))
    data = module(train={"a": entry(tmp_path / "a", cold, warm)}, val={"b": other}, predict={"c": other})
    places = [("train", "a", 0), ("train", "a", 1), ("val", "b", 0), ("predict", "c", 0)]
    assert [seen(data, *place)[BLOCK][0] for place in places] == [128] * 4


def test_evaluation_takes_the_levels_of_the_train_entry_that_it_is_like(tmp_path):
    trained = {"a": entry(tmp_path / "a", scene(-25, -5, "float32")), "b": entry(tmp_path / "b", scene(100, 500, "f4"))}
    data = module(train=trained, test={"c": entry(tmp_path / "c", scene(200, 400, "float32", 0))})
    assert seen(data, "test", "c")[BLOCK][0] == 64


def test_evaluation_outside_the_levels_is_warned_of(tmp_path):
    with pytest.warns(LitMMWarning, match=r"val.b: .* come out blank"):
        module(
            train={"a": entry(tmp_path / "a", scene(0, 1, "f4"))}, val={"b": entry(tmp_path / "b", scene(50, 90, "f4"))}
        )


@pytest.mark.parametrize("seed", range(20))
def test_outliers_and_missing_data_do_not_move_the_levels(seed):
    rng = np.random.default_rng(seed)
    low, span = rng.uniform(-50, 8000), rng.uniform(1, 300)
    values = rng.uniform(low, low + span, 20_000)
    values[:100] = low + span * rng.uniform(3, 1000, 100) * rng.choice([-1, 1])
    values[100:3000] = rng.choice([np.nan, np.inf, -np.inf])
    assert levels_of([values]) == pytest.approx((low, low + span), abs=span / 100)
    values[:8000] = rng.choice([-9999, -3.4e38, 65535])
    assert levels_of([values]) == pytest.approx((low, low + span), abs=span / 100)


def test_a_small_thing_on_a_plain_ground_is_no_outlier():
    assert levels_of([np.array([7400] * 9999 + [7500])]) == (7400, 7500)


def test_what_is_no_number_is_black(tmp_path):
    values = scene(-25, -5, "float32")
    values[GROUND] = np.nan
    pixels = seen(module(train={"a": entry(tmp_path, values)}))
    assert (pixels[GROUND][0], pixels[BLOCK][0]) == (0, pytest.approx(77, abs=1))


def test_the_users_levels_serve_evaluation_too_and_leave_8_bits_alone(tmp_path):
    given = entry(tmp_path / "a", scene(0, 1000, "uint16"), scene(0, 200, "uint8")) | {"levels": [0, 600]}
    data = module(train={"a": given}, val={"b": entry(tmp_path / "b", scene(0, 500, "uint16"))})
    assert [seen(data)[BLOCK][0], seen(data, number=1)[BLOCK][0], seen(data, "val", "b")[BLOCK][0]] == [128, 60, 64]
    with pytest.raises(ConfigError, match=r"train.a: `levels`"):
        module(train={"a": given | {"levels": [5, 5]}})


def test_a_state_keeps_its_levels_and_one_without_any_keeps_the_range_of_the_type(tmp_path):
    state = module(train={"a": entry(tmp_path / "a", scene(0, 40_000, "uint16"))}).state_dict()
    later = {"test": {"b": entry(tmp_path / "b", scene(0, 20_000, "uint16", 0.5))}}
    data = module(**later)
    assert seen(data, "test", "b")[BLOCK][0] == 128
    data.load_state_dict(state)
    assert seen(data, "test", "b")[BLOCK][0] == 64
    data.load_state_dict({name: value for name, value in state.items() if name != "levels"})
    assert seen(data, "test", "b")[BLOCK][0] == round(10_000 / 257)
    again = module(**later)
    again.load_state_dict(data.state_dict())
    assert seen(again, "test", "b")[BLOCK][0] == round(10_000 / 257)


def test_spawned_workers_have_the_levels(tmp_path):
    dataset = module(train={"a": entry(tmp_path, scene(7400, 7800, "uint16"))}).pipeline.datasets["train"]["a"]
    assert pickle.loads(pickle.dumps(dataset))[0].image.levels == (7400, 7800)


def planar(path, values, *, compressed=False, tiled=False, photometric=2):
    """Each colour in two strips or tiles of its own."""
    halves = [values[rows, :, band].tobytes() for band in range(3) for rows in (slice(32), slice(32, 64))]
    parts = [zlib.compress(half) if compressed else half for half in halves]
    lengths = tuple(map(len, parts))
    offsets = tuple(np.cumsum((0, *lengths[:-1])).tolist())
    tags = ImageFileDirectory_v2(prefix=b"MM" if values.dtype.byteorder == ">" else b"II")
    tags.update({256: 64, 257: 64, 258: (8 * values.itemsize,) * 3, 259: 8 if compressed else 1, 262: photometric})
    tags.update({277: 3, 284: 2, 339: (3 if values.dtype.kind == "f" else 1,) * 3})
    places = {322: 64, 323: 32, 324: tuple(1000 + at for at in offsets), 325: lengths}
    tags.update(places if tiled else {273: offsets, 278: 32, 279: lengths})
    with path.open("wb") as file:
        tags.save(file)
        file.seek(1000 if tiled else file.tell())
        file.write(b"".join(parts))
    return str(path)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<f4"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("tiled", [False, True])
def test_colours_in_planes_of_their_own_keep_their_low_bits(tmp_path, dtype, compressed, tiled):
    expected = np.random.default_rng(0).integers(256, size=(64, 64, 3))
    path = planar(tmp_path / "a.tif", (7000 + expected).astype(dtype), compressed=compressed, tiled=tiled)
    assert np.array_equal(decode(ImageRef(path, levels=(7000, 7255))).pixels, expected)


def test_bands_that_are_no_colours_are_refused(tmp_path):
    with pytest.raises(BadSample, match="Save it as grey or RGB"):
        decode(ImageRef(planar(tmp_path / "a.tif", np.zeros((64, 64, 3), "u2"), photometric=1)))


def test_the_png_suites_16_bit_files_are_what_pillow_shows_on_white(data):
    for name in ("basn2c16", "basn4a16", "basn6a16"):
        path = data / "pngsuite" / f"{name}.png"
        expected = Image.alpha_composite(Image.new("RGBA", (32, 32), "white"), Image.open(path).convert("RGBA"))
        assert np.abs(decode(ImageRef(str(path))).pixels.astype(int) - np.asarray(expected)[..., :3]).max() <= 2


@pytest.mark.slow
def test_prediction_chat_and_the_exports_card_use_the_checkpoints_levels(tmp_path, monkeypatch):
    given = entry(tmp_path / "a", scene(7000, 7800, "uint16"))["path"]
    train(tmp_path / "run", f"data.train.a.path={given}", "trainer.max_steps=1", "data.batch_size=1")
    entry(tmp_path / "new", scene(7100, 7300, "uint16", 0.5))
    checkpoint, image, greys = tmp_path / "run/checkpoints/last.ckpt", tmp_path / "new/0.tif", []

    def watched(*arguments):
        greys.append((decoded := decode(*arguments)).pixels[BLOCK][0])
        return decoded

    monkeypatch.setattr(rendering, "decode", watched)
    ChatSession(checkpoint).ask("What?", image, max_new_tokens=1)
    assert greys == [64]
    predict = f"data.predict.p.path={image}", "data.predict.p.max_new_tokens=1"
    train(tmp_path / "predicted", "mode=predict", f"ckpt={checkpoint}", *predict)
    assert len(greys) > 1 and set(greys) == {64}
    command("export", checkpoint, tmp_path / "export")
    card = card_of(tmp_path / "export")
    shallow = decode(ImageRef(str(image), levels=(7000, 7800))).pixels
    assert np.array_equal(card["opened"](image, "a").convert("RGB"), shallow)


@pytest.mark.slow
def test_opencvs_threads_are_off_in_workers_only():
    program = """
import cv2
cv2.setNumThreads(3)
from lit_mm.pipeline.workers import Workers
import lit_mm.vision.decoding
class Threads:
    def __len__(self): return 1
    def __getitem__(self, number): return cv2.getNumThreads()
print(*Workers(1, start_method="fork").run(Threads()), cv2.getNumThreads())
"""
    assert python("-c", program).stdout.split() == ["1", "3"]
