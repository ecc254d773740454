"""`lit-mm export`: a checkpoint as a folder that transformers loads by itself, or as an adapter for peft."""

from pathlib import Path

from lit_mm.cli.help import add_loading_flags, parser_for
from lit_mm.runtime.console import show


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
        help="the weights' type; default: that of the base's files",
    )
    add_loading_flags(parser)
    arguments = parser.parse_args()
    from lit_mm.training.export.exporting import export

    options = {"adapter": arguments.adapter, "base": arguments.base, "dtype": arguments.dtype}
    export(arguments.checkpoint, arguments.folder, arguments.trust, **options)
    library = "peft" if arguments.adapter else "plain transformers"
    show(f"Wrote {arguments.folder}. Its README.md shows how to load it and ask it in {library}.")
