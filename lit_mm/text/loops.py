"""End a list of boxes that has begun to repeat itself, as it would until `max_new_tokens`."""

from dataclasses import dataclass

import torch
from torch import Tensor

_WINDOW = 64
"""More tokens than a box and its label take in any codec, so that different boxes never look like a loop."""
_LONGEST_PERIOD = 256


def is_looping(ids: Tensor) -> Tensor:
    """For each row of (rows, length): whether its last tokens stand there for the third time, at equal distances."""
    recent = ids[:, -(_WINDOW + 2 * _LONGEST_PERIOD) :]
    if recent.shape[1] < _WINDOW:
        return ids.new_zeros(len(ids), dtype=torch.bool)
    windows = recent.unfold(1, _WINDOW, 1)
    same_at_distance = (windows == windows[:, -1:]).all(dim=2).flip(1)
    two_periods_back = same_at_distance[:, 2::2]
    one_period_back = same_at_distance[:, 1 : 1 + two_periods_back.shape[1]]
    return (one_period_back & two_periods_back).any(dim=1)


@dataclass(frozen=True)
class EndLoops:
    """A logits processor that leaves a looping row only the end token. It never waits for the device."""

    end_id: int

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        only_the_end = torch.full_like(scores[:1], -torch.inf)
        only_the_end[:, self.end_id].zero_()
        return torch.where(is_looping(ids)[:, None], only_the_end, scores)
