"""Real ranks that start in a second: forks of a server that has imported the heavy libraries and done nothing else."""

import multiprocessing
import os
import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

# Lightning and lit_mm are not among them: they may read the rank's variables as they are imported.
PRELOADED = [
    "torch.distributed.fsdp",
    "torchmetrics",
    "torchvision",
    "cv2",
    "pyarrow",
    "peft",
    "transformers.models.llava.modeling_llava",
    "transformers.models.llava.processing_llava",
]


class WarmPython:
    """What the launcher and the tests use of `Popen([python, "-m", MODULE, ...], cwd=..., env=...)`."""

    def __init__(self, line, env, cwd="."):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.process = context.Process(target=_run_module, args=(line[2], list(map(str, line[3:])), env, cwd))
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()

    def wait(self, timeout=None):
        self.process.join(timeout)
        return self.process.exitcode


def _run_module(module, arguments, variables, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    os.environ.pop("LIT_MM_LAUNCHER", None)  # The parent is the server, which the rank would take for a lost launcher.
    multiprocessing.set_start_method(None, force=True)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def warm_ranks():
    """Within this block, `lit-mm train` starts its ranks so. CUDA does not survive a fork, so not beside a GPU."""
    import torch

    if torch.cuda.is_available():
        return nullcontext()
    return mock.patch("lit_mm.training.run.ranks.subprocess", SimpleNamespace(Popen=WarmPython))
