"""The private names of Lightning, torch and transformers are used in one file per library, and still exist."""

import ast
import inspect
import pkgutil
import re

import pytest

from lit_mm.runtime import torch_private
from tests.support import ROOT

LOOPS, QWEN = "lightning.pytorch.loops", "transformers.models.qwen3_vl.modeling_qwen3_vl"
USED = {
    "training/lightning_private.py": {
        "lightning.pytorch:Trainer": ["_signal_connector"],
        "lightning.pytorch.trainer.connectors.signal_connector": ["register_signal_handlers"],
        f"{LOOPS}.fit_loop": ["_data_fetcher"],
        f"{LOOPS}.training_epoch_loop": ["_broadcast_sigterm_tensor", "_should_check_val_fx"],
        f"{LOOPS}.evaluation_loop": ["_has_run", "restarting"],
    },
    "runtime/transformers_private.py": {
        "transformers:PreTrainedConfig": ["_attn_implementation"],
        "transformers:PreTrainedModel": ["_from_config", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"],
        "transformers.utils.output_capturing": ["_active_collector"],
        f"{QWEN}:Qwen3VLTextModel.forward": ["_deepstack_process"],
        f"{QWEN}:Qwen3VLModel.forward": ["get_placeholder_mask"],
    },
    "runtime/torch_private.py": {
        "torch": ["_dynamo", "_functorch", "_foreach_mul_"],
        "torch:Tensor": ["_version"],
        "torch:UntypedStorage": ["_new_shared"],
        "torch.fx.experimental._config": ["use_duck_shape"],
        "torch.fx.experimental": ["_config"],
        "torch._functorch.config": ["activation_memory_budget"],
        "torch._dynamo.config": list(torch_private.COMPILER_SETTINGS),
        "torch._dynamo.exc": ["TorchDynamoException", "FailOnRecompileLimitHit"],
        "torch.utils.data.dataloader": ["_workers", "_worker_result_queue"],
        "torch.distributed.distributed_c10d": ["_world"],
        "torch.distributed:ProcessGroup": ["_get_sequence_number_for_group"],
        "multiprocessing.queues": ["_reader"],
        "multiprocessing.connection:Connection": ["_recv"],
    },
}
"""By our file, then by the module, class or function of the library that has the names."""
OF_OTHERS = {
    "argparse:HelpFormatter": ["_fill_text"],
    "datasets:Dataset": ["_fingerprint"],
    "fsspec:AbstractFileSystem": ["_strip_protocol"],
}
"""Libraries of which we use a single name. It needs no file of its own."""
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit", "_getframe", "_current_frames", "_convert_"}
"""Documented in spite of their underscore: of named tuples, of `os` and `sys`, and of Hydra's `instantiate`."""
TREES = {
    path.relative_to(ROOT / "lit_mm").as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "lit_mm").rglob("*.py")
}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in PUBLIC


def defined(tree):
    """Functions, classes, variables and fields, and attributes that are set on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def reached(tree):
    """The names that a file imports, reads from other objects than `self`, passes as keywords, or patches."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (part for alias in names for part in alias.name.split("."))
            case ast.ImportFrom(module=module, names=names):
                yield from [*module.split("."), *(alias.name for alias in names)]
            case ast.Attribute(value=owner, attr=name) if ast.unparse(owner) not in ("self", "cls"):
                yield name
            case ast.keyword(arg=name):
                yield name
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr" | "attribute_replaced" | "_make_idle")):
                yield getattr(node.args[1], "value", None)
            case ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(value=name)):
                yield name


DEFINED = {file: set(defined(tree)) for file, tree in TREES.items()}


def foreign_names(file):
    """The private names that a file uses and none of ours defines, and the private methods that it overrides."""
    nodes = list(ast.walk(TREES[file]))
    of_self = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    elsewhere = set().union(*(names for other, names in DEFINED.items() if other != file))
    used = (set(reached(TREES[file])) | of_self) - DEFINED[file]
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    methods = [item for kind in classes for item in kind.body if isinstance(item, ast.FunctionDef)]
    called = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Name)]
    # An override is a method that nothing in the file calls, unless through `super()`.
    own_calls = {call.rpartition(".")[2] for call in called if not call.startswith("super().")}
    overrides = {method.name for method in methods} - own_calls
    return set(filter(is_private, (used | overrides) - elsewhere))


def test_only_the_guarded_files_use_private_names_and_each_is_listed():
    def unlisted_in(file):
        return sorted(foreign_names(file).difference(*USED.get(file, {}).values(), *OF_OTHERS.values()))

    unlisted = {file: unlisted_in(file) for file in TREES}
    assert {file: names for file, names in unlisted.items() if names} == {}


@pytest.mark.parametrize(
    ("owner", "name"),
    [(owner, name) for owners in (*USED.values(), OF_OTHERS) for owner, names in owners.items() for name in names],
)
def test_the_library_still_has_the_name(owner, name):
    """An instance's attribute, or a method that a function must call, shows only in the source."""
    found = pkgutil.resolve_name(owner)
    assert hasattr(found, name) or re.search(rf"\b(self\.|def ){name}\b", inspect.getsource(found))
