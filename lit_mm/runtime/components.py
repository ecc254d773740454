"""Build a component from a short name, a `_target_`, or a mapping of either with options."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from typing import Any, NamedTuple

from lit_mm.errors import ConfigError, LitMMError, nearest, unknown

Registry = Mapping[str, Callable[..., Any]]
Spec = str | Mapping[str, Any] | object
"""A short name, a dotted path, a mapping of either (as `name` or `_target_`) with options, a class or an object."""


class Lazy(NamedTuple):
    """An offered value that is worked out only for a component that takes it."""

    get: Callable[[], Any]


def plain(value: Any) -> Any:
    """Dicts and lists in place of other containers, such as OmegaConf's."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return [plain(item) for item in value]
    return value


def name_of(spec: Spec) -> str:
    if isinstance(spec, Mapping):
        return str(spec.get("_target_") or spec.get("name"))
    return spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)


def is_ours(name: str, registry: Registry) -> bool:
    """Whether a short name or dotted path means one of the registry's own, so that it runs no one else's code."""
    return name in registry or name in (f"{kind.__module__}.{kind.__qualname__}" for kind in registry.values())


def is_built(spec: Spec) -> bool:
    return not isinstance(spec, str | Mapping | type)


def check_spec(name: str, spec: Spec, registry: Registry) -> None:
    """Refuse a plain value, which would be taken for a component that is already built."""
    if spec is None or type(spec) in (bool, int, float, list, tuple, set, date, datetime):
        raise ConfigError(f"{name} must be a name, or a mapping with a `name`, not {spec!r}.{nearest(spec, registry)}")


def factory_of(spec: Spec, registry: Registry, kind: str) -> Any:
    """The class that `spec` names, or `spec` itself when it is a class or already built."""
    if not isinstance(spec, str | Mapping):
        return spec
    if isinstance(spec, Mapping) and not {"name", "_target_"} & set(spec):
        raise ConfigError(f"the {kind} {dict(spec)} needs a `name` ({', '.join(registry)}) or a `_target_`.")
    name = name_of(spec)
    if name in registry:
        return registry[name]
    if "." not in name:
        raise unknown(kind, name, registry)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import the {kind} {name!r}: {error}. Is its folder on PYTHONPATH?") from None


def options_of(spec: Spec) -> dict[str, Any]:
    if not isinstance(spec, Mapping):
        return {}
    selector = "_target_" if "_target_" in spec else "name"
    return {key: plain(value) for key, value in spec.items() if key != selector}


def construct(factory: Callable[..., Any], options: Mapping[str, Any], what: str, offered: Mapping[str, Any]) -> Any:
    """Call `factory` with the user's options, and with those of `offered` that it has a parameter for."""
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in options:
            if key not in parameters:
                raise unknown(f"{what} option", key, parameters)
    for key, value in options.items():
        if key in parameters and isinstance(parameters[key].default, bool) and not isinstance(value, bool | None):
            raise ConfigError(f"the {what} option {key} must be true or false, not {value!r}.")
    try:
        taken = {key: value for key, value in offered.items() if key in parameters and key not in options}
        return factory(
            **{key: value.get() if isinstance(value, Lazy) else value for key, value in taken.items()}, **options
        )
    except LitMMError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the {what}: {error}") from error


def build(spec: Spec, registry: Registry, kind: str, **offered: object) -> Any:
    if is_built(spec):
        return spec
    return construct(factory_of(spec, registry, kind), options_of(spec), f"{name_of(spec)} {kind}", offered)
