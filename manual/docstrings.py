"""What the source says of a class and its members, and Markdown to show it in."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, get_args, get_origin

from lit_mm.runtime import validation


class Undocumented(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is in the reference, and has no docstring. Write one.")


@dataclass(frozen=True)
class Member:
    """An attribute or a method, as it is written."""

    name: str
    node: ast.AnnAssign | ast.FunctionDef
    doc: str

    @property
    def is_method(self) -> bool:
        return isinstance(self.node, ast.FunctionDef) and not any(
            ast.unparse(decorator).endswith("property") for decorator in self.node.decorator_list
        )

    @property
    def type(self) -> str:
        node = self.node.annotation if isinstance(self.node, ast.AnnAssign) else self.node.returns
        return without_limits(node.value if isinstance(node, ast.Constant) and node.value else ast.unparse(node))


def without_limits(annotation: str) -> str:
    """The annotation with `int` for `Count`, and so on for the other types of `runtime/validation.py`."""
    plain = {
        name: get_args(kind)[0].__name__ for name, kind in vars(validation).items() if get_origin(kind) is Annotated
    }
    annotation = re.sub(r"Annotated\[(\w+), .*?\]", r"\1", annotation)
    return re.sub(r"\w+", lambda word: plain.get(word[0], word[0]), annotation)


@cache
def _module(file: str) -> ast.Module:
    return ast.parse(Path(file).read_text(encoding="utf-8"))


def definition(thing: object) -> ast.ClassDef | ast.FunctionDef:
    nodes = _module(inspect.getfile(inspect.unwrap(thing))).body
    return next(node for node in nodes if getattr(node, "name", None) == thing.__name__)


def members_of(kind: type) -> dict[str, Member]:
    """With those of its bases in lit_mm. One that overrides another without a docstring has that one's."""
    members: dict[str, Member] = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("lit_mm")]):
        for node, after in pairwise([*definition(base).body, None]):
            if isinstance(node, ast.FunctionDef):
                name, doc = node.name, ast.get_docstring(node)
            elif isinstance(node, ast.AnnAssign):
                is_doc = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
                name, doc = node.target.id, inspect.cleandoc(after.value.value) if is_doc else None
            else:
                continue
            members[name] = Member(name, node, doc or (members[name].doc if name in members else ""))
    return members


def doc_of(thing: object) -> str:
    if not (doc := ast.get_docstring(definition(thing))):
        raise Undocumented(thing.__name__)
    return doc


def split_arguments(doc: str) -> tuple[str, dict[str, str]]:
    """The text before a docstring's `Args:`, and what that says of each argument."""
    text, _, listed = doc.partition("Args:\n")
    return text.strip(), dict(re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", listed, re.MULTILINE))


def one_line(text: str) -> str:
    return " ".join(text.split())


def prose(doc: str) -> str:
    """A paragraph of a docstring that parses as Python is an example."""
    return "\n\n".join(
        fenced(textwrap.dedent(part), "python") if _is_code(textwrap.dedent(part)) else part
        for part in doc.split("\n\n")
    )


def _is_code(text: str) -> bool:
    try:
        return bool(ast.parse(text).body)
    except SyntaxError:
        return False


def fenced(text: str, language: str) -> str:
    return f"```{language}\n{text.rstrip()}\n```"


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    if len(lines) == 2:
        return ""
    return "\n".join("| " + " | ".join(one_line(cell).replace("|", "or") for cell in line) + " |" for line in lines)
