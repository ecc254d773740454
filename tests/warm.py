"""Real Python processes that start at once: forks of a server that has imported torch, Lightning and lit_mm.

A new interpreter spends some ten seconds on those imports. A fork is still a true child of the process that asked for
it, with its own arguments, variables, folder and streams, so it can be waited for, signalled and killed as usual.
"""

import _posixsubprocess
import atexit
import ctypes
import fcntl
import gc
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import namedtuple
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import psutil

PRELOADED = [
    "lit_mm.cli.train",
    "lit_mm.datamodule",
    "lit_mm.training.run.launch",
    "pandas",
    "peft",
    "pydantic.type_adapter",
    "s3fs",
    "torch.distributed.fsdp",
    "transformers.models.clip.modeling_clip",
    "transformers.models.llama.modeling_llama",
    "transformers.models.llava.modeling_llava",
    "transformers.models.llava.processing_llava",
]
_SERVER_NAME = "warm server"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
"""Options of Linux's `prctl`."""

_Call = namedtuple(
    "_Call",
    "line programs close_fds pass_fds cwd env stdin in_end out_end stdout err_end stderr "
    "failure_end failure signals new_session",
)
"""The first arguments of `fork_exec`, through which subprocess, multiprocessing and joblib start every program."""
_fork_exec = _posixsubprocess.fork_exec
_servers: dict[int, socket.socket] = {}
"""By the id of the process that a server belongs to."""
_one_request = threading.Lock()


@contextmanager
def warm_starts():
    """Within this block, a child that runs `sys.executable` is a warm fork, and so are the children of that child.

    It does not suit a test of what gets imported, or of a variable that a library reads as it is imported (`HF_HOME`).
    CUDA does not survive a fork, so beside a GPU the block changes nothing.
    """
    import torch

    with ExitStack() as patches:
        if sys.platform == "linux" and not torch.cuda.is_available():
            if os.getpid() not in _servers:
                _servers[os.getpid()] = _new_server()
            patches.enter_context(mock.patch.object(_posixsubprocess, "fork_exec", _start))
            patches.enter_context(mock.patch.object(subprocess, "_fork_exec", _start, create=True))
        yield


def descendants(pid):
    """A process's children and theirs, without the servers that warm processes keep."""
    return [child for child in psutil.Process(pid).children(recursive=True) if child.name() != _SERVER_NAME]


@dataclass(frozen=True)
class _Request:
    arguments: list[str]
    variables: dict[str, str]
    folder: str
    descriptors: list[int]
    """The numbers that the files which are sent along must have in the child."""
    group: int | None
    """The process group to join, or None for a new session."""
    blocked_signals: set[int]


def _new_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    line = [sys.executable, "-u", "-c", f"from {__name__} import _main; _main({theirs.fileno()})"]
    with theirs:
        server = subprocess.Popen(
            line,
            cwd=Path(__file__).parent.parent,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(server.kill)
    return ours


def _start(*given):
    """Stands in for `fork_exec`, and returns the child's id."""
    call = _Call(*given[: len(_Call._fields)])
    program, *arguments = map(os.fsdecode, call.line)
    arguments = arguments[arguments[:1] == ["-u"] :]
    has_options = not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"))
    is_tracker = "resource_tracker" in " ".join(arguments[:2])  # multiprocessing's, which imports next to nothing.
    has_preexec_fn = any(map(callable, given))
    if program != sys.executable or has_options or is_tracker or has_preexec_fn or os.getpid() not in _servers:
        return _fork_exec(*given)

    streams = enumerate((call.stdin, call.stdout, call.stderr))
    files = {number: number if file == -1 else file for number, file in streams}
    files |= {file: file for file in call.pass_fds if file != call.failure}
    request = _Request(
        arguments,
        dict(os.environ if call.env is None else (os.fsdecode(pair).split("=", 1) for pair in call.env)),
        os.path.abspath(os.fsdecode(call.cwd or ".")),
        list(files),
        None if call.new_session else os.getpgrp(),
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
    )
    server = _servers[os.getpid()]
    with _one_request:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The server leaves the child an orphan, which this process then adopts.
        try:
            socket.send_fds(server, [pickle.dumps(request)], list(files.values()))
            return int(server.recv(32))
        finally:
            _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


def _main(descriptor):
    """The server's program, and from its fork on that of each child."""
    exit_code = []
    atexit.register(_exit_at_once, exit_code)  # Registered first, it runs last.
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    gc.freeze()
    gc.enable()
    del sys.path[0]
    _posixsubprocess.fork_exec = subprocess._fork_exec = _start

    request = _serve(socket.socket(fileno=descriptor))
    # Only a descendant's orphans can be adopted, so each child forks a server of its own before it does anything.
    while True:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        ours.close()
        for file in request.descriptors[3:]:
            os.close(file)
        request = _serve(theirs)
    theirs.close()
    _servers[os.getpid()] = ours
    try:
        _run(request)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            exit_code.append(stop.code or 0)
        raise
    exit_code.append(0)


def _exit_at_once(exit_code):
    """Leave out the interpreter's last step, which takes a second to free all that was imported."""
    if exit_code:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code[0])


def _serve(connection):
    """Fork a child for each request. This returns only in such a child; the server ends with its owner."""
    _prctl(_PR_SET_NAME, _SERVER_NAME.encode())
    os.setpgid(0, 0)  # Out of reach of the signals to its owner's group.
    with open(os.devnull, "r+b") as nothing:
        for stream in range(3):
            os.dup2(nothing.fileno(), stream)
    while True:
        message, files, *_ = socket.recv_fds(connection, 2**20, 250)
        if not message:
            os._exit(0)
        request, (reader, writer) = pickle.loads(message), os.pipe()
        if not (parent := os.fork()):
            break
        for file in (writer, *files):
            os.close(file)
        os.waitpid(parent, 0)
        child = os.read(reader, 32)
        os.close(reader)
        connection.send(child or b"the fork failed")

    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        os.sched_yield()
    _prctl(_PR_SET_NAME, b"python")
    if request.group is None:
        os.setsid()
    else:
        os.setpgid(0, request.group)
    os.write(writer, str(os.getpid()).encode())
    for file in (connection.detach(), reader, writer):
        os.close(file)
    _renumber(files, request.descriptors)
    return request


def _renumber(files, numbers):
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _run(request):
    """Do what `python ARGUMENTS` would, after redoing what the imports took from the server's circumstances."""
    import numpy as np
    import torch
    from lightning.fabric.utilities import rank_zero

    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.variables)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
    tempfile.tempdir = None
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    np.random.seed()
    torch.default_generator.seed()

    sys.path[:0] = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    match request.arguments:
        case ["-c", code, *arguments]:
            sys.argv[:], sys.path[:0] = ["-c", *arguments], [""]
            exec(code, vars(sys.modules["__main__"]))
        case ["-m", module, *arguments]:
            sys.argv[:], sys.path[:0] = ["-m", *arguments], [os.getcwd()]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv[:], sys.path[:0] = request.arguments, [str(Path(script).resolve().parent)]
            runpy.run_path(script, run_name="__main__")
