from dataclasses import fields

import pytest
import yaml

from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.options import Options
from lit_mm.stream.lanes import Topology
from manual.__main__ import FOLDER, NAMES, generated
from manual.docstrings import Undocumented
from manual.options import _fields
from tests.support import command


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_is_what_the_code_says_now(name):
    assert (FOLDER / f"{name}.md").read_text(encoding="utf-8") == generated(name), "run `make reference`"


def test_an_option_without_a_docstring_is_refused():
    with pytest.raises(Undocumented, match="batch_size"):
        list(_fields(Topology))


def test_a_runs_defaults_are_those_of_the_code():
    shown = yaml.safe_load(command("train", "--cfg", "job", "~model", "data=custom"))
    assert {item.name: shown["data"].get(item.name) for item in fields(Options)} == {
        **vars(Options()),
        "seed": "${seed}",
    }
    assert shown["model"] == {**vars(Tuning()), "freeze": []}
