"""`map`, with further processes on the idle cores.

The assistants are new interpreters that import only the function's module. So, unlike those of `multiprocessing`,
they can be started beside torch's threads, from a daemon process, and by a script without a main guard. Work and
results pass through files, which neither side has to wait for: what an assistant has not finished in time, because it
is still starting, has no core or has failed, the caller does itself, and so also meets any error itself.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_ASSISTANTS = 3
"""The caller cannot take in the results of more."""
_JOBS_EACH = 4
"""Enough that an assistant does not run dry while the caller is busy."""
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


def idle_cores() -> int:
    """How many assistants are worth starting."""
    if getattr(sys, "frozen", False) or not sys.executable:  # There is no interpreter to start.
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, _MOST_ASSISTANTS)


def serve(folder: str) -> None:
    """An assistant's life: do each job that is named on standard input, which ends when the caller does."""
    for line in sys.stdin:
        job = Path(folder, line.strip())
        function, item = pickle.loads(job.read_bytes())
        job.write_bytes(pickle.dumps(function(item)))
        job.rename(job.with_suffix(".done"))
    shutil.rmtree(folder, ignore_errors=True)


class _Assistant:
    def __init__(self, stack: ExitStack) -> None:
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lit_mm-", ignore_cleanup_errors=True))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, self._folder, *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self._given = 0
        self._unfinished: deque[Path] = deque()

    def has_room(self) -> bool:
        while self._unfinished and not self._unfinished[0].exists():
            self._unfinished.popleft()
        return len(self._unfinished) < _JOBS_EACH and self._process.poll() is None

    def give(self, function: Callable[[T], object], item: T) -> Path | None:
        """Where the result will be. None if the job cannot be handed over, as on a full disk."""
        assert self._process.stdin is not None
        self._given += 1
        job = Path(self._folder, str(self._given))
        self._unfinished.append(job)
        try:
            job.write_bytes(pickle.dumps((function, item)))
            self._process.stdin.write(f"{job.name}\n".encode())
        except OSError:
            self._process.kill()
            return None
        return job.with_suffix(".done")


@dataclass
class _Given(Generic[T]):
    item: T
    result: Path

    def is_done(self) -> bool:
        return self.result.exists()


def assisted_map(function: Callable[[T], R], items: Iterable[T], assistants: int) -> Generator[R, None, None]:
    """The results in order. The function must change nothing, and be one that `pickle` can name."""
    with ExitStack() as stack:
        team: list[_Assistant] = []
        with suppress(OSError):
            for _ in range(assistants):
                team.append(_Assistant(stack))
        pending: deque[_Given[T] | R] = deque()
        most_pending = 4 * _JOBS_EACH * len(team)

        def oldest() -> R:
            job = pending.popleft()
            if not isinstance(job, _Given):
                return job
            if not job.is_done():
                return function(job.item)
            result = pickle.loads(job.result.read_bytes())
            job.result.unlink()
            return result

        def is_ready() -> bool:
            return not isinstance(pending[0], _Given) or pending[0].is_done()

        for item in items:
            if (free := next(filter(_Assistant.has_room, team), None)) and (result := free.give(function, item)):
                pending.append(_Given(item, result))
            else:
                pending.append(function(item))
            # Assistants are fed first, and results are taken in only while all have work.
            while pending and (len(pending) > most_pending or (is_ready() and not any(map(_Assistant.has_room, team)))):
                yield oldest()
        while pending:
            yield oldest()
