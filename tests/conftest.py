import ctypes
import gc
import os
import platform
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Before anything imports torch or lit_mm. Parallel test processes inherit the folder, and so share one demo.
os.environ.setdefault("LIT_MM_TEST_CACHE", tempfile.mkdtemp(prefix="lit_mm_tests_"))
os.environ["LIT_MM_CACHE"] = os.environ["LIT_MM_TEST_CACHE"]
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SLOW_FIXTURES = {"smol_processor", "smol_model", "browser", "server"}
LONGEST_FILE = "test_demo_accuracy.py"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU, which are else left out")


def keep_freed_memory():
    """Have glibc reuse what is freed. It would give each large tensor's pages back, and fault them in for the next."""
    trim_threshold, most_mapped_blocks = -1, -4  # Options of `mallopt`.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 512 << 20)
        mallopt(most_mapped_blocks, 0)


def pytest_configure(config):
    keep_freed_memory()
    gc.set_threshold(20_000)  # At Python's 700, a tenth of the tests' time goes to the collector.
    config.addinivalue_line("markers", "gpu: needs a CUDA device; only `make test-gpu` runs it")
    if config.getoption("gpu"):
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("torch finds no CUDA device. `make test` runs the CPU's share of these tests.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    from lit_mm.cli import heavy_imports

    with heavy_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    def wanted(item):
        return bool(item.get_closest_marker("gpu")) == config.getoption("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    # The workers take whole files, in this order. A long one that starts late ends the run while the other core idles.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name != LONGEST_FILE, item.path not in slow_files))


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        import shutil

        shutil.rmtree(os.environ["LIT_MM_TEST_CACHE"], ignore_errors=True)


@pytest.fixture(scope="module", autouse=True)
def _give_back_freed_memory():
    """After each file. Else a worker stays as large as its largest test made it, and every later fork is slow."""
    yield
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """For a test that indexes many datasets. Each new index lists all the others in its cache."""
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data():
    from tests.support import DATA, unavailable

    if not DATA.is_dir():
        unavailable(f"the public datasets are not in {DATA}")
    return DATA


@pytest.fixture(scope="session")
def demo():
    from lit_mm.demo import demo_folder

    return demo_folder()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from benchmarks.chromium import chromium, installed
    from tests.support import unavailable

    if not installed():
        unavailable("chromium and chromedriver are not on PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture(scope="session")
def smol_processor():
    from tests.support import SMOLVLM, from_hub

    return from_hub("AutoProcessor", SMOLVLM)


@pytest.fixture(scope="session")
def smol_model():
    import torch

    from tests.support import SMOLVLM, from_hub

    return from_hub("AutoModelForImageTextToText", SMOLVLM, dtype=torch.float32)


@pytest.fixture(scope="session")
def shapes(data, tmp_path_factory):
    """The folder of the tiny datasets that record_shapes.py, beside the public data, writes."""
    import runpy

    folder = tmp_path_factory.mktemp("shapes")
    for write in runpy.run_path(str(data.parent / "record_shapes.py"))["CASES"]:
        write(folder / write.__name__)
    return folder
