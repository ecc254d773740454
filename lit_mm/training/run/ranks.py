"""Start a node's ranks, pass signals on to them, and end them all when one ends badly."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from lit_mm.errors import LitMMError
from lit_mm.runtime import signals
from lit_mm.training.config.settings import Settings
from lit_mm.training.run.cluster import Place

_GRACE_SECONDS = 10
"""For the other ranks to print their message and end by themselves."""


def run_ranks(settings: Settings, rank_module: str, place: Place, port: int, devices: int) -> None:
    """Lightning would make the ranks by running this process's command line again, and a sweep's would sweep again."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.getcwd(), os.environ.get("PYTHONPATH")]))
    shared = {**os.environ, "PYTHONPATH": paths, "LIT_MM_LAUNCHER": str(os.getpid())}
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="lit_mm_") as folder:
        saved = Path(folder) / "config.yaml"
        saved.write_text(settings.as_yaml(), encoding="utf-8")
        signals.defer()
        try:
            for own in _variables_of_ranks(settings, place, port, devices):
                ranks.append(subprocess.Popen([sys.executable, "-m", rank_module, str(saved)], env=shared | own))
            code = _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    if (number := code - 128 if code > 0 else -code) in signals.STOP_SIGNALS:
        raise signals.Stopped(number)
    if code:
        cause = "the cause is above" if code > 0 else f"a rank was killed by signal {-code}"
        raise LitMMError(f"the job in {settings.run_dir} ended with exit code {code}; {cause}.")


def _variables_of_ranks(settings: Settings, place: Place, port: int, devices: int) -> list[dict[str, str]]:
    """Those that torchrun would set."""
    strategy = settings.trainer["strategy"]
    if isinstance(strategy, str) and strategy.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook")):
        return [{}]  # These make their own processes.
    node = {
        "MASTER_ADDR": place.address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(place.count * devices),
        "NODE_RANK": str(place.number),
    }
    return [{**node, "LOCAL_RANK": str(local), "RANK": str(place.number * devices + local)} for local in range(devices)]


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """The exit code of the first rank that fails, or 0."""
    passed_on, failure, deadline = 0, 0, float("inf")
    while time.monotonic() < deadline:
        for number in signals.received()[passed_on:]:
            passed_on += 1
            for rank in ranks:
                rank.send_signal(number)
        codes = [rank.poll() for rank in ranks]
        if not failure and any(codes):
            failure, deadline = min(filter(None, codes)), time.monotonic() + _GRACE_SECONDS
        if None not in codes:
            break
        time.sleep(0.05)
    return failure
