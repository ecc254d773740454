"""The parser that each command starts from, and the examples of `lit-mm train --help`."""

import argparse
import textwrap

TRAIN_EXAMPLES = {
    "Data": (
        ("data/captions.csv", "files, folders, 'globs' or URLs"),
        ("data.holdout=0.1", "keep a tenth of it for validation"),
        ("data.val=data/chats.json", "a val set of its own; also data.test="),
        ("data.task=caption data.limit=500", "keys of the datasets; also split, images"),
        ("data.batch_size=8 data.max_tiles=1", "samples per step; tiles per image"),
    ),
    "Model and training": (
        ("model=smolvlm", "or qwen3_vl, gemma3, ...; default: tiny"),
        ("model=hf model.name=OWNER/NAME", "any other model on the Hub, or a folder"),
        ("model.lora_rank=16 model.lr=2e-4", "train LoRA adapters, at this rate"),
        ("trainer.max_epochs=3", "or any argument of Lightning's Trainer"),
        ("trainer=ddp", "all GPUs; trainer=fsdp shards the model"),
        ("validate_first=true logger=wandb", "also score before training; log to W&B"),
    ),
    "Runs": (
        ("run_dir=runs/mine", "default: runs/DATE_TIME"),
        ("ckpt=runs/mine/checkpoints/last.ckpt", "resume; init_from= takes only the weights"),
        ("mode=test", "or validate or predict, with ckpt="),
        ("-m seed=0,1,2", "a sweep: one run for each value"),
    ),
}
"""By topic: some words of a command line, and what they do."""
TRAINING_WORDS = "a dataset's path, and settings as KEY=VALUE: see `lit-mm train --help`"


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Wraps a description, and leaves the examples as they are laid out."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return super()._fill_text(text if "\n" in text else textwrap.fill(text, width), width, indent)


def parser_for(command: str, description: str | None, *examples: str) -> argparse.ArgumentParser:
    """Each of the `examples` is what follows `lit-mm COMMAND`."""
    lines = ["examples:", *(f"  lit-mm {command} {example}".rstrip() for example in examples)]
    return argparse.ArgumentParser(
        f"lit-mm {command}", description=description, epilog="\n".join(lines), formatter_class=_Formatter
    )


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--base` and `--trust`, for a command that loads a checkpoint."""
    parser.add_argument(
        "--base", action="append", default=[], metavar="FOLDER", help="where the checkpoint's base model is now"
    )
    parser.add_argument("--trust", action="store_true", help="import classes of your own that the checkpoint names")


def train_parser() -> argparse.ArgumentParser:
    """Only for its help. Hydra reads the command line."""
    lines = [
        "Train a model and test it. Without a dataset's path, it runs the demo.",
        "  lit-mm train data/captions.csv model=smolvlm data.holdout=0.1",
    ]
    for topic, examples in TRAIN_EXAMPLES.items():
        lines += [f"{topic}:", *(f"  {words:<37}{meaning}" for words, meaning in examples)]
    lines.append("All keys: --cfg job, or docs/reference/options.md. Hydra's flags: --hydra-help.")
    return argparse.ArgumentParser(
        "lit-mm train",
        usage="%(prog)s [PATH ...] [KEY=VALUE ...]",
        epilog="\n".join(lines),
        formatter_class=_Formatter,
        add_help=False,
    )
