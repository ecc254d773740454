import numpy as np
from PIL import Image

from tests.support import batches, module, picture, write_json


def test_a_batch_has_the_pixels_the_captions_and_which_of_them_match(tmp_path):
    texts = {"a.png": ["a cat", "a pet"], "b.png": ["a pet"], "c.png": ["a car"]}
    for seed, name in enumerate(texts):
        picture(tmp_path / name, (24, 16), seed)
    rows = [{"id": name, "image": name, "captions": own} for name, own in texts.items()]
    entry = {"path": write_json(tmp_path / "c.jsonl", rows), "task": "contrastive", "size": 16}
    drawn = set()
    for batch in batches(module(train={"e": entry}, batch_size=3, processor=None), 12):
        names = [key.removeprefix("e/") for (key,) in batch.keys]
        assert batch.matches.tolist() == [[text in texts[name] for text in batch.captions] for name in names]
        assert batch.matches.diagonal().all()
        middle = np.asarray(Image.open(tmp_path / names[0]))[:, 4:20]
        assert np.array_equal((batch.images[0] * 255).round().permute(1, 2, 0), middle)
        drawn.update(batch.captions)
    assert drawn == {"a cat", "a pet", "a car"}
