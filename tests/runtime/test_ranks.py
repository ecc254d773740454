import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from lit_mm.errors import ConfigError
from lit_mm.runtime.ranks import largest


def test_ranks_of_another_backend_that_gloo_cannot_join_are_told_the_variable(monkeypatch):
    """torch's fake backend stands for NCCL. Gloo is real, and fails before it opens a socket."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no_such_card")
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(ConfigError, match=r"no_such_card.* Set GLOO_SOCKET_IFNAME"):
            largest(1)
    finally:
        dist.destroy_process_group()
