"""The arguments of `Pipeline` and `MultimodalDataModule`, and the constructor that both make of them."""

import ast
import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, get_type_hints

from lit_mm.errors import check_choice, located
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import FamilyChoice, ModelConfig, ProcessorArgument, family_of
from lit_mm.fewshot.config import FewShot
from lit_mm.pipeline.entry import STAGES, Entries, Entry, parse_entries
from lit_mm.pipeline.options import Options
from lit_mm.runtime import components

Owner = TypeVar("Owner")
Parameters = ParamSpec("Parameters")


@dataclass(frozen=True)
class Inputs:
    """What the batches are made from and for. These may hold live objects, so they stay out of `Options`."""

    train: Entries | None = None
    """The entries to train on, by name. Each is an `Entry`, a dict with its keys, or a path."""
    val: Entries | None = None
    """The entries to validate on."""
    test: Entries | None = None
    """The entries to test on."""
    predict: Entries | None = None
    """The entries to generate answers for. They need no answers of their own."""
    _: KW_ONLY
    processor: ProcessorArgument | None = None
    """A model's name or folder, its processor, or a `ModelSpec`. Default: the tiny model's."""
    model_config: str | Path | ModelConfig | None = None
    """The model's config, for a `processor` that is an object and so does not tell the model."""
    fewshot: Mapping[str, Any] | FewShot | None = None
    """The phase of a few-shot study: a `FewShot`, or a dict with its keys."""


@dataclass(frozen=True)
class Arguments(Options, Inputs):
    """The constructor's arguments as the user gave them, checked as far as they can be without opening a file."""

    unnamed = frozenset[str]()
    """The arguments that a call of the constructor left at their defaults."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.entries  # Parsing checks them.

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Arguments":
        """From the keys under `data`."""
        for name in given:
            check_choice("data option", name, [field.name for field in fields(cls)])
        return cls(**given)

    @property
    def given(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def options(self) -> Options:
        return Options(**{field.name: components.plain(getattr(self, field.name)) for field in fields(Options)})

    @cached_property
    def fewshot_config(self) -> FewShot | None:
        if self.fewshot is None or isinstance(self.fewshot, FewShot):
            return self.fewshot
        with located("fewshot"):
            return cast(FewShot, components.construct(FewShot, components.plain(self.fewshot), "few-shot", {}))

    @cached_property
    def entries(self) -> dict[str, dict[str, Entry]]:
        """By stage, then by name."""
        phase = self.fewshot_config.phase if self.fewshot_config else None
        return parse_entries({stage: getattr(self, stage) for stage in STAGES}, phase)

    @cached_property
    def _chat_formats(self) -> dict[str, ChatFormat]:
        return {}

    def chat_format(self, family: FamilyChoice | None) -> ChatFormat:
        """The format for this choice of family. It needs no dataset, so it can be had before the files are there."""
        if str(family) not in self._chat_formats:
            chosen = family_of(self.processor, self.model_config, family)
            options = self.options
            self._chat_formats[str(family)] = ChatFormat(chosen, options.template, options.codec, options.own_prompts)
        return self._chat_formats[str(family)]


def taking_fields_of(
    record: Callable[Parameters, Arguments],
) -> Callable[[Callable[[Owner, Arguments], None]], Callable[Concatenate[Owner, Parameters], None]]:
    """Turn an `__init__(self, arguments)` into one that takes each field of `Arguments` as a parameter of its own.

    Type checkers, `help` and LightningCLI see each parameter with its type, its default and its sentence.
    """
    types = get_type_hints(record)  # Without the limits, which LightningCLI would print.
    parameters = [
        parameter.replace(annotation=types.get(name, parameter.empty))
        for name, parameter in inspect.signature(Arguments.__init__).parameters.items()
    ]
    names = [parameter.name for parameter in parameters[1:]]

    def decorate(start: Callable[[Owner, Arguments], None]) -> Any:
        def __init__(self: Owner, *positional: Any, **keywords: Any) -> None:
            for name in keywords:
                check_choice("data option", name, names)
            arguments = record(*positional, **keywords)
            vars(arguments)["unnamed"] = frozenset(names) - keywords.keys()
            start(self, arguments)

        __init__.__module__, __init__.__qualname__ = start.__module__, start.__qualname__
        __init__.__doc__ = "\n".join([f"{start.__doc__}\n\nArgs:", *_sentences(Inputs), *_sentences(Options)])
        __init__.__annotations__ = {name: types[name] for name in names} | {"return": None}
        vars(__init__)["__signature__"] = inspect.Signature(parameters, return_annotation=None)
        return __init__

    return decorate


@cache
def _sentences(record: type) -> list[str]:
    """A line of a docstring's `Args:` for each field, from the text below the field."""
    try:
        (definition,) = cast(list[ast.ClassDef], ast.parse(inspect.getsource(record)).body)
    except OSError:  # The package is installed without its source.
        return []
    return [
        f"    {ast.unparse(field.target)}: {' '.join(ast.literal_eval(below.value).split())}"
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    ]
