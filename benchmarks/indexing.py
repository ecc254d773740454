"""Indexing LLaVA records of three rounds: against `datasets.Dataset.from_json` on one core, and on two cores."""

import json
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.running import medians

RECORDS = int(os.environ.get("RECORDS", 200_000))
IMAGES = 80_000
"""About as many as LLaVA's records name of COCO."""
_WORDS = "the a man dog red sitting on table with large small people street of in is are what color image two"
TIMED = """
import os, sys, tempfile, time
path, cores = sys.argv[1], int(sys.argv[2])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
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
    paths = [folder / "chats.jsonl", folder / "chats.json"]
    with open(paths[0], "w") as lines, open(paths[1], "w") as listed:
        for number in range(RECORDS):
            turns = []
            for marker in ("<image>\n", "", ""):
                turns.append({"from": "human", "value": marker + rng.choice(questions)})
                turns.append({"from": "gpt", "value": rng.choice(answers)})
            record = {"id": f"{number:012d}", "image": f"{number % IMAGES:012d}.jpg", "conversations": turns}
            lines.write(json.dumps(record) + "\n")
            listed.write(("," if number else "[") + "\n" + json.dumps(record, indent=2))
        listed.write("\n]")
    return paths


def seconds(program: str, path: Path, cores: int, scratch: Path) -> float:
    """In a new process with an empty cache, without its imports."""
    command, environment = (
        [sys.executable, "-c", program, str(path), str(cores)],
        {**os.environ, "SCRATCH": str(scratch)},
    )
    took, count = subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout.split()
    assert int(count) == RECORDS
    return float(took)


def main(data: Path, scratch: Path) -> None:
    for path in write_records(scratch / "set"):
        contenders = {"datasets": (THEIRS, path, 1), "one": (OURS, path, 1), "two": (OURS, path, 2)}
        measures = {name: partial(seconds, *arguments, scratch) for name, arguments in contenders.items()}
        theirs, one, two = medians(measures, int(os.environ.get("ROUNDS", 1))).values()
        print(
            f"{RECORDS:,} records in {path.name}: datasets {theirs:.2f} s; one core {one:.2f} s, {one / theirs:.1f}× "
            f"its time; two cores {two:.2f} s, {one / two:.2f}× as fast as one",
            flush=True,
        )
