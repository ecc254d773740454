import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from lit_mm.errors import ConfigError
from tests.support import batches, captions, coco, dump, module, painted, warm_python, write_json

CHAIN = [{"name": "crop", "scale": (0.8, 1.0)}, "flip", {"name": "rotate", "degrees": 180}]


@pytest.mark.slow
def test_a_batch_has_every_field_and_real_dota_shapes_cover_their_paint(data, tmp_path):
    records = []
    for sample in dump(data / "dota"):
        size = sample["images"][0]["width"], sample["images"][0]["height"]
        inside = [o for o in sample["objects"] if min(o["box"]) > 0 and o["box"][2] < size[0] and o["box"][3] < size[1]]
        for number, item in enumerate(
            sorted(inside, key=lambda o: (o["box"][0] - o["box"][2]) * (o["box"][3] - o["box"][1]))[:24:8]
        ):
            large = Image.new("RGB", (4 * size[0], 4 * size[1]))
            ImageDraw.Draw(large).polygon([4 * value - 0.5 for value in item["quad"]], (255, 0, 0))
            name = f"{sample['key']}_{number}"
            large.reduce(4).save(tmp_path / f"{name}.png")
            large.reduce(2).save(tmp_path / f"{name}_band.jpg", quality=95, subsampling=0)
            records.append(
                {
                    "dataid": name,
                    "file": f"{name}.png",
                    "kinds": [item["category"]],
                    "obbox": [item["quad"]],
                    "parallels": [f"{name}_band.jpg"],
                }
            )
    task = {"name": "layout", "size": 768, "instance_size": 32, "masks": True, "parallels": True}
    entry = {
        "path": write_json(tmp_path / "l.jsonl", records),
        "columns": {"categories": "kinds"},
        "task": task,
        "augment": CHAIN,
    }
    for batch in batches(module(train={"e": entry}, processor=None), 3):
        assert batch.image.shape == (4, 3, 768, 768) and batch.image.is_contiguous()
        assert (batch.image.min(), batch.image.max()) == (-1, 1) and batch.masks.shape == (4, 1, 768, 768)
        for row, (name,) in enumerate(batch.categories):
            assert batch.caption[row] == f"An image with 1 {name}." and batch.keys[row] == [f"e/{batch.dataid[row]}"]
            assert (
                batch.instances[row].shape == (1, 3, 32, 32) and batch.instances[row][0, 0, 14:18, 14:18].max() > -0.5
            )
            box = (batch.bbox[row][0] * 768).numpy()
            for image in (batch.image[row], *batch.parallels[row]):
                seen = np.array(painted((image + 1) * 127.5))
                assert ((seen - box) * [1, 1, -1, -1]).min() >= -1.5 and np.abs(seen - box).max() <= 2.5
            quad = Image.new("1", (768, 768))
            ImageDraw.Draw(quad).polygon((batch.obbox[row][0] * 768 - 0.5).tolist(), 1)
            red = batch.image[row, 0] > 0
            shapes = torch.stack([red, batch.masks[row, 0], torch.from_numpy(np.array(quad))])
            near_red, near_mask, near_quad = torch.nn.functional.max_pool2d(shapes.float(), 3, 1, 1).bool()
            assert not (red & ~(near_mask & near_quad)).any() and (shapes[1] & ~near_red).sum() <= 0.02 * red.sum()
            # The quad keeps its corners where the crop has cut the object off.
            assert not (shapes[1] & ~near_quad).any()


def test_real_coco_masks_equal_pycocotools_and_instances_pad(data):
    from pycocotools.coco import COCO

    path = data / "coco/annotations/instances_val2017.json"
    oracle, task = COCO(path), {"name": "layout", "size": 256, "instance_size": 16, "masks": True, "max_objects": 2}
    (batch,) = batches(module(train={"e": {"path": path, "task": task}}, batch_size=12), 1)
    assert batch.instances.shape == (12, 2, 3, 16, 16) and batch.valid.sum(dim=1).tolist() == list(map(len, batch.bbox))
    assert batch.to("meta").bbox[0].device.type == "meta"
    for row, key in enumerate(batch.dataid):
        if items := [item for item in oracle.imgToAnns[int(key)] if not item["iscrowd"]]:
            largest = max(items, key=lambda item: item["bbox"][2] * item["bbox"][3])
            expected = np.array(
                Image.fromarray(oracle.annToMask(largest)).resize((256, 256), Image.Resampling.NEAREST), bool
            )
            assert (expected ^ batch.masks[row, 0].numpy()).sum() < 0.08 * expected.sum()


def test_a_run_length_mask_is_moved_without_blending():
    from pycocotools import mask

    from lit_mm.samples import Object
    from lit_mm.vision.geometry import View, scaling
    from lit_mm.vision.rendering import mask_of

    pixels = np.asfortranarray(np.random.default_rng(0).integers(0, 2, (6, 8), dtype=np.uint8))
    rle = {"size": [6, 8], "counts": mask.encode(pixels)["counts"].decode()}
    view = View.of((8, 6), (8, 6)).then(scaling(-2, 2, 16, 0), (16, 12))
    assert np.array_equal(mask_of(Object("", rle=rle), view), pixels[:, ::-1].repeat(2, 0).repeat(2, 1))


def test_layouts_cannot_share_a_loader_with_conversations(tmp_path):
    boxes = coco(tmp_path, {1: [("cat", [1, 2, 30, 20])]})
    with pytest.raises(ConfigError, match=r"train\.a: a layout entry cannot share a loader"):
        module(train={"a": {**boxes, "task": "layout"}, "b": captions(tmp_path, 1)})


@pytest.mark.slow
def test_the_example_trains_under_ddp_and_saves_a_picture(tmp_path):
    done = warm_python("examples/layout_to_image.py", "--steps", 40, "--devices", 2, "--out", tmp_path / "samples.png")
    assert float(done.stdout.split("Held-out loss ")[1].split(";")[0]) < 0.2
    assert np.asarray(Image.open(tmp_path / "samples.png")).std() > 30
