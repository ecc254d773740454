"""`lit-mm preview`: the real training batches as one HTML page. No model weights are loaded."""

from pathlib import Path

from lit_mm.cli.compose import add_config_dir, compose
from lit_mm.cli.help import TRAINING_WORDS, parser_for
from lit_mm.runtime.validation import Count, Whole, check


def _whole_number(name: str, text: str) -> int:
    check(name, int(text) if text.isdecimal() else text, Count if name == "steps" else Whole)
    return int(text)


def main() -> None:
    parser = parser_for(
        "preview", __doc__, "data/captions.csv model=smolvlm", "data/cells data.augment=true step=12 out=cells.html"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="WORD",
        help=f"{TRAINING_WORDS}. Also step=N (the first step to show, counted from 0 as in the logs), "
        "steps=COUNT (how many), and out=FILE (default: preview.html)",
    )
    add_config_dir(parser)
    arguments = parser.parse_intermixed_args()
    overrides = arguments.overrides
    own = dict(
        item.lstrip("+").split("=", 1) for item in overrides if item.lstrip("+").startswith(("step=", "steps=", "out="))
    )
    numbers = {name: _whole_number(name, value) for name, value in own.items() if name != "out"}
    request = compose(
        [item for item in overrides if item.lstrip("+").partition("=")[0] not in own], arguments.config_dir
    )

    from lit_mm.tools.preview import write_preview

    count = numbers.get("steps", 1 if "step" in own else None)
    write_preview(request, Path(own.get("out", "preview.html")), numbers.get("step", 0), count)
