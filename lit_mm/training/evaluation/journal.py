"""The answers of a test or a prediction, written as they come, so that one that was stopped can go on."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter
from torch.distributed.tensor import DTensor

from lit_mm.errors import StorageError
from lit_mm.pipeline.datasets import Dataset
from lit_mm.runtime.console import show
from lit_mm.runtime.ranks import from_each_rank, own_rank
from lit_mm.training.evaluation.outcomes import Outcome, by_image

FOLDER = "predictions/.partial"
_OUTCOME = TypeAdapter(Outcome)
_PLACE = np.dtype([("file", np.int32), ("offset", np.int64), ("is_found", bool), ("is_good", bool)])
_VALUES_OF_A_WEIGHT = 4096


def name_for(settings: str, dataset: Dataset, model: torch.nn.Module) -> str:
    """A digest of all that decides the answers. Each weight is known by values from all over it."""
    digest = blake2b(f"{version('lit-mm')} {settings} {dataset.label} {dataset.fingerprint}".encode(), digest_size=12)
    for weight in model.parameters():
        values = (weight.to_local() if isinstance(weight, DTensor) else weight).data.flatten()
        digest.update(values[:: 1 + len(values) // _VALUES_OF_A_WEIGHT].float().cpu().numpy().tobytes())
    return digest.hexdigest()


class Journal:
    """One entry's outcomes, in a file for each rank and start. A line is `CHECKSUM NUMBER IS_GOOD STAMP JSON`."""

    def __init__(self, run_folder: Path, name: str, dataset: Dataset) -> None:
        """All ranks must call this together. The first rank's `name` and files count."""
        self._folder, self._dataset = run_folder / FOLDER / from_each_rank(name, by_host=False)[0], dataset
        self._own = self._folder / f"{uuid.uuid4().hex}.txt"
        self._outdated: set[tuple[Path, int]] = set()
        """The lines, by file and offset, whose images had changed when this start began."""
        self._look(check_images=True)
        self.done: NDArray[np.bool_] = from_each_rank(self._places["is_good"], by_host=False)[0]
        """Of each sample: whether an earlier start has answered it. A bad one is tried again."""
        if self.done.any() and own_rank() == 0:
            show(f"{dataset.label}: going on after the {self.done.sum():,} answers that are kept.")

    def extend(self, outcomes: Iterable[Outcome]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with open(self._own, "ab") as file:
                file.write(b"".join(_line(outcome, self._stamp(outcome.order)) for outcome in outcomes))
        except OSError as error:
            raise StorageError(f"cannot write to {self._folder}: {error.strerror}. Earlier answers are kept.") from None

    def gather(self) -> None:
        """Give the first rank what its disk lacks, as where the nodes share none. All must call this together."""
        from_each_rank(None, by_host=False)  # Every rank has written its last batch.
        self._look()
        lacking = from_each_rank(np.flatnonzero(~self._places["is_found"]), by_host=False)[0]
        if len(lacking):
            sent = from_each_rank(list(self._read(lacking)), by_host=False)
            if own_rank() == 0:
                self.extend(outcome for part in sent for outcome in part)
                self._look()

    def __iter__(self) -> Iterator[Outcome]:
        """In the entry's order, and one at a time."""
        return by_image(self._dataset, self._read(range(len(self._places))))

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):  # It may hold those of other settings.
            self._folder.parent.rmdir()

    def _stamp(self, number: int) -> int:
        """Of the sizes and times of the sample's local files."""
        sample, found = self._dataset.index[int(self._dataset.rows[number])], []
        for image in (*sample.images, *(clip.file for clip in sample.videos)):
            with suppress(OSError, ValueError):
                status = os.stat(image.path)
                found.append((status.st_size, status.st_mtime_ns))
        return zlib.crc32(repr(found).encode())

    def _look(self, check_images: bool = False) -> None:
        self._files = sorted(self._folder.glob("*.txt"))
        self._places = places = np.zeros(len(self._dataset), _PLACE)
        for at, path in enumerate(self._files):
            with open(path, "rb") as file:
                offset = 0
                for line in file:
                    checksum, _, rest = line.partition(b" ")
                    if rest and checksum == b"%x" % zlib.crc32(rest):  # A kill may have cut it short.
                        number, is_good, stamp = map(int, rest.split(b" ", 3)[:3])
                        if check_images and stamp != self._stamp(number):
                            self._outdated.add((path, offset))
                        if not places[number]["is_good"] and (path, offset) not in self._outdated:
                            places[number] = at, offset, True, is_good
                    offset += len(line)

    def _read(self, numbers: Iterable[int]) -> Iterator[Outcome]:
        with ExitStack() as stack:
            files = [stack.enter_context(open(path, "rb")) for path in self._files]
            for number in numbers:
                at, offset, is_found, _ = self._places[number].item()
                if is_found:
                    files[at].seek(offset)
                    yield _OUTCOME.validate_python(json.loads(files[at].readline().split(b" ", 4)[4]))


def _line(outcome: Outcome, stamp: int) -> bytes:
    values = _OUTCOME.dump_python(outcome, exclude_defaults=True, warnings=False)
    text = json.dumps(values, default=lambda value: np.asarray(value).tolist())
    rest = f"{outcome.order} {int(outcome.error is None)} {stamp} {text}\n".encode()
    return b"%x %b" % (zlib.crc32(rest), rest)
