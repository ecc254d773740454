"""Types that say what a setting may be, and `checked`, which refuses any other value with a ConfigError.

    @dataclass(frozen=True)
    @checked
    class Crops:
        count: Count = 4
        ways: Annotated[int, Ge(2)] | None = None
        fit: Literal["pad", "crop"] = "pad"

The checks are strict (`true` is no number, "3" is not 3) and convert nothing. They are for settings, and too slow for
what is built for each sample.
"""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from annotated_types import Ge, Gt, Le

from lit_mm.errors import ConfigError, unknown
from lit_mm.runtime import components

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Integer = Annotated[int, "strict"]
Number = Annotated[float, "finite"]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Ge(0), Le(1)]
Flag = Annotated[bool, "strict"]
Text = Annotated[str, "strict"]

Checkable = TypeVar("Checkable", bound=Callable[..., Any])

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "a text"}


def checked(target: Checkable) -> Checkable:
    """Check a dataclass's fields before its `__post_init__`, or a function's arguments before each call.

    It checks what is annotated with the types above, other `Annotated` limits, `Literal` names, and sequences or unions
    of those, also with None or a path. Any other annotation, such as a plain `int`, leaves its value unchecked.
    """
    if isinstance(target, type):
        return cast(Checkable, _checking_fields(target))
    signature = inspect.signature(target)

    @functools.wraps(target)
    def checking(*positional: object, **keywords: object) -> object:
        for name, value in signature.bind(*positional, **keywords).arguments.items():
            check(name, value, signature.parameters[name].annotation)
        return target(*positional, **keywords)

    return cast(Checkable, checking)


def _checking_fields(kind: Any) -> Any:
    """The checks go into `__post_init__`, which a subclass inherits. It would write an `__init__` of its own."""
    if "__dataclass_fields__" in vars(kind):
        raise TypeError(f"write @checked below @dataclass on {kind.__name__}.")
    own_checks = getattr(kind, "__post_init__", lambda self: None)

    def post_init(self: object, *init_only: object) -> None:
        for field in fields(kind):
            if field.init and getattr(self, field.name) is not field.default:
                check(field.name, getattr(self, field.name), field.type)
        own_checks(self, *init_only)

    kind.__post_init__ = post_init
    return kind


def check(name: str, value: object, annotation: Any) -> None:
    """Refuse a value that is not of the type `annotation`, as in `check("--steps", steps, Count)`."""
    if not _is_checked(annotation) or _fits(value, annotation):
        return
    members = [member for member in _members(annotation) if member is not NoneType]
    for member in members:
        if get_origin(member) is Sequence and isinstance(value, Sequence) and not isinstance(value, str):
            for item in value:
                check(name, item, get_args(member)[0])
    if get_origin(members[0]) is Literal and all(get_origin(member) in (Literal, Sequence) for member in members):
        raise unknown(name, value, map(str, get_args(members[0])))
    message = f"{name} must be {' or '.join(map(_in_words, members))}, not {value!r}."
    if Text in members and value is not None:
        message += " Give a single one." if isinstance(value, Collection) else " Put it in quotes."
    raise ConfigError(message)


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _is_checked(annotation: Any) -> bool:
    members = [
        member for member in _members(annotation) if (get_origin(member) or member) not in (NoneType, os.PathLike)
    ]
    return bool(members) and all(
        _is_checked(get_args(member)[0])
        if get_origin(member) is Sequence
        else get_origin(member) in (Annotated, Literal)
        for member in members
    )


def _fits(value: object, annotation: Any) -> bool:
    try:
        _adapter(annotation).validate_python(_as_plain(value), strict=True)
    except ValueError:
        return False
    return True


def _as_plain(value: Any) -> object:
    """An array or a list of OmegaConf's as a list, and a number of numpy's as one of Python's."""
    return value.tolist() if hasattr(value, "tolist") else components.plain(value)


@functools.cache
def _adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter  # It takes a tenth of a second to import, and `--help` does not need it.

    return TypeAdapter(annotation, config={"allow_inf_nan": False})


def _in_words(member: Any) -> str:
    """One member of a union, as in "a whole number of at least 2"."""
    origin, arguments = get_origin(member), get_args(member)
    if origin is Literal:
        return " or ".join(f"`{choice}`" for choice in arguments)
    if origin is Sequence:
        return f"a list, each item {' or '.join(map(_in_words, _members(arguments[0])))}"
    if origin is not Annotated:
        return "a path"
    noun = _NOUNS[arguments[0]]
    match arguments[1:]:
        case (Ge(ge=least), Le(le=most)):
            return f"{noun} from {least} to {most}"
        case (Ge(ge=least),):
            return f"{noun} of at least {least}"
        case (Gt(gt=bound),):
            return f"{noun} above {bound}"
    return noun


def environment_number(name: str, default: float) -> float:
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise ConfigError(f"{name} must be a number, not {os.environ[name]!r}.") from None
