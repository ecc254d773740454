from dataclasses import fields

import yaml

from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.options import Options
from tests.support import command


def test_a_runs_defaults_are_those_of_the_code():
    shown = yaml.safe_load(command("train", "--cfg", "job", "~model", "data=custom"))
    assert {item.name: shown["data"].get(item.name) for item in fields(Options)} == {
        **vars(Options()),
        "seed": "${seed}",
    }
    assert shown["model"] == {**vars(Tuning()), "freeze": []}
