"""The signals that ask a run to stop. They end it at once, except while it trains and has something to save."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Stopped(SystemExit):
    """Exits with the code that a shell gives to a process that this signal ended."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


@dataclass
class _Requests:
    received: list[int] = field(default_factory=list)
    deferred: bool = False
    notice: Callable[[int], None] | None = None
    """Until it has been given."""
    giving_notice: threading.Lock = field(default_factory=threading.Lock)
    watched: bool = False
    arrived: int = 0
    earlier: dict[int, Any] = field(default_factory=dict)
    """The handlers that were there before."""


_requests = _Requests()


def received() -> list[int]:
    """The stop signals so far, each once, in the order of their arrival."""
    return list(_requests.received)


def arrived() -> int:
    """The first stop signal, or 0. Unlike `received`, it is known also while the main thread hangs in a library."""
    return _requests.arrived


def end_at_once(number: int) -> NoReturn:
    """For another thread, when the main one cannot stop. The handler that was there before still runs."""
    try:
        _call_earlier_handler(number)
    finally:
        os._exit(128 + number)


def _call_earlier_handler(number: int) -> None:
    if callable(handler := _requests.earlier.get(number)) and handler is not signal.default_int_handler:
        handler(number, None)


def defer(notice: Callable[[int], None] | None = None) -> None:
    """From now on a signal is only noted. The caller looks at `received`, and raises `Stopped` when it is ready.

    `notice` is called with the first signal as it arrives. That happens outside the handler, so it may print.
    """
    _requests.deferred, _requests.notice = True, notice


def give_notice(number: int) -> None:
    """When this returns, the notice has been given, and only once."""
    with _requests.giving_notice:
        notice, _requests.notice = _requests.notice, None
        if notice:
            notice(number)


def stop_deferring() -> None:
    _requests.deferred, _requests.notice = False, None
    if _requests.received:
        raise Stopped(_requests.received[0])


@contextmanager
def _watching() -> Iterator[None]:
    """Give notice from a thread. A handler would wait for the backward pass, and might break into another write."""
    reader, writer = socket.socketpair()

    def watch() -> None:
        while number := reader.recv(1)[0]:
            if number in STOP_SIGNALS:
                _requests.arrived = _requests.arrived or number
                give_notice(number)

    with reader, writer:
        writer.setblocking(False)
        watcher = threading.Thread(target=watch, name="notice of a signal", daemon=True)
        watcher.start()
        earlier, _requests.watched = signal.set_wakeup_fd(writer.fileno()), True
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            _requests.watched = False
            writer.send(b"\0")
            watcher.join()


def _leave_the_watch() -> None:
    """Else the SIGTERM that ends a forked worker would look like the run's own."""
    if _requests.watched:
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_watch)


@contextmanager
def stopping_on_signals(second_interrupt_kills: bool = True) -> Iterator[None]:
    """Handlers that were there before, such as submitit's, which requeues the job, run once the block has stopped."""

    def note(number: int, frame: FrameType | None) -> None:
        first = not _requests.received
        if number not in _requests.received:
            _requests.received.append(number)
        if number == signal.SIGINT and second_interrupt_kills:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # This also works in the middle of a long step.
        if first and not _requests.deferred:
            raise Stopped(number)

    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = _requests.earlier = {number: signal.signal(number, note) for number in handled}
    try:
        with _watching() if handled else nullcontext():
            yield
    except Stopped as stop:
        for number in dict.fromkeys([stop.number, *_requests.received]):
            _call_earlier_handler(number)
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _requests.received.clear()
        _requests.deferred, _requests.notice, _requests.arrived = False, None, 0


def end_with(parent: int) -> None:
    """End this process as soon as `parent` is no longer its parent, as after `kill -9`."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="end with the parent", daemon=True).start()
