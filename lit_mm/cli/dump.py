"""`lit-mm dump`: what a reader understood, one JSON line per sample."""

import json
import os
import sys
from typing import Any

from lit_mm.cli.help import parser_for
from lit_mm.errors import BadSample, ConfigError, warn
from lit_mm.samples import ImageRef, Message, Sample
from lit_mm.sources import hub
from lit_mm.sources.formats.chats.turns import LITERAL
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from lit_mm.sources.splits import ALL


def _present(**values: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if value is not None and value is not False and value not in ((), [])
    }


def _image(image: ImageRef) -> dict[str, Any]:
    return _present(path=str(image), page=image.page, width=image.width, height=image.height)


def _turn(turn: Message) -> dict[str, Any]:
    shown = _present(
        role=turn.role,
        reasoning=turn.reasoning.replace(LITERAL, "<") or None,
        text=turn.text.replace(LITERAL, "<"),
        calls=[{"name": call.name, "arguments": json.loads(call.arguments)} for call in turn.calls],
        boxes=turn.boxes,
        points=turn.points,
    )
    return shown if turn.loss else {**shown, "loss": False}


def describe(sample: Sample) -> dict[str, Any]:
    return _present(
        key=sample.key,
        episode=sample.episode and {"id": sample.episode[0], "side": sample.episode[1]},
        images=[_image(image) for image in sample.images],
        videos=[_present(path=video.file.path, start=video.start, end=video.end) for video in sample.videos],
        captions=sample.captions,
        tools=[json.loads(tool) for tool in sample.tools],
        turns=[_turn(turn) for turn in sample.turns],
        rejected=[_turn(turn) for turn in sample.rejected],
        question=sample.question,
        hint=sample.hint or None,
        options=sample.options,
        correct=sample.correct,
        answers=[{"text": answer.text, "weight": answer.weight} for answer in sample.answers],
        objects=[
            _present(
                category=o.category, box=o.box, quad=o.quad, crowd=o.crowd, difficult=o.difficult, phrases=o.phrases
            )
            for o in sample.objects
        ],
        incomplete=sample.incomplete,
        absent=sample.absent,
        points=sample.points,
        words=[_present(text=word.text, box=word.box, confidence=word.confidence) for word in sample.words],
        document=sample.document and json.loads(sample.document),
        parallels=[_image(image) for image in sample.parallels],
    )


def main() -> None:
    parser = parser_for("dump", __doc__, "data/captions.csv | head -3", "data/cells --split val")
    parser.add_argument("path", help="an annotation file, a folder, a zip file, a glob, a URL or hf://datasets/ID")
    parser.add_argument("--format", help="the name of a format, such as coco; default: detected")
    parser.add_argument("--images", metavar="DIR", help="the folder of the images; default: the format's usual places")
    parser.add_argument("--split", default=ALL, help="such as train or val; default: all")
    parser.add_argument("--config", help="which config of a Hub dataset to read")
    parser.add_argument(
        "--columns", nargs="+", default=[], metavar="ROLE=FIELD", help="which field has which role, such as image=file"
    )
    parser.add_argument("--ignore", nargs="+", metavar="NAME", help="fields and files to pass over in silence")
    parser.add_argument("--box-format", help="how the records write boxes, such as xywh")
    parser.add_argument("--encoding", help="of the text files, such as cp1252; default: UTF-8, or as marked")
    parser.add_argument("--unlabelled", choices=("empty", "skip"), help="what images without a label file are")
    parser.add_argument("--where", nargs="+", default=[], metavar="FIELD=VALUE", help="keep only these records")
    arguments = parser.parse_args()
    if not all("=" in pair for pair in (*arguments.columns, *arguments.where)):
        raise ConfigError("--columns takes ROLE=FIELD pairs, such as image=file, and --where FIELD=VALUE pairs.")
    columns, where = (dict(pair.split("=", 1) for pair in pairs) for pairs in (arguments.columns, arguments.where))
    path, images, split = hub.locate(arguments.path, arguments.images, arguments.split, arguments.config)
    reading = arguments.ignore, arguments.box_format, arguments.encoding, arguments.unlabelled
    source = Source(path, images, split, columns, *reading, where)
    _, _, index = open_source(source, arguments.format)
    vouch_for(source, index, chosen=arguments.format is not None)
    unread = []
    try:
        for sample in index:
            try:
                sample = measure(sample)
            except BadSample as error:
                unread.append(f"{sample.key}: {error}")
            line = json.dumps(describe(sample), ensure_ascii=False) + "\n"
            sys.stdout.buffer.write(line.encode("utf-8", "backslashreplace"))
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if unread:
        warn(f"the images of {len(unread):,} samples cannot be used (see --images). The first is {unread[0]}")
