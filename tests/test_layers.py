"""The shape of the package: what may import what, and what a caption batch has to pass through."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import lit_mm
from tests.support import ROOT, captions, module, python

LAYERS = [
    *("errors", "samples", "conversation", "results", "boxes", "runtime"),
    *("sources", "vision", "fewshot", "stream", "tasks", "text", "migrations", "families", "batches", "metrics"),
    *("pipeline", "datamodule", "models", "training", "tools", "demo", "cli", "__main__"),
]
"""A module may import from its own layer and from those before it. Any may import migrations."""
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "lit_mm").rglob("*.py")
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items() if name != "lit_mm"}


def imports(name):
    """Our modules that a module imports, also inside functions and for type checking alone."""
    found = set()
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            found |= {full if (full := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return found & set(FILES)


def layer(name):
    return LAYERS.index(name.split(".")[1]) if name != "lit_mm" else len(LAYERS)


def test_imports_point_to_earlier_layers_only():
    pairs = [(name, other) for name in TREES for other in imports(name) if other != "lit_mm.migrations"]
    assert [(name, other) for name, other in pairs if layer(other) > layer(name)] == []


def test_no_import_is_part_of_a_cycle():
    graphlib.TopologicalSorter({name: imports(name) for name in TREES}).prepare()


def test_no_module_reaches_into_anothers_private_names():
    def private(name):
        return name.startswith("_") and not name.startswith("__")

    def defined(tree):
        """Functions, constants, fields and attributes of `self`."""
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.id if isinstance(node, ast.Name) else node.attr

    own = {name: set(filter(private, defined(tree))) for name, tree in TREES.items()}
    ours, reached = set().union(*own.values()), []
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lit_mm"):
                reached += [(name, alias.name) for alias in node.names if private(alias.name)]
            elif isinstance(node, ast.Attribute) and node.attr in ours - own[name]:
                reached += [] if ast.unparse(node.value) in ("self", "super()") else [(name, ast.unparse(node))]
    assert reached == []


def test_control_flow_never_reads_an_errors_message():
    message = r"(str\(error\)|error\.(msg|args))"
    reading = re.compile(
        rf"\bin {message}(?!\.splitlines)|{message}\.(startswith|endswith|find|count)|re\.\w+\(.*{message}"
    )
    assert [name for name, path in FILES.items() if reading.search(path.read_text(encoding="utf-8"))] == []


def test_the_loaders_know_no_kind_of_batch_by_name():
    kinds = {"lit_mm.batches.conversation", "lit_mm.batches.episodes.producer", "lit_mm.batches.layout"}
    kinds.add("lit_mm.batches.pairs.producer")
    # The review takes the answers of each kind apart, and GRPO is for conversations alone. No loader calls either.
    exempt = "lit_mm.tools.review.", "lit_mm.training.grpo."
    others = [name for name in TREES if name not in kinds and not name.startswith(exempt)]
    assert [name for name in others if imports(name) & kinds] == ["lit_mm.batches.kinds"]


@pytest.mark.slow
def test_the_pipeline_imports_neither_lightning_nor_hydra(tmp_path):
    use = f"next(iter(Pipeline(train={{'a': {captions(tmp_path, 2)}}}, processor='tiny').train_loader()))"
    loaded = python("-c", f"from lit_mm import Pipeline; {use}; import sys; print(*sys.modules)").stdout.split()
    assert "lit_mm.tasks" in loaded and not {"lightning", "hydra", "omegaconf"} & set(loaded)


def test_the_architecture_page_names_each_file_that_a_caption_batch_passes_through(tmp_path):
    batches = iter(module(train={"a": captions(tmp_path, 4)}, steps_per_epoch=40).train_dataloader())
    next(batches)  # The first is also printed.
    called, package = set(), Path(lit_mm.__file__).parent
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(Path(frame.f_code.co_filename)))
    try:
        for _ in range(20):
            next(batches).model_inputs()
    finally:
        sys.setprofile(None)
    passed = {path.relative_to(package).as_posix() for path in called if path.is_relative_to(package)}
    section = (ROOT / "docs/architecture.md").read_text().partition("## From disk to loss")[2].partition("\n## ")[0]
    named = set(re.findall(r"`([\w/]+\.py)`", section))
    assert passed - named == set() and all((package / name).is_file() for name in named)
    assert f"{len(passed)} files" in section
