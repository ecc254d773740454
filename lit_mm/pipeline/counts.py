"""Count, report and limit bad and shortened samples, as their batches are consumed."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lit_mm.batches.producer import AnyBatch
from lit_mm.errors import BadSample, DataError, warn
from lit_mm.results import Skipped
from lit_mm.runtime.cache import cache_folder, is_writable, lock_for
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.runtime.seeding import stable_hash


class OverBudget(DataError):
    """Too many of a val or test entry's samples are bad for its scores to count. All ranks raise it together."""


@dataclass
class SampleCounts:
    """Of one stage, on one rank, by entry."""

    stage: str
    sizes: Mapping[str, int]
    on_error: str
    budget: float
    drawn: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)
    bad: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def totals(self) -> dict[str, int]:
        """As `STAGE/NAME/WHAT`."""
        bad = {name: len(keys) for name, keys in self.bad.items()}
        kinds = {"samples": self.drawn, "truncated": self.truncated, "bad": bad}
        return {f"{self.stage}/{name}/{kind}": of.get(name, 0) for name in self.sizes for kind, of in kinds.items()}

    def add(self, batch: AnyBatch, folder: Path | None) -> None:
        """Bad samples are listed in the `folder`'s skipped.jsonl."""
        self.drawn.update(key.partition("/")[0] for row in batch.keys for key in row)
        for key in batch.truncated:
            name = key.partition("/")[0]
            self.truncated[name] += 1
            if self.truncated[name] == 1:
                warn(
                    f"{self.stage}.{key} is longer than max_length and was shortened. Others like it are only counted."
                )
        for item in batch.skipped:
            self._skip(item, folder)

    def _skip(self, item: Skipped, folder: Path | None) -> None:
        name, message = item.key.partition("/")[0], f"{self.stage}.{item.key}: {item.cause}"
        if self.on_error == "raise":
            raise BadSample(message)
        if item.key in self.bad[name]:
            return
        self.bad[name].add(item.key)
        if self._record(item, folder):
            warn(f"{message} It is {'replaced by another sample' if self.stage == 'train' else 'counted as bad'}.")
        # The second bound stops a rank that sees only a slice of the entry, once its rate is beyond doubt.
        allowed = min(
            math.ceil(self.budget * self.sizes[name]), 10 + 2 * self.budget * (self.drawn[name] + len(self.bad[name]))
        )
        if self.stage == "train" and len(self.bad[name]) > allowed:
            raise DataError(self._beyond_budget(name, len(self.bad[name]), f"The last was {item.key}: {item.cause}"))

    def check_budget(self, name: str) -> None:
        """Stop if the ranks together have found too many bad samples in a val or test entry. All must call this."""
        bad = set().union(*from_each_rank(self.bad[name], by_host=False))
        if len(bad) > math.ceil(self.budget * self.sizes[name]):
            raise OverBudget(self._beyond_budget(name, len(bad), f"One is {min(bad)}, and skipped.jsonl has all."))

    def _beyond_budget(self, name: str, count: int, example: str) -> str:
        return (
            f"{self.stage}.{name}: {count} bad samples so far, which is beyond the budget of {self.budget:.1%} "
            f"of {self.sizes[name]:,}. {example} Mend the data, or raise error_budget."
        )

    def _record(self, item: Skipped, folder: Path | None) -> bool:
        """Add the sample to skipped.jsonl. False if another rank, or this run before a resume, already has."""
        if folder is None:
            return True
        path = folder / "skipped.jsonl"
        line = json.dumps({"stage": self.stage, "key": item.key, "cause": item.cause}) + "\n"
        folder.mkdir(parents=True, exist_ok=True)
        locks = cache_folder("locks")
        locked = locks / f"{stable_hash(str(path)):x}" if is_writable(locks) else folder / f".{path.name}"
        with lock_for(locked), open(path, "a+", encoding="utf-8") as file:
            file.seek(0)
            if line in file:
                return False
            file.write(line)
        return True
