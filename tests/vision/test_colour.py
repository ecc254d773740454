import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from lit_mm.vision.augmentation import Augmentation
from tests.support import picture

STEPS = [
    *Augmentation.of("document").photometric,
    v2.ColorJitter(0.5, 0.9),
    v2.ColorJitter(hue=0.2),
    v2.RandomAutocontrast(),
]


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_each_step_gives_torchvisions_pixels_and_leaves_the_global_generator(tmp_path, step):
    pixels = np.array(Image.open(picture(tmp_path / "a.png"))) // 2 + np.random.default_rng(0).integers(
        0, 99, (30, 40, 3), np.uint8
    )
    changed = 0
    for seed in range(8):
        torch.manual_seed(seed)
        theirs, state = step(torch.from_numpy(pixels).permute(2, 0, 1)).permute(1, 2, 0).numpy(), torch.get_rng_state()
        assert np.abs(Augmentation(photometric=(step,)).recolour(pixels, seed).astype(int) - theirs).max() <= 2
        assert torch.equal(state, torch.get_rng_state())
        changed += np.abs(theirs.astype(int) - pixels).max() > 5
    assert changed
