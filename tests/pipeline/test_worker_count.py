"""The automatic number of workers, and the warning of a run that waits. Time is a counter that the tests move."""

import math
import os
import warnings
from contextlib import nullcontext

import psutil
import pytest

from lit_mm import MultimodalDataModule, Pipeline
from lit_mm.errors import LitMMWarning, StorageError
from lit_mm.pipeline import allowance
from lit_mm.pipeline.allowance import Allowance
from lit_mm.pipeline.options import Options
from lit_mm.pipeline.pipeline import Process
from lit_mm.pipeline.workers import Workers
from lit_mm.runtime import shared_memory
from lit_mm.tasks import TASKS
from tests.support import captions

SRUN = {"SLURM_CPUS_PER_TASK": "6", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}


@pytest.fixture
def machine(monkeypatch):
    def pretend(cpus, shared=math.inf, threads=1, **variables):
        for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "LOCAL_WORLD"))]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("joblib.cpu_count", lambda: cpus)
        monkeypatch.setattr(shared_memory, "free_bytes", lambda: shared)
        monkeypatch.setattr("torch.get_num_threads", lambda: threads)

    return pretend


@pytest.mark.parametrize(
    ("given", "ranks", "on_node", "on_cpu", "expected"),
    [
        ({"cpus": 6}, 1, None, False, 5),
        ({"cpus": 128}, 1, None, False, 8),
        ({"cpus": 32}, 16, 8, False, 3),
        ({"cpus": 32, "LOCAL_WORLD_SIZE": "8"}, 16, None, False, 3),
        ({"cpus": 6, **SRUN}, 8, 4, False, 5),
        ({"cpus": 24, **SRUN}, 8, None, False, 5),
        ({"cpus": 24, **SRUN}, 1, None, False, 5),
        ({"cpus": 64, "SLURM_CPUS_PER_TASK": "16", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 8, 4, False, 3),
        ({"cpus": 64, "SLURM_CPUS_PER_TASK": "junk"}, 1, None, False, 8),
        ({"cpus": 64, "shared": 64 << 20}, 1, None, False, 2),
        ({"cpus": 64, "shared": 0}, 1, None, False, 0),
        ({"cpus": 8, "threads": 5}, 1, None, True, 3),
        ({"cpus": 8, "threads": 8}, 1, None, True, 1),
        ({"cpus": 8, "threads": 8}, 1, None, False, 7),
        ({"cpus": 2}, 4, 4, True, 0),
        ({"cpus": 1}, 1, None, False, 1),
    ],
)
def test_the_default_is_what_the_machine_and_the_ranks_allow(machine, given, ranks, on_node, on_cpu, expected):
    machine(**given)
    found = Allowance.here(ranks, on_node, on_cpu)
    assert [found.workers(Options(num_workers=count)).count for count in (None, 0)] == [expected, 0]
    with pytest.raises(StorageError, match="/dev/shm is full") if given.get("shared") == 0 else nullcontext():
        assert found.workers(Options(num_workers=20)).count == 20


def test_a_limit_on_the_process_is_followed(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert Allowance.here(1).cpus == 1


def test_so_many_workers_start_and_the_saved_arguments_do_not_hold_their_number(tmp_path, machine):
    machine(cpus=4)
    data = MultimodalDataModule(train={"a": captions(tmp_path, 4)}, processor="tiny")
    others = set(psutil.Process().children())
    next(iter(data.train_dataloader()))
    started = [child for child in psutil.Process().children() if child not in others]
    assert sum("resource_tracker" not in " ".join(child.cmdline()) for child in started) == 3
    data.teardown()
    assert data.hparams.get("num_workers") is None and data.pipeline.options.num_workers is None


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(allowance, "perf_counter", clock := Clock())
    return clock


@pytest.fixture
def said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LitMMWarning)
        yield lambda: [str(item.message) for item in caught if "waits for its data" in str(item.message)]


def run(clock, waits, model, workers=2, cpus=8, threads=None, accumulation=1):
    watch = allowance.WaitWatch(Workers(workers), Allowance(cpus, threads, math.inf), accumulation, speaks=True)
    for number in range(400):
        with watch.waiting(first=number == 0):
            clock.now += waits(number)
        clock.now += model(number)


@pytest.mark.parametrize(
    ("waits", "model", "workers"),
    [
        pytest.param(lambda n: 500 * (n == 0), lambda n: 0.5, 2, id="the first batch"),
        pytest.param(lambda n: 500 * (n == 50), lambda n: 0.5, 2, id="one stall"),
        pytest.param(lambda n: 0.001, lambda n: 0.1 + 60 * (n % 7 == 0), 2, id="validation"),
        pytest.param(lambda n: 0.4, lambda n: 0.6, 0, id="a slow model without workers"),
    ],
)
def test_a_run_that_is_not_held_up_by_its_data_says_nothing(clock, said, waits, model, workers):
    run(clock, waits, model, workers)
    assert said() == []


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ({}, "set num_workers=7"),
        ({"workers": 0, "cpus": 2, "threads": 2}, "set num_workers=1"),
        ({"workers": 7}, "give the job more CPUs"),
        ({"workers": 1, "threads": 8}, "lower torch's 8 threads"),
        ({"cpus": 3, "accumulation": 16}, "set prefetch_factor=8"),
    ],
)
def test_a_run_that_waits_says_so_once_with_what_to_change(clock, said, setting, advice):
    run(clock, lambda n: 0.3, lambda n: 0.1, **setting)
    (message,) = said()
    assert "75% of the time" in message and advice in message


@pytest.mark.parametrize(("rank", "expected"), [(0, 1), (1, 0)])
def test_the_first_ranks_loader_warns_of_slow_samples(tmp_path, clock, said, rank, expected):
    def slow(sample, rng):
        clock.now += 1
        return TASKS["caption"]()(sample, rng)

    entry = {**captions(tmp_path, 4), "task": slow}
    pipeline = Pipeline(train={"a": entry}, num_workers=0, batch_size=1, group_by_length=False, max_tiles=1)
    loader = pipeline.train_loader(process=Process(rank, 2))
    for _ in range(45):
        loader.next_batch()
    assert len(said()) == expected
