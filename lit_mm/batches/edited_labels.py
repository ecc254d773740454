"""Notice that a batch's labels were edited after their places were worked out, without waiting for a device."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_mm.runtime.torch_private import count_of_changes


class Stamp(NamedTuple):
    """Which tensor a device's labels were, and how often torch had changed it in place."""

    labels: Tensor
    """Kept alive, so that no later tensor gets its id."""
    id_and_version: tuple[int, int]


def stamp_of(labels: Tensor) -> Stamp | None:
    """None on the CPU, where the values tell; and for a tensor made in inference mode, which counts no changes."""
    return None if labels.is_cpu or labels.is_inference() else Stamp(labels, (id(labels), count_of_changes(labels)))


def supervised_places(labels: NDArray[np.int64], ignored: int) -> NDArray[np.intp]:
    """Where the tokens with a loss are, counting row after row."""
    supervised = labels != ignored
    supervised[:, 0] = False  # Nothing predicts a row's first token.
    return np.flatnonzero(supervised)


def may_be_edited(labels: Tensor, places: Tensor, stamp: Stamp | None, ignored: int) -> bool:
    """Whether other tokens than those at `places`, counted row after row, may be supervised by now."""
    if labels.is_cpu:
        return not places.is_cpu or _differ_on_the_cpu(labels, places, ignored)
    now = stamp_of(labels)
    return now is None or stamp is None or now.id_and_version != stamp.id_and_version


def _differ_on_the_cpu(labels: Tensor, places: Tensor, ignored: int) -> bool:
    return not np.array_equal(supervised_places(labels.numpy(), ignored), places.numpy())
