"""Load from the Hugging Face hub or a folder, with a short error."""

from typing import Any

from lit_mm.errors import ConfigError


def load(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained(name)`."""
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise ConfigError(f"cannot load {name!r} with {kind}: {cause} Give a hub name or a model's folder.") from None
