"""How much of what a run has learnt is lost when it is put into weights of 16 bits."""

from collections import defaultdict

import torch
from torch import Tensor

from lit_mm.errors import warn

_TOLERATED = 0.05
_ROWS = 16
"""Of each weight, as a sample. To measure all would take several float32 copies of it."""


class RoundingLoss:
    """The norm of the rounding error, as a share of the norm of the change. Each kind of change has its own share."""

    def __init__(self) -> None:
        self._errors: defaultdict[str, float] = defaultdict(float)
        self._changes: defaultdict[str, float] = defaultdict(float)
        self._dtype = ""

    def add(self, kind: str, before: Tensor, after: Tensor, dtype: torch.dtype) -> None:
        """A weight goes from `before` to `after`, and is then held in `dtype`."""
        if dtype == torch.float32 or before.shape != after.shape:
            return
        before, after = (value.detach()[:_ROWS].to("cpu", torch.float32) for value in (before, after))
        self._errors[kind] += (after.to(dtype).float() - after).square().sum().item()
        self._changes[kind] += (after - before).square().sum().item()
        self._dtype = str(dtype).removeprefix("torch.")

    def report(self, fix: str) -> None:
        shares = {kind: (self._errors[kind] / change) ** 0.5 for kind, change in self._changes.items() if change}
        lost = [f"{share:.0%} of what its {kind} have learnt" for kind, share in shares.items() if share > _TOLERATED]
        if lost:
            warn(f"in {self._dtype}, the checkpoint loses about {' and '.join(lost)} to rounding. {fix}")
