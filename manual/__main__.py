"""Write docs/reference/ from the code: python -m manual"""

import os
import tempfile
from importlib import import_module
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
NAMES = ("options", "formats", "commands", "api")


def generated(name: str) -> str:
    parts = import_module(f"manual.{name}").parts()
    return "\n\n".join([f"<!-- Written by `make reference`: see manual/{name}.py. -->", *filter(None, parts)]) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LIT_MM_CACHE"] = cache
        for name in NAMES:
            (FOLDER / f"{name}.md").write_text(generated(name), encoding="utf-8")
