"""The HTML, styles and scripts of the preview and review pages, and the function that fills them in."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def encodable(text: str) -> str:
    """A lone surrogate, which UTF-8 cannot hold, becomes its escape: `\\ud800`."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def fill(template: str, **values: object) -> str:
    """`template` is a path below this folder, as are the files that it includes. The values are escaped."""
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return encodable(environment.get_template(template).render(**values))
