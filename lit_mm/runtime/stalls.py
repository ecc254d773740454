"""Name the ranks that keep the others waiting, and end a job that cannot act on a stop signal because of them.

A rank that waits for another is inside torch, where no handler runs. So each rank has a thread that watches.
"""

import atexit
import json
import os
import platform
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from lit_mm.errors import some_of, warn
from lit_mm.runtime import signals
from lit_mm.runtime.torch_private import collectives_entered
from lit_mm.runtime.validation import environment_number

_TICKS = 12
"""The looks that a rank takes within the limit."""


@dataclass(frozen=True)
class _Standstill:
    """What a rank tells the others while it enters no exchange."""

    entered: int
    """The exchanges between ranks that it has entered. Those who wait have entered one more than those awaited."""
    ticks: int
    where: str
    is_saving: bool


@cache
def watch(world: dist.ProcessGroup) -> None:
    """Watch this rank for as long as the group lasts. Every rank must call this."""
    ending, limit = threading.Event(), max(1, environment_number("LIT_MM_STALL_SECONDS", 60))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=60))
    own_keys = dist.PrefixStore(f"lit_mm/stalls/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    thread = threading.Thread(target=_watch, args=(world, own_keys, limit, ending), name="stalls", daemon=True)
    thread.start()
    atexit.register(thread.join, 1)  # A thread that is within torch when Python ends aborts the process.
    atexit.register(ending.set)


def _watch(world: dist.ProcessGroup, store: dist.Store, limit: float, ending: threading.Event) -> None:
    entered, ticks, is_named = -1, 0, False
    with suppress(RuntimeError):  # The store's process has ended, or this backend does not count.
        while not ending.wait(limit / _TICKS) and dist.group.WORLD is world:
            ticks += 1
            if (now := collectives_entered()) != entered:
                entered, ticks, is_named = now, 0, False
                continue
            store.set(str(world.rank()), json.dumps(astuple(_standstill(entered, ticks))))
            if ticks >= _TICKS and (not is_named or signals.arrived()):
                keys = map(str, range(world.size()))
                ranks = [_Standstill(*json.loads(store.get(key))) if store.check([key]) else None for key in keys]
                is_named |= _act(ranks, world.rank(), limit, is_named)
        # A rank that has ended is not awaited, however long another one still writes its results.
        store.set(str(world.rank()), json.dumps(astuple(_standstill(max(entered, collectives_entered()), 0))))


def _standstill(entered: int, ticks: int) -> _Standstill:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    where = f"process {os.getpid()} on {platform.node()}, at {stack[-1].filename}:{stack[-1].lineno}"
    return _Standstill(entered, ticks, where, any(frame.name == "save_checkpoint" for frame in stack))


def _act(ranks: list[_Standstill | None], own: int, limit: float, is_named: bool) -> bool:
    """Returns whether some ranks have kept the others waiting for the limit. A rank that writes a checkpoint may."""
    most = max(rank.entered for rank in ranks if rank)
    waiting = {number: rank for number, rank in enumerate(ranks) if rank and rank.entered == most}
    late = {number: rank for number, rank in enumerate(ranks) if number not in waiting}
    if not late or any(rank.ticks < _TICKS for rank in waiting.values()):
        return False
    if any(rank and rank.is_saving and rank.entered == most - 1 for rank in late.values()):
        return False
    names = [f"rank {number} ({rank.where if rank else 'no answer'})" for number, rank in late.items()]
    stall = f"the other ranks have waited over {limit:.0f} s for {some_of(names)}."
    if number := signals.arrived():
        if own == min(waiting):
            name = signal.Signals(number).name
            print(f"error: {stall} So {name} ends the run without saving.", file=sys.stderr, flush=True)
        else:
            time.sleep(2 * limit / _TICKS)  # The first of those that wait says why.
        signals.end_at_once(number)
    if own == min(waiting) and not is_named:
        warn(f"{stall} If that rank hangs, stop the job and start it again: it goes on from its last checkpoint.")
    return True
