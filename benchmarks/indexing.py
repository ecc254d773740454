"""Indexing LLaVA records of three rounds, against `datasets.Dataset.from_json`. Each has one core."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

RECORDS = 200_000
IMAGES = 80_000
"""About as many as LLaVA's records name of COCO."""
_WORDS = "the a man dog red sitting on table with large small people street of in is are what color image two"
TIMED = """
import os, sys, tempfile, time
path = sys.argv[1]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
import pandas  # Both import it: datasets now, and Arrow on its first use.
{imports}
with tempfile.TemporaryDirectory(dir=os.environ["SCRATCH"]) as os.environ["LIT_MM_CACHE"]:
    start = time.perf_counter()
    count = len({build})
    print(time.perf_counter() - start, count)
"""
OURS = TIMED.format(
    imports="from lit_mm.sources.opening import Source, open_source", build="open_source(Source(path))[2]"
)
THEIRS = TIMED.format(
    imports="from datasets import Dataset", build="Dataset.from_json(path, cache_dir=os.environ['LIT_MM_CACHE'])"
)


def write_records(folder: Path) -> list[Path]:
    """As LLaVA publishes them, in an indented list, and as JSON Lines. Each record is about 1 kB."""
    rng, words = random.Random(0), _WORDS.split()
    questions = [" ".join(rng.choices(words, k=10)) + "?" for _ in range(1000)]
    answers = [" ".join(rng.choices(words, k=rng.randint(5, 80))) + "." for _ in range(1000)]
    (folder / "images").mkdir(parents=True)
    for number in range(min(IMAGES, RECORDS)):
        (folder / f"images/{number:012d}.jpg").touch()  # An index holds their paths, and does not open them.
    turns = [{"from": speaker, "value": "%s"} for speaker in ("human", "gpt") * 3]
    turns[0]["value"] = "<image>\n%s"
    record = {"id": "%012d", "image": "%012d.jpg", "conversations": turns}
    line, item = json.dumps(record), json.dumps(record, indent=2)
    paths = [folder / "chats.jsonl", folder / "chats.json"]
    with open(paths[0], "w") as lines, open(paths[1], "w") as listed:
        for number in range(RECORDS):
            values = number, number % IMAGES, *map(rng.choice, (questions, answers) * 3)
            lines.write(line % values + "\n")
            listed.write(("," if number else "[") + "\n" + item % values)
        listed.write("\n]")
    return paths


def seconds(program: str, path: Path, scratch: Path) -> float:
    """In a new process with an empty cache, without its imports."""
    command, environment = [sys.executable, "-c", program, str(path)], {**os.environ, "SCRATCH": str(scratch)}
    took, count = subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout.split()
    assert int(count) == RECORDS
    return float(took)


def main(data: Path, scratch: Path) -> None:
    for path in write_records(scratch / "set"):
        theirs, ours = (seconds(program, path, scratch) for program in (THEIRS, OURS))
        print(
            f"{RECORDS:,} records in {path.name}: datasets {theirs:.2f} s; lit_mm {ours:.2f} s, "
            f"{ours / theirs:.1f}× its time",
            flush=True,
        )
