import json

import pytest

from tests.released.cases import FIXTURES
from tests.support import warm_python

MARGIN = 0.03
"""Another CPU rounds differently, and over 3,000 steps that grows into another model."""


@pytest.mark.slow
def test_the_default_run_is_as_accurate_as_the_releases(tmp_path):
    released = json.loads((FIXTURES / "demo_metrics.json").read_text())
    warm_python("train.py", f"run_dir={tmp_path}", "trainer.accelerator=cpu", timeout=1800)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test/vqa/samples"] == released["test/vqa/samples"]
    assert metrics["test/vqa/accuracy"] >= released["test/vqa/accuracy"] - MARGIN
