"""The optimizer or the schedule that a config asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_mm.errors import ConfigError
from lit_mm.runtime import components


@dataclass(frozen=True)
class Choice:
    name: str
    """A short name or a dotted path."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, group: str, config: object, default: "Choice") -> "Choice":
        """`_target_` wins over `name`, and an option that is null keeps the class's default."""
        if config is None:
            return default
        if not isinstance(config, Mapping):
            raise ConfigError(f"{group} must hold a `name` or a `_target_`, with options, and not be {config!r}.")
        options = {key: components.plain(value) for key, value in config.items() if value is not None}
        options.pop("_partial_", None)  # Hydra's mark of a class that is called later, as these always are.
        name, target = options.pop("name", None), options.pop("_target_", None)
        if options and not (name or target):
            raise ConfigError(f"{group} has options ({', '.join(options)}) but no `name` or `_target_`. Add one.")
        return cls(str(target or name or default.name), options)

    def config(self) -> dict[str, Any]:
        return {"_target_" if "." in self.name else "name": self.name, **self.options}

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name} ({options})" if options else self.name
