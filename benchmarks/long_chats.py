"""CPU time for one visit to a chat of 200 to 20,000 turns, of which `max_length` keeps fewer than 200."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import AutoProcessor

from benchmarks.running import SMOLVLM, medians
from benchmarks.throughput import COCO, captioned
from lit_mm import Pipeline
from lit_mm.runtime.seeding import generator

TURNS, MAX_LENGTH = (200, 2_000, 20_000), 2048


def milliseconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def main(data: Path, scratch: Path) -> None:
    processor, coco = AutoProcessor.from_pretrained(SMOLVLM), captioned(data / COCO)
    for supervise in ("all", "last"):
        work: dict[tuple[str, int], Callable[[], object]] = {}
        for turns in TURNS:
            said = [{"from": ("human", "gpt")[n % 2], "value": f"{n}. {coco[n % len(coco)][1]}"} for n in range(turns)]
            path = scratch / f"{turns}.json"
            path.write_text(json.dumps([{"image": coco[0][0], "conversations": said}]))
            config = {"path": path, "task": {"name": "chat", "supervise": supervise}}
            pipeline = Pipeline(
                train={"e": config}, processor=processor, max_length=MAX_LENGTH, max_tiles=1, truncate=True
            )
            entry = pipeline.entries["train"]["e"]
            visit, task = entry.visited.visit, entry.producer.setup.task
            work["reading", turns] = lambda visit=visit, task=task: task(visit(0).sample, generator(0))
            work["fitting", turns] = partial(entry.producer.encoder.plan, work["reading", turns](), 0)
            work["whole visit", turns] = lambda visit=visit, plan=entry.producer.plan: plan(visit(0))
        times = medians({key: partial(milliseconds, job) for key, job in work.items()}, rounds=3)
        print(f"supervise={supervise}, in ms at {', '.join(f'{turns:,}' for turns in TURNS)} turns")
        for step in ("reading", "fitting", "whole visit"):
            row = [times[step, turns] for turns in TURNS]
            print(f"  {step}: {', '.join(f'{ms:.0f}' for ms in row)}; last over first {row[-1] / row[0]:.1f}×")
