"""docs/reference/api.md, from the docstrings of all that stays stable."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from pkgutil import resolve_name

import lit_mm
from manual.docstrings import (
    Member,
    Undocumented,
    definition,
    doc_of,
    fenced,
    members_of,
    prose,
    split_arguments,
    table,
)

FIELDS = "*"
"""All fields of a record."""
_SCORING = "names generation_options decode metrics counts state_dict load_state_dict tokenizer fewshot"
SECTIONS = {
    "Data": {
        "MultimodalDataModule": f"setup train_dataloader val_dataloader test_dataloader predict_dataloader {_SCORING} "
        "load_from_checkpoint",
        "Pipeline": f"steps train_loader eval_loaders {_SCORING} close",
        "pipeline.steps.Step": FIELDS,
        "Entry": "",
        "FewShot": "",
        "ModelSpec": "tokenizer template image_size mean std image_token tokens_per_tile max_tiles thumbnail fit packs",
    },
    "Batches": {
        "Batch": "input_ids labels attention_mask position_ids images num_tiles num_image_chunks image_pos_index keys "
        "tasks media_type prompt_len lengths targets skipped truncated weight to model_inputs generation_inputs "
        "pixel_values shifted",
        "PairBatch": "chosen rejected targets",
        "EpisodeBatch": "support support_labels query query_labels support_keys query_keys categories episodes weight",
        "BoxBatch": "images mask boxes labels classes crowd ignored checked sizes original_sizes targets predictions",
        "CaptionBatch": "images captions references matches",
        "LayoutBatch": "image caption categories dataid bbox obbox instances valid references masks parallels",
    },
    "Training and asking": {
        "TokenWeightedLoss": "",
        "PipelineTrainer": "__init__ train evaluate predict",
        "grpo_inputs": "",
        "EpisodeAccuracy": "update compute",
        "ChatSession": "__init__ ask draw reset",
    },
    "Samples": {
        f"samples.{name}": FIELDS for name in ("Sample", "ImageRef", "Video", "Object", "Word", "Answer", "Message")
    }
    | {"samples.ToolCall": FIELDS, "samples.Window": FIELDS, "samples.Patch": FIELDS},
    "Conversations": {"conversation.Conversation": f"__init__ {FIELDS}"}
    | {f"conversation.{name}": "" for name in ("user", "assistant", "system", "Verbatim")}
    | {f"conversation.{name}": FIELDS for name in ("Turn", "Picture", "Clip", "Boxes", "Points", "Listing")},
    "Results": {f"results.{name}": FIELDS for name in ("Target", "Prediction", "Skipped")},
    "Parts of your own": {
        "sources.source.Reader": "task read",
        "sources.source.Source": "image each_record",
        "sources.textfiles.read_lines": "",
        "tasks.traits.Traits": FIELDS,
        "metrics.mean.MeanScore": "score",
        "vision.geometry.View": "size then",
        "Family": "name model_types processors layout image_token tiling image_text",
        "register_family": "",
        "families.family.InputLayout": "mean std",
        "vision.geometry.Tiling": "tile columns rows thumbnail fit",
        "text.masking.ImageText": "text repeats",
    },
}
"""Each name under `lit_mm`, with the members that are promised."""
_OPTIONS = {"MultimodalDataModule": "datamodule", "Pipeline": "datamodule", "Entry": "entry", "FewShot": "few-shot"}
_INTERNAL_FIELDS = ("jpeg_orientation",)


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ").replace("=", " = ")
    result = "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    if len(line := f"{name}({arguments}){result}") <= 88:
        return line
    depth, lines = 0, [""]
    for word in arguments.split(" "):
        lines[-1] += f" {word}"
        depth += sum(map(word.count, "[(")) - sum(map(word.count, "])"))
        if word.endswith(",") and not depth:
            lines.append("")
    return f"{name}(\n{textwrap.indent(chr(10).join(lines), '   ')},\n){result}"


def _function(name: str, node: ast.FunctionDef, doc: str) -> Iterator[str]:
    text, arguments = split_arguments(doc)
    yield fenced(_signature(name, node), "python")
    yield prose(text)
    yield table(("argument", "meaning"), ([f"`{name}`", meaning] for name, meaning in arguments.items()))


def _chosen(kind: type, names: str) -> Iterator[Member]:
    members = members_of(kind)
    for word in names.split():
        assert word != FIELDS or is_dataclass(kind)
        for name in kind.__dataclass_fields__ if word == FIELDS else [word]:
            if name in _INTERNAL_FIELDS:
                continue
            if not members[name].doc and name != "__init__":
                raise Undocumented(f"{kind.__name__}.{name}")
            yield members[name]


def _described(path: str, names: str) -> Iterator[str]:
    module, _, name = f"lit_mm.{path}".rpartition(".")
    thing = resolve_name(f"{module}:{name}")
    yield f"### {name}\n\n`from {module} import {name}`"
    if not inspect.isclass(thing):
        yield from _function(name, definition(thing), doc_of(thing))
        return
    yield prose(doc_of(thing))
    if name in _OPTIONS:
        yield f"Its arguments are listed under [Options](options.md#{_OPTIONS[name]})."
    members = list(_chosen(thing, names))
    for member in members:
        if member.name == "__init__":
            yield from _function(name, member.node, member.doc)
    attributes = [member for member in members if not member.is_method]
    yield table(("attribute", "type", "meaning"), ([f"`{a.name}`", f"`{a.type}`", a.doc] for a in attributes))
    for member in members:
        if member.is_method and member.name != "__init__":
            yield f"#### {name}.{member.name}"
            yield from _function(member.name, member.node, member.doc)


def _errors() -> Iterator[list[str]]:
    for name, kind in vars(resolve_name("lit_mm.errors")).items():
        if inspect.isclass(kind) and kind.__module__ == "lit_mm.errors":
            yield [f"`{name}`", ", ".join(f"`{base.__name__}`" for base in kind.__bases__), doc_of(kind)]


def _records() -> Iterator[str]:
    for module in ("samples", "conversation", "results"):
        for name, kind in vars(resolve_name(f"lit_mm.{module}")).items():
            if is_dataclass(kind) and kind.__module__ == f"lit_mm.{module}":
                yield f"{module}.{name}"


def parts() -> Iterator[str]:
    shown = {"LitMMError", *(path for paths in SECTIONS.values() for path in paths)}
    assert not (missing := {*lit_mm.__all__, *_records()} - shown), f"add {missing} to SECTIONS"
    yield (
        "# Python API\n\nAll on this page [stays stable](../extending.md#what-stays-stable). A `Box` is "
        "`(x0, y0, x1, y1)` and a `Polygon` is `(x, y, x, y, ...)`, in pixels of the upright image from its top left "
        "corner. A `Size` is `(width, height)`. A `Spec` is a short name, a dotted path, or a dict of `name` and "
        "options. The [glossary](../glossary.md) defines the other words."
    )
    for title, paths in SECTIONS.items():
        yield f"## {title}"
        for path, names in paths.items():
            yield from _described(path, names)
    yield "## Errors\n\nAll are in `lit_mm.errors`, and `LitMMError` also in `lit_mm`."
    yield table(("class", "is a", "meaning"), _errors())
