"""`lit-mm preview`: the batches that a run would train on, as one HTML page. No model weights are loaded."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from lit_mm.batches.cards import Card
from lit_mm.fewshot.audit import HEADER, Audit, audit
from lit_mm.models.recipes import recipe_of
from lit_mm.results import Skipped
from lit_mm.runtime.console import show
from lit_mm.runtime.outputs import Output, starts_like
from lit_mm.tools.templates import fill
from lit_mm.training.config.resolving import resolve
from lit_mm.training.config.settings import Request
from lit_mm.training.run.preparing import prepared_data
from lit_mm.training.run.trainer import process_count

_IS_PREVIEW = starts_like(rb"<!doctype html>.{0,1000}<title>lit_mm preview</title>")


def write_preview(request: Request, out: Path, first: int = 0, count: int | None = None) -> None:
    """Write the page of `count` optimizer steps from step `first`. Default: about 48 samples."""
    page = Output(out, "lit-mm preview", _IS_PREVIEW, "Give another file with out=.")
    settings = resolve(request)
    # One rank with the whole global batch gets the very rows that the run's ranks share among them.
    rows = settings.data["batch_size"] * process_count(settings) * settings.trainer["accumulate_grad_batches"]
    alone = {"batch_size": rows, "run_dir": None, "pin_memory": False, "num_workers": 0}
    data = prepared_data(replace(settings, data=settings.data | alone), recipe_of(settings.model)[0])
    count = count or (1 if settings.data["packing"] else max(1, 48 // rows))
    loader = data.train_dataloader()
    loader.skip(first)
    cards: list[Card] = []
    skipped: list[Skipped] = []
    producer = next(iter(data.pipeline.entries["train"].values())).producer
    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), count), first):
        cards += [replace(card, step=step) for card in producer.cards(batch)]
        skipped += batch.skipped
    page.write_text(render_page(cards, skipped, audit(data.fewshot) if data.fewshot else None))
    show(f"Wrote {out}, with {len(cards)} samples.")


def _entry_rows(cards: Sequence[Card]) -> list[dict[str, Any]]:
    """For each entry, its shares of the samples and supervised tokens, and a histogram of its lengths."""
    longest, supervised = max(card.tokens for card in cards), sum(card.supervised for card in cards)
    rows = []
    for name in sorted({card.entry for card in cards}):
        own = [card for card in cards if card.entry == name]
        counts, edges = np.histogram([card.tokens for card in own], 16, (0, max(longest, 16)))
        starts = edges[:-1].round().astype(int)
        rows.append(
            {
                "name": name,
                "task": own[0].task,
                "samples": len(own) / len(cards),
                "supervised": sum(card.supervised for card in own) / (supervised or 1),
                "truncated": sum(card.truncated for card in own) / len(own),
                "bars": list(zip(counts, counts / counts.max(), starts, strict=True)),
            }
        )
    return rows


def render_page(cards: Sequence[Card], skipped: Sequence[Skipped], audit: Audit | None) -> str:
    padding = sum(card.padding for card in cards) / (sum(card.tokens + card.padding for card in cards) or 1)
    return fill(
        "preview.html",
        cards=cards,
        entries=_entry_rows(cards),
        padding=padding,
        skipped=skipped,
        audit=audit,
        audit_header=HEADER,
    )
