import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from torch.overrides import TorchFunctionMode

from lit_mm import ModelSpec
from tests.gpu.waits import waits
from tests.support import batches, captions, module


def tensors(batch):
    own = {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}
    return {**own, **batch.prepared}


def first_batch(folder, **options):
    return batches(module(train={"a": captions(folder, 8)}, packing=True, max_length=64, **options), 1)[0]


def test_a_workers_batch_arrives_whole_and_without_waiting(device, tmp_path):
    expected, batch = first_batch(tmp_path, pin_memory=False), first_batch(tmp_path, num_workers=1)
    with waits(device) as found:
        moved = move_data_to_device(batch, torch.device(device))
        pixels = moved.pixel_values()
    assert found == []
    assert {value.device.type for value in tensors(moved).values()} == {device}
    torch.testing.assert_close(tensors(moved), tensors(expected), check_device=False)
    torch.testing.assert_close(pixels.cpu(), expected.pixel_values())


def test_lightning_is_made_to_copy_each_tensor_to_a_gpu_without_blocking(tmp_path):
    class Copies(TorchFunctionMode):
        """Notes them, and makes none."""

        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is not torch.Tensor.to:
                return function(*arguments, **(options or {}))
            asked.append(options["non_blocking"])
            return arguments[0]

    batch, asked = first_batch(tmp_path), []
    with Copies():
        move_data_to_device(batch, torch.device("cuda", 0))
    assert asked == [True] * len(tensors(batch))


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("setting", "pinned"), [(None, True), (False, False)])
def test_every_tensor_is_pinned_unless_that_is_turned_off(tmp_path, workers, setting, pinned):
    batch = first_batch(tmp_path, num_workers=workers, pin_memory=setting)
    assert {value.is_pinned() for value in tensors(batch).values()} == {pinned}


def test_a_batch_that_is_dropped_while_its_copy_is_queued_arrives_whole(device, tmp_path):
    """Its worker fills the buffer again. On the CPU the moved batch is that buffer, so it must not."""
    options = {"train": {"a": captions(tmp_path, 40)}, "processor": ModelSpec(template="chatml", image_size=96)}
    loader = module(**options, num_workers=1, pin_memory=False).train_dataloader()
    loader.next_batch()
    if device == "cuda":
        torch.cuda._sleep(10**9)  # Cycles, for which the copies wait.
    moved = [loader.next_batch().to(device).images for _ in range(9)]
    expected = [batch.images for batch in batches(module(**options), 10)[1:]]
    torch.testing.assert_close(moved, expected, check_device=False)
