"""What the benchmarks share."""

import contextlib
import io
import statistics
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from lit_mm import MultimodalDataModule

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def batches(state: dict[str, Any] | None = None, **options: Any) -> Iterator[Any]:
    """lit_mm's training batches without end, once the first has come."""
    with contextlib.redirect_stdout(io.StringIO()):
        data = MultimodalDataModule(**options)
        data.setup("fit")
        if state:
            data.load_state_dict(state)
        stream = chain.from_iterable(repeat(data.train_dataloader()))
        return chain([next(stream)], stream)


def medians(measures: Mapping[Any, Callable[[], float]], rounds: int = 5) -> dict[Any, float]:
    """The contenders take turns, so that a change in the machine's speed hits all alike."""
    found = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: statistics.median(values[name] for values in found) for name in measures}
