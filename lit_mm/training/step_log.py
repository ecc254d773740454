"""A run's `steps.jsonl`: each step's samples and their losses, each validation's scores, and places in the stream.

The first line has the version. Every other has a `step`, which never goes down from one line to the next.
"""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_mm.errors import DataError, StorageError, warn
from lit_mm.pipeline.progress import Progress
from lit_mm.runtime.cache import replacing, write_text
from lit_mm.training.evaluation.prediction_files import plain_number

FILE, VERSION = "steps.jsonl", 1
_HEADER = json.dumps({"version": VERSION}) + "\n"


@dataclass(frozen=True, slots=True)
class LoggedStep:
    step: int
    """Optimizer steps count from 1."""
    batches: range
    """Their numbers in each rank's stream."""
    rows: Sequence[Sequence[str]]
    """The keys in each row, batch after batch, and within a batch rank after rank."""
    losses: Sequence[float]
    """For each key, the mean over its terms. NaN where it was not finite."""
    terms: Sequence[int]
    """For each key, its supervised tokens. A preference pair is one term."""

    @property
    def keys(self) -> list[str]:
        return [key for row in self.rows for key in row]


@dataclass(frozen=True, slots=True)
class LoggedScores:
    step: int
    scores: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class LoggedPlace:
    """Where the stream was after `step`, and what its data was from then on."""

    step: int
    state: Mapping[str, Any]
    """Of the train loader."""


Logged = LoggedStep | LoggedScores | LoggedPlace


def _line(record: Logged) -> str:
    fields: dict[str, object]
    if isinstance(record, LoggedStep):
        batches, losses = [record.batches.start, record.batches.stop], list(map(plain_number, record.losses))
        fields = {"batches": batches, "keys": record.rows, "losses": losses, "terms": record.terms}
    elif isinstance(record, LoggedScores):
        fields = {"scores": {name: plain_number(value) for name, value in record.scores.items()}}
    else:
        fields = {"stream": record.state}
    return json.dumps({"step": record.step, **fields}, separators=(",", ":")) + "\n"


def _record(line: bytes) -> Logged | None:
    """None for a line that is damaged."""
    try:
        fields = json.loads(line)
        step = int(fields["step"])
        if "stream" in fields:
            Progress.from_state(fields["stream"])
            return LoggedPlace(step, fields["stream"])
        if "scores" in fields:
            return LoggedScores(step, {name: _number(value) for name, value in fields["scores"].items()})
        losses, terms = list(map(_number, fields["losses"])), list(map(int, fields["terms"]))
        record = LoggedStep(step, range(*fields["batches"]), fields["keys"], losses, terms)
        return record if len(record.keys) == len(losses) == len(terms) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _check_version(path: Path, header: bytes) -> None:
    try:
        version = json.loads(header)["version"]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path}, line 1: this is not the step log of a run. Move the file away.") from None
    if version != VERSION:
        raise DataError(f"{path} has the format version {version}, not {VERSION}. Upgrade lit_mm.")


def read(run_folder: Path) -> Iterator[Logged]:
    """Nothing for a run without a log. A last line that is still being written, or was cut short, is left out."""
    path = run_folder / FILE
    if not path.is_file():
        return
    damaged = []
    with open(path, "rb") as file:
        _check_version(path, file.readline())
        for number, line in enumerate(file, 2):
            if record := _record(line):
                yield record
            elif line.endswith(b"\n") and line.strip():
                damaged.append(number)
    if damaged:
        more = f", as are {len(damaged) - 1} later ones" if damaged[1:] else ""
        warn(f"{path}, line {damaged[0]}: it is damaged and left out{more}.")


def begin(run_folder: Path, step: int, earlier_folder: Path | None = None) -> None:
    """Leave a log that ends at `step`: the folder's own, or a copy of that of the run which is resumed here."""
    path = run_folder / FILE
    earlier = earlier_folder and earlier_folder / FILE
    if earlier and earlier.is_file() and earlier.resolve() != path.resolve():
        with replacing(path) as draft:
            shutil.copyfile(earlier, draft)
    if not path.is_file():
        write_text(path, _HEADER)
    try:
        with open(path, "rb+") as file:
            _check_version(path, file.readline())
            end = file.tell()
            for line in file:
                if line.endswith(b"\n") and (record := _record(line)) and record.step <= step:
                    end = file.tell()
            file.truncate(end)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}.") from error


def append(run_folder: Path, records: Sequence[Logged], *, durable: bool = False) -> None:
    """`durable` waits for the disk. A failure does not end the training, and leaves a gap in the log."""
    path = run_folder / FILE
    try:
        with open(path, "rb+") as file:
            file.seek(-1, os.SEEK_END)
            after_a_failure = file.read(1) != b"\n"
            file.write(("\n" * after_a_failure + "".join(map(_line, records))).encode())
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        warn(f"cannot write {path}: {error.strerror}. Training goes on, and the log will lack some steps.")
