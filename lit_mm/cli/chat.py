"""`lit-mm chat`: ask a checkpoint about an image. In a question, box(x0,y0,x1,y1) and point(x,y) are pixels."""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from lit_mm.cli.help import add_loading_flags, parser_for
from lit_mm.errors import ConfigError, LitMMError
from lit_mm.runtime.console import show
from lit_mm.sources.parsing.records import as_numbers

_PLACE = re.compile(r"\b(box|point)\(([^()]*)\)")


def _typed() -> Iterator[str]:
    while True:
        try:
            if line := input("> " * sys.stdin.isatty()).strip():
                yield line
        except (EOFError, KeyboardInterrupt):
            return


def _options(text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError('write it as in "{num_beams: 3}"') from None


def main() -> None:
    parser = parser_for(
        "chat",
        __doc__,
        "runs/mine/checkpoints/best.ckpt --image photo.jpg",
        "runs/mine/checkpoints/best.ckpt --image a.jpg --ask 'What is it?'",
    )
    parser.add_argument("checkpoint", help="a .ckpt file in a run's checkpoints/ folder")
    parser.add_argument("--image", metavar="FILE", help="the image that the conversation is about; default: none")
    parser.add_argument("--ask", action="append", metavar="TEXT", help="a turn; default: read turns from the terminal")
    parser.add_argument(
        "--draw", default="answer.png", metavar="FILE", help="where an answer's boxes are drawn; default: %(default)s"
    )
    parser.add_argument("--task", help="ask with the template and image size of this task or train entry, such as ocr")
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="COUNT", help="the longest answer; default: enough for those of training"
    )
    parser.add_argument(
        "--generation",
        type=_options,
        default={},
        metavar="OPTIONS",
        help='how to decode, as in "{num_beams: 3}"; default: greedily',
    )
    add_loading_flags(parser)
    arguments = parser.parse_args()
    from lit_mm.pipeline.entry import check_generation
    from lit_mm.tools.chat import ChatSession

    check_generation(arguments.generation)
    session = ChatSession(arguments.checkpoint, task=arguments.task, trust=arguments.trust, base=arguments.base)
    image = arguments.image
    for line in arguments.ask or _typed():
        try:
            places: dict[str, list[Any]] = {"box": [], "point": []}
            for kind, numbers in _PLACE.findall(line):
                places[kind].append(as_numbers(numbers.split(","), f"a {kind}", 4 if kind == "box" else 2))
            answer = session.ask(
                _PLACE.sub(r"<\1>", line),
                image,
                boxes=places["box"],
                points=places["point"],
                max_new_tokens=arguments.max_new_tokens,
                generation=arguments.generation,
            )
        except LitMMError as error:
            if arguments.ask:
                raise
            show(f"error: {error}")  # A slip of the hand must not end the conversation.
            continue
        image = None
        show(answer.text)
        if answer.objects or answer.points:
            try:
                session.draw(answer).save(arguments.draw)
            except (OSError, ValueError) as error:
                raise ConfigError(f"cannot write {arguments.draw}: {error}") from None
            show(f"Drawn in {arguments.draw}")
