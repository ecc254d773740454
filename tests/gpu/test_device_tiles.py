"""`resize_on_device` against the worker's own tiles. On the CPU, `floats` runs the arithmetic that a GPU has."""

import pytest
import torch
from PIL import Image

from lit_mm import ModelSpec
from lit_mm.errors import ConfigError
from lit_mm.families.registry import family_of
from lit_mm.vision import device_tiles
from tests.families.zoo import all_models
from tests.gpu.waits import waits
from tests.support import batches, chat, module, rendered, write_json

MODELS = all_models()
FAMILIES = ["smolvlm2", "qwen3_vl", "gemma4", "llava_onevision", "mistral3"]
"""One for each way of stacking tiles, and for grids with a margin and without. The last has the generic adapter."""
LEVELS = 2
"""Of 255: the most that a pixel resized in float32 is off, as the worker's kernel has weights of 16 bits."""


@pytest.fixture
def floats(monkeypatch):
    monkeypatch.setattr(device_tiles, "BYTE_KERNELS", ())


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Noise, which shows any shift: small, long, turned by its EXIF, larger than its tiles, and a clip."""
    folder, generator = tmp_path_factory.mktemp("chats"), torch.Generator().manual_seed(0)
    (folder / "clip").mkdir()
    sizes = {"small.png": (21, 14), "long.png": (9, 70), "turned.jpg": (60, 35), "large.png": (400, 300)}
    for name, (width, height) in (sizes | {f"clip/{number}.png": (20, 12) for number in range(4)}).items():
        image = Image.fromarray(torch.randint(256, (height, width, 3), generator=generator).byte().numpy())
        exif = image.getexif()
        exif[0x0112] = 6 if name == "turned.jpg" else 1
        image.save(folder / name, exif=exif)
    records = [{**chat("<image>What?", "Noise."), "images": [name]} for name in sizes]
    records += [chat("Who?", "Nobody."), {**chat("<video>What?", "Noise."), "videos": ["clip"], "fps": 2}]
    return {"path": write_json(folder / "chats.json", records), "task": "chat", "frames": 4}


def both(entry, **options):
    """The same batch without the option and with it."""
    options = {"batch_size": 6, "max_length": 4096, "group_by_length": False, **options}
    return [batches(module(train={"a": entry}, resize_on_device=on, **options), 1)[0] for on in (False, True)]


def packed(entry, **options):
    """The entry's samples in two rows."""
    opened = module(train={"a": entry}, **options).pipeline.entry("a", "train")
    samples = [rendered(opened, number) for number in range(6)]
    return opened.producer.collator([samples[:2], samples[2:]], packed=True)


def assert_near(found, expected):
    assert (found.shape, found.dtype, found.stride()) == (expected.shape, expected.dtype, expected.stride())
    off = (found.cpu().float() - expected).abs()
    assert off.max() <= LEVELS and off.mean() < 0.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gets_the_workers_tiles_without_waiting_or_is_refused(device, floats, chats, name):
    family = family_of(*MODELS[name]())
    options = {"processor": family, "video": "native" if family.video else "frames"}
    if family.name == "generic":
        with pytest.raises(ConfigError, match=r"needs the finished tiles.*resize_on_device=false"):
            module(train={"a": chats}, resize_on_device=True, **options)
        return
    expected, late = both(chats, **options)
    assert late.sources.numel() < expected.images.numel()
    # On the meta device a copy from the CPU shows, and reading a value fails.
    elsewhere = late.to("meta" if device == "cpu" else device)
    with waits(device) as found:
        inputs = elsewhere.model_inputs()
    assert found == [] and elsewhere.images.device == elsewhere.input_ids.device
    assert inputs.keys() == expected.model_inputs().keys()
    assert_near(late.to(device).images, expected.images)
    torch.testing.assert_close(late.prepared, expected.prepared)


@pytest.mark.parametrize(
    ("fit", "steps"),
    [
        ("crop", []),
        ("pad", [{"name": "crop", "scale": (0.02, 0.9)}, "flip", {"name": "flip", "vertical": True}]),
        ("stretch", [{"name": "pad", "grow": (1.0, 1.5), "place": "random"}, {"name": "rotate", "p": 0.3}]),
    ],
    ids=["plain", "cropped and flipped", "padded and at times warped"],
)
def test_packed_and_augmented_tiles_are_the_workers(device, monkeypatch, chats, fit, steps):
    spec = ModelSpec(template="chatml", image_size=48, tokens_per_tile=1, max_tiles=6, fit=fit, packs=True)
    expected, late = (packed({**chats, "augment": steps}, processor=spec, resize_on_device=on) for on in (False, True))
    assert late.sources.numel() < expected.images.numel()
    assert torch.equal(late.to("cpu").images, expected.images)
    monkeypatch.setattr(device_tiles, "BYTE_KERNELS", ())
    assert_near(late.to(device).images, expected.images)


def test_tiles_are_made_once_where_they_are_first_read_and_an_edit_of_them_stays(device, chats):
    expected, late = both(chats, num_workers=1)
    moved = late.to(device)
    assert "images" not in vars(moved) and moved.sources.device.type == device
    assert_near(moved.images, expected.images)
    moved.images.zero_()
    assert moved.sources is None and not moved.to("cpu").images.any()
    assert torch.equal(late.images, expected.images)
