"""Each test fails when torch renames a private name that we use."""

import multiprocessing

from torch.utils.data import DataLoader

from lit_mm.runtime import torch_private


def test_a_new_storage_is_shared():
    storage = torch_private.new_shared_storage(100)
    assert storage.is_shared() and storage.nbytes() == 100


def test_a_loaders_workers_are_found_and_its_items_come_through_our_read(monkeypatch):
    reads, read = [], torch_private._read_unless_a_worker_died
    monkeypatch.setattr(torch_private, "_read_unless_a_worker_died", lambda *given: reads.append(given) or read(*given))
    others = set(multiprocessing.active_children())
    items = iter(DataLoader(["a", "b"], batch_size=None, num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - others
    assert torch_private.worker_processes(items) == [worker]
    torch_private.end_reads_with_the_workers(items)
    assert list(items) == ["a", "b"] and reads
