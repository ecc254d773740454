"""Workers fill their buffers again, and no batch that anything still refers to may change."""

import gc
import os
import random
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import Dataset

from lit_mm.pipeline.workers import Workers
from tests.support import captions, module
from tests.warm import warm_starts

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
SIZE = 1 << 17


class Numbered(Dataset):
    """Each item is full of its number."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, number):
        return torch.full((self.sizes[number],), number, dtype=torch.int16)


def mapped():
    """The files of shared memory that this process holds."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/dev/shm/torch_" in line}


@pytest.fixture
def earlier():
    list(Workers(1).run([0]))  # The first workers of a process leave it a flag, for good.
    gc.collect()
    return mapped()


def test_a_few_buffers_serve_all_batches_and_end_with_the_loader(earlier):
    seen = set()
    for number, item in enumerate(Workers(2).run(Numbered([SIZE] * 60))):
        assert (item == number).all()
        seen |= mapped() - earlier
    del item
    assert 2 <= len(seen) <= 10 and mapped() <= earlier


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_what_is_kept_of_a_batch_stays_as_it_was_also_after_its_worker(start_method):
    keeps = [lambda t: t, lambda t: t[5:9], lambda t: t.numpy()[::7], lambda t: t.detach(), torch.from_dlpack]
    rng, kept = random.Random(0), {}
    sizes = [rng.choice([1, 9, SIZE, SIZE, SIZE + 1, 2 * SIZE, 9 * SIZE]) for _ in range(100)]
    with warm_starts() if start_method == "spawn" else nullcontext():
        for number, item in enumerate(Workers(1, start_method=start_method).run(Numbered(sizes))):
            assert len(item) == sizes[number]
            if rng.random() < 0.5:
                kept[number] = rng.choice(keeps)(item)
            if kept and rng.random() < 0.3:
                dropped = rng.choice(list(kept))
                assert (kept.pop(dropped) == dropped).all()
    assert len(kept) > 10 and all((part == number).all() for number, part in kept.items())


def test_the_buffers_of_batches_that_were_kept_for_a_while_are_let_go(earlier):
    items = Workers(1).run(Numbered([SIZE] * 80))
    kept = [next(items) for _ in range(30)]
    assert len(mapped() - earlier) >= len(kept)
    kept.clear()
    for _ in range(40):
        next(items)
    assert len(mapped() - earlier) <= 5


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("keeper", ["parent", "child"])
def test_a_batch_stays_as_it_was_when_the_other_side_of_a_fork_drops_it(keeper):
    items = Workers(1).run(Numbered([SIZE] * 20))
    held, (reading, writing) = [next(items).numpy()], os.pipe()
    next(items)
    if (child := os.fork()) == 0:
        if keeper == "parent":
            held.clear()
            os._exit(0)
        os.read(reading, 1)
        os._exit(int(held[0].any()))
    if keeper == "parent":
        os.waitpid(child, 0)
    else:
        held.clear()
    for _ in range(10):
        next(items)
    os.write(writing, b"!")
    os.close(reading), os.close(writing)
    assert not (held[0].any() if keeper == "parent" else os.waitpid(child, 0)[1])


def test_tensors_of_any_type_and_shape_arrive_as_they_left():
    whole = torch.arange(2 * SIZE).view(2, -1)
    item = [whole, whole[1, ::3], whole[1, 3:9], whole.T.bfloat16(), whole > 5, torch.empty(0, 4), torch.tensor(0.5)]
    for arrived in list(Workers(1).run([item] * 3)):
        torch.testing.assert_close(arrived, item, rtol=0, atol=0, check_stride=True)


def test_tiles_that_are_kept_outlast_later_batches_and_a_restart_of_the_workers(tmp_path):
    from lit_mm import ModelSpec  # Here, as a spawned worker imports this file.

    options = {"train": {"a": captions(tmp_path, 40)}, "processor": ModelSpec(template="chatml", image_size=96)}
    direct, handed_over = (module(**options, num_workers=count).train_dataloader() for count in (0, 1))
    pairs = []
    for number in range(18):
        expected, found = direct.next_batch().images, handed_over.next_batch().images
        assert torch.equal(expected, found)
        if number % 4 == 0:
            pairs.append((expected[1, 0], found[1, 0]))
        if number == 9:
            handed_over.close()
    assert all(torch.equal(*pair) for pair in pairs)
