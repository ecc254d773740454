import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from lit_mm.errors import LitMMError
from lit_mm.pipeline.workers import Workers
from tests.support import ROOT, captions, coco, module, unavailable

pytestmark = pytest.mark.slow


def test_a_killed_worker_is_named_also_when_torchs_handler_is_not_first_to_notice(tmp_path):
    others = set(psutil.Process().children())
    loader = module(train={"a": captions(tmp_path, 4)}, num_workers=1).train_dataloader()
    loader.next_batch()
    (worker,) = set(psutil.Process().children()) - others
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        worker.kill()
        with pytest.raises(LitMMError, match=rf"worker \(pid {worker.pid}\) was killed by signal 9"):
            for _ in range(9):
                loader.next_batch()
    finally:
        signal.signal(signal.SIGCHLD, handler)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("count", [1, 2])
def test_a_worker_killed_halfway_through_an_item_is_named_without_torchs_handler(count):
    """torch sets no handler for a loader that starts off the main thread."""
    others = set(psutil.Process().children())
    items = Workers(count, start_method="fork").run([b"larger than a pipe" * 50_000] * 20)
    next(items)
    workers = set(psutil.Process().children()) - others
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        time.sleep(1)  # For the next item to fill the pipe.
        for worker in workers:
            worker.kill()
        with pytest.raises(LitMMError, match="was killed by signal 9"):
            list(items)
    finally:
        signal.signal(signal.SIGCHLD, handler)


def test_an_item_that_cannot_leave_its_worker_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="pickle"):
        next(Workers(1).run([(n for n in "a")]))


def test_batches_larger_than_dev_shm_arrive_whole_with_one_warning_that_names_the_option(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        unavailable("a mount namespace needs unshare and root")
    small = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    line = ["unshare", "-m", "--propagation", "private", "sh", "-c", small, "sh", sys.executable, __file__, tmp_path]
    done = subprocess.run(line, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stderr.count("--shm-size") == 1 and "/dev/shm is full" in done.stdout


def compare_with_and_without_workers(folder):
    from lit_mm import ModelSpec, Pipeline

    boxes = coco(folder, {n: [("cat", [0, 0, 20, 20])] for n in range(4)})
    large = ModelSpec(template="chatml", image_size=2048, tokens_per_tile=4)
    kinds = {
        "image": {"train": {"a": {**boxes, "task": {"name": "layout", "size": 1024}}}},
        "images": {"train": {"a": captions(folder, 4)}, "processor": large},
    }
    for field, options in kinds.items():
        loaders = [Pipeline(**options, batch_size=6, num_workers=count).train_loader() for count in (0, 2)]
        for _ in range(2):
            direct, handed_over = (getattr(loader.next_batch(), field) for loader in loaders)
            assert direct.nbytes > 64 << 20 and torch.equal(direct, handed_over)
        loaders[1].close()
    with open("/dev/shm/filler", "wb") as filler:
        filler.write(bytes(shutil.disk_usage("/dev/shm").free - 4096))
    with pytest.raises(LitMMError, match="--shm-size") as refusal:
        Pipeline(**kinds["image"], num_workers=1).train_loader()
    print(refusal.value)


if __name__ == "__main__":
    from pathlib import Path

    assert shutil.disk_usage("/dev/shm").total == 64 << 20
    compare_with_and_without_workers(Path(sys.argv[1]))
