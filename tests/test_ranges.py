"""The versions that pyproject.toml allows. CONTRIBUTING.md says how to try the lowest ones."""

import tomllib
from importlib.metadata import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_USERS = [
    Requirement(line)
    for extra, lines in {"": PROJECT["dependencies"], **PROJECT["optional-dependencies"]}.items()
    if extra not in ("dev", "benchmarks")
    for line in lines
    if not line.startswith("lit-mm")
]


def test_transformers_has_a_release_for_our_lowest_python():
    assert PROJECT["requires-python"].removeprefix(">=") in SpecifierSet(metadata("transformers")["Requires-Python"])


def test_each_range_has_a_lower_end_and_holds_the_tested_version():
    pins = (line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    tested = {name.lower().replace("_", "-"): version for name, version in pins}
    assert [str(one) for one in FOR_USERS if not one.specifier or tested[one.name] not in one.specifier] == []


def test_our_lowest_peft_is_one_that_transformers_takes():
    from transformers.integrations.peft import MIN_PEFT_VERSION

    (lowest,) = next(one.specifier for one in FOR_USERS if one.name == "peft")
    assert lowest.version in SpecifierSet(f">={MIN_PEFT_VERSION}")
