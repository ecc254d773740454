"""The tests' warm processes behave as new interpreters do."""

import os
import sys

import pytest

from tests.support import python, warm_python

pytestmark = pytest.mark.slow

DESCRIBE = """
import os, subprocess, sys
print(sys.argv, sys.path[:2], os.getcwd(), os.environ["WORD"], input(), os.getppid(), os.getpgrp(), flush=True)
child = subprocess.run([sys.executable, "-c", "import os; print(os.getppid())"], capture_output=True)
print(int(child.stdout) == os.getpid(), file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("start", [("-c", DESCRIBE), ("-m", "describe"), ("describe.py",)], ids=["c", "m", "script"])
def test_a_warm_process_has_the_arguments_streams_parent_and_exit_code_of_a_new_one(start, tmp_path):
    (tmp_path / "describe.py").write_text(DESCRIBE)
    options = {"cwd": tmp_path, "env": {**os.environ, "WORD": "a=é", "PYTHONPATH": "/more"}, "input": "typed\n"}
    warm, new = (run(*start, "a b", check=False, **options) for run in (warm_python, python))
    assert (warm.stdout, warm.stderr, warm.returncode) == (new.stdout, "True\n", 3)


def test_a_warm_process_and_its_child_need_not_import_lightning():
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("here every process is a new interpreter")
    check = "import sys; assert 'lightning' in sys.modules"
    warm_python("-c", f"{check}; import subprocess; subprocess.run([sys.executable, '-c', {check!r}], check=True)")
