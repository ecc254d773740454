import numpy as np
import pytest
from PIL import Image

from lit_mm import ModelSpec
from lit_mm.runtime.seeding import generator
from lit_mm.samples import corners, hull
from lit_mm.vision.augmentation import Augmentation
from lit_mm.vision.geometry import View, transform
from tests.support import answers, dump, module, picture, write_json


def test_unsure_words_on_real_receipts_are_black_and_unspoken(data, tmp_path):
    """The receipts have no confidences, so every third line gets a low one."""
    samples = dump(data / "sroie/box", "--images", data / "sroie/img")[2:8]
    records = [
        {
            "id": s["key"],
            "image": s["images"][0]["path"],
            "words": [{**w, "confidence": (0.89, 0.9, 1)[n % 3]} for n, w in enumerate(s["words"])],
        }
        for s in samples
    ]
    loaded = module(
        test={"r": {"path": write_json(tmp_path / "r.jsonl", records)}},
        processor=ModelSpec(template="plain", image_size=1024),
        batch_size=1,
    )
    for record, batch in zip(records, loaded.test_dataloader()[0], strict=True):
        assert (
            next(answers(loaded, [batch]))[2]
            == " ".join(w["text"] for w in record["words"] if w["confidence"] >= 0.9) + "<|im_end|>"
        )
        for word in record["words"]:
            x0, y0, x1, y1 = map(round, transform(np.linalg.inv(batch.targets[0].to_original), word["box"]))
            inside = batch.images[0, :, y0 + 3 : y1 - 3, x0 + 3 : x1 - 3]
            assert inside.numel() == 0 or (inside.max() < 10) == (word["confidence"] < 0.9)


@pytest.mark.parametrize(("options", "answer"), [({}, "one two three"), ({"keep_lines": True}, "one two\nthree")])
def test_text_files_serve_ocr(tmp_path, options, answer):
    picture(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("one two\r\n\r\nthree\r\n")
    data = module(test={"r": {"path": tmp_path, "task": {"name": "ocr", **options}}})
    assert next(answers(data, data.test_dataloader()[0]))[2] == answer + "<|im_end|>"


@pytest.mark.parametrize(
    ("style", "size", "edges", "angle"),
    [
        ("document", (300, 900), (960, 1008), 5),
        ("paragraph", (400, 100), (200, 800), 1),
        ("paragraph", (3000, 100), (1024, 1024), 1),
        ("identity", (30, 90), (1024, 1024), 0),
    ],
)
def test_each_styles_geometry_has_its_parameters_and_keeps_the_page(style, size, edges, angle):
    views = [Augmentation.of(style).move(View.of(size, (1024, 1024)), generator(n)) for n in range(600)]
    flat = [view.matrix for view in views if abs(view.matrix[2, :2]).sum() < 1e-12]
    assert len(flat) / 600 == pytest.approx(0.9 if angle else 1, abs=0.04)
    long = int(size[1] > size[0])
    lengths = [np.hypot(*matrix[:2, long]) * max(size) for matrix in flat]
    assert (min(lengths), max(lengths)) == pytest.approx(edges, rel=0.02)
    assert max(abs(np.degrees(np.arctan2(m[1, 0], m[0, 0]))) for m in flat) == pytest.approx(angle, rel=0.05)
    for view in views:
        x0, y0, x1, y1 = hull(transform(view.matrix, corners((0, 0, *size))))
        assert view.size == (1024, 1024) and min(x0, y0, 1024 - x1, 1024 - y1) > -1e-6


def test_each_styles_photometric_steps_are_the_specified_ones():
    jitter, *others = Augmentation.of("document").photometric
    assert (jitter.brightness, jitter.contrast, jitter.hue, jitter.saturation) == ((0.8, 1.2), (0.7, 1.0), None, None)
    described = [(type(step).__name__, step.p, getattr(step, "sharpness_factor", None)) for step in others]
    assert described == [
        ("RandomGrayscale", 0.5, None),
        ("RandomInvert", 0.5, None),
        ("RandomAdjustSharpness", 0.5, 0),
        ("RandomAdjustSharpness", 0.5, 2),
    ]
    assert list(map(repr, Augmentation.of("paragraph").photometric)) == list(map(repr, [jitter, *others[:2]]))


def test_a_tiling_family_gets_its_own_canvas_and_a_style_turns_augmentation_on(tmp_path, smol_processor):
    Image.new("RGB", (300, 900), "white").save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("text")
    entry = {"path": tmp_path, "task": {"name": "ocr", "style": "document"}}
    data = module(train={"r": entry}, processor=smol_processor, batch_size=2)
    batch = next(iter(data.train_dataloader()))
    assert batch.num_tiles.tolist() == [9, 9] and not batch.images[:9].equal(batch.images[9:])


def test_a_sure_word_under_the_black_of_an_unsure_one_is_not_asked_for(tmp_path):
    picture(tmp_path / "a.png")
    words = [("blot", [0, 0, 20, 20], 0.1), ("under", [2, 2, 18, 18], 1), ("clear", [18, 0, 40, 20], 1)]
    record = {
        "image": "a.png",
        "words": [dict(zip(("text", "box", "confidence"), word, strict=True)) for word in words],
    }
    data = module(test={"r": {"path": write_json(tmp_path / "r.jsonl", [record])}})
    assert next(answers(data, data.test_dataloader()[0]))[2] == "clear<|im_end|>"
