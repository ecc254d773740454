"""`lit-mm predict`: a model's answers for images, PDFs or a dataset, as lines, a table or labels. It can be resumed."""

import argparse
import os
from pathlib import Path

from lit_mm.cli import heavy_imports
from lit_mm.cli.compose import add_config_dir, compose
from lit_mm.cli.help import parser_for
from lit_mm.cli.words import quoted
from lit_mm.errors import ConfigError
from lit_mm.runtime.console import short_path, show
from lit_mm.tools.predict.destination import Destination

_BY_SUFFIX = {".jsonl": "jsonl", ".csv": "csv", ".xlsx": "xlsx"}
_FORMATS = (*_BY_SUFFIX.values(), "coco", "yolo", "label_studio")


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "predict",
        __doc__,
        "runs/mine/checkpoints/best.ckpt invoices --out invoices.xlsx",
        "runs/cells photos --out labels.json --format coco",
        "MODEL photos --prompt 'Is it raining?' --out rain.csv",
    )
    parser.add_argument(
        "model", help="a .ckpt file, a run's or TRL's folder, or the name or folder of a pretrained model"
    )
    parser.add_argument("path", help="a folder of images or PDFs, one such file, or any dataset")
    parser.add_argument("words", nargs="*", metavar="KEY=VALUE", help="settings, as in data.limit=100")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="a new file, or for yolo a new folder")
    parser.add_argument("--format", choices=_FORMATS, help="default: by the ending of --out")
    parser.add_argument("--task", help="default: the checkpoint's")
    parser.add_argument("--prompt", metavar="TEXT", help="what to ask about each image; default: the checkpoint's")
    parser.add_argument("--schema", metavar="FILE", help="a JSON schema, to which the answers of `extract` are held")
    parser.add_argument(
        "--min-confidence",
        type=float,
        metavar="SHARE",
        help="leave out the boxes below it; default: 0.5 for a detector, and 0 for a language model",
    )
    add_config_dir(parser)
    return parser


def _model_words(name: str) -> list[str]:
    of_a_run = (Path(name) / "checkpoints" / f"{kind}.ckpt" for kind in ("best", "last"))
    name = str(next(filter(os.path.isfile, of_a_run), name))
    if name.endswith(".ckpt") or os.path.isfile(name) or (Path(name) / "lit_mm.json").is_file():
        return [f"ckpt={quoted(name)}"]
    if os.path.isfile(Path(name, "config.yaml")) and not os.path.isfile(Path(name, "config.json")):
        raise ConfigError(f"the run in {name} has no checkpoints/last.ckpt. Give a run that has trained and saved one.")
    with heavy_imports():
        from lit_mm.models.detector import Detector

    return ["model=detector" if Detector(name).is_one else "model=hf", f"model.name={quoted(name)}"]


def _words(arguments: argparse.Namespace, destination: Destination) -> list[str]:
    import torch

    if arguments.schema and not arguments.task:
        arguments.task = "extract"
    flags = [f"data.{key}={quoted(value)}" for key in ("task", "prompt", "schema") if (value := vars(arguments)[key])]
    chooses_devices = any(word.startswith(("trainer=", "trainer.devices=")) for word in arguments.words)
    devices = ["trainer=ddp"] if torch.cuda.device_count() > 1 and not chooses_devices else []
    return [
        *_model_words(arguments.model),
        *(arguments.path, "data.unlabelled=empty", *flags, *devices, *arguments.words),
        *("mode=predict", "data.metrics=[]", "logger=[]", f"run_dir={quoted(str(destination.run_folder))}"),
    ]


def main() -> None:
    arguments = _parser().parse_intermixed_args()
    if not (format := arguments.format or _BY_SUFFIX.get(arguments.out.suffix.lower())):
        raise ConfigError(f"end --out in {', '.join(_BY_SUFFIX)}, or add --format {', '.join(_FORMATS[3:])}.")
    if not 0 <= (arguments.min_confidence or 0) <= 1:
        raise ConfigError(f"--min-confidence must be from 0 to 1, not {arguments.min_confidence}.")
    destination = Destination(Path(os.path.realpath(arguments.out.expanduser())), is_folder=format == "yolo")
    if destination.is_written:
        destination.clear_up()
        return show(f"{short_path(destination.path)} is written.")
    destination.check()
    with heavy_imports():
        from lit_mm.training.checkpoint.record import Checkpoint
        from lit_mm.training.evaluation import journal
        from lit_mm.training.run.launch import launch

    request = compose(_words(arguments, destination), arguments.config_dir)
    learnt = Checkpoint.open(request.settings.ckpt).trained_categories if request.settings.ckpt else []
    writer: dict[str, object] = {
        "_target_": "lit_mm.tools.predict.writing.WriteAnswers",
        "out": str(destination.path),
        "format": format,
    }
    writer |= {"min_confidence": arguments.min_confidence, "learnt": learnt}
    is_new = not destination.run_folder.exists()  # Else another process may be at work in it.
    try:
        launch(request.changed(callbacks={**(request.settings.callbacks or {}), "answers": writer}), "lit_mm.cli.rank")
    finally:
        if destination.is_written or (is_new and not (destination.run_folder / journal.FOLDER).exists()):
            destination.clear_up()
