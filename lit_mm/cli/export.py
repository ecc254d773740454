"""`lit-mm export`: a checkpoint as a folder that transformers loads by itself, or as an adapter for peft."""

import argparse
import warnings
from pathlib import Path

from lit_mm.cli.help import add_loading_flags, parser_for
from lit_mm.errors import LitMMError, LitMMWarning, brief, some_of, warn
from lit_mm.runtime.console import show
from lit_mm.runtime.signals import Stopped, stopping_on_signals


def main() -> None:
    parser = parser_for(
        "export",
        __doc__,
        "runs/mine/checkpoints/best.ckpt my-model",
        "runs/mine/checkpoints/best.ckpt my-adapter --adapter",
    )
    parser.add_argument("checkpoint", help="a .ckpt file in a run's checkpoints/ folder")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--adapter", action="store_true", help="write only what trained, as a folder that peft loads")
    form.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the weights' type; default: the base's, or float32 if that loses over 5%% of what was learnt",
    )
    parser.add_argument(
        "--replay",
        type=int,
        default=4,
        metavar="COUNT",
        help="the val samples on which the export's answers are compared with the run's; default: %(default)s",
    )
    add_loading_flags(parser)
    arguments = parser.parse_args()
    from lit_mm.training.export.exporting import export

    options = {"adapter": arguments.adapter, "base": arguments.base, "dtype": arguments.dtype}
    with stopping_on_signals():
        try:
            export(arguments.checkpoint, arguments.folder, arguments.trust, **options)
        except Stopped:
            show("Stopped. No unfinished files are left.")
            raise
    library = "peft" if arguments.adapter else "plain transformers"
    show(f"Wrote {arguments.folder}. Its README.md shows how to load it and ask it in {library}.")
    if arguments.replay > 0:
        _replay(arguments)


def _replay(arguments: argparse.Namespace) -> None:
    from lit_mm.training.checkpoint.record import Checkpoint
    from lit_mm.training.export.replay import replay

    checkpoint = Checkpoint.open(arguments.checkpoint)
    try:
        with warnings.catch_warnings(action="ignore", category=LitMMWarning):  # The run gave those of its data.
            agreed = replay(checkpoint, arguments.folder, arguments.replay, arguments.trust, arguments.base)
    except (LitMMError, OSError, RuntimeError, ValueError) as error:  # Such as too little memory. The export stands.
        show(f"It was not compared with the run: {error if isinstance(error, LitMMError) else brief(error)}")
        return
    what = "images have the run's boxes" if checkpoint.classes else "answers equal the run's"
    show(f"Through transformers' pipeline, {sum(agreed.values())} of {len(agreed)} {what}.")
    if others := [key for key, agrees in agreed.items() if not agrees]:
        warn(f"the export differs from the run on {some_of(others)}. docs/how-to/serve.md lists the causes.")
