"""The batches that a run would train on, as a page. No model weights are loaded."""

from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path

from lit_mm.batches.cards import Card
from lit_mm.fewshot.audit import audit
from lit_mm.models.recipes import recipe_of
from lit_mm.results import Skipped
from lit_mm.runtime.cache import write_text
from lit_mm.runtime.console import show
from lit_mm.tools.preview_page import render_page
from lit_mm.training.config.full_settings import full_settings
from lit_mm.training.config.settings import Settings
from lit_mm.training.run.process import prepared_data
from lit_mm.training.run.trainer import process_count


def write_preview(settings: Settings, out: Path, first: int = 0, count: int | None = None) -> None:
    """`count` optimizer steps from step `first`. Default: about 48 samples."""
    settings = full_settings(settings)
    # One rank with the whole global batch gets the very rows that the run's ranks share among them.
    rows = settings["data"]["batch_size"] * process_count(settings) * settings["trainer"]["accumulate_grad_batches"]
    settings["data"] |= {"batch_size": rows, "run_dir": None, "pin_memory": False, "num_workers": 0}
    data = prepared_data(settings, recipe_of(settings["model"])[0])[0]
    count = count or (1 if settings["data"]["packing"] else max(1, 48 // rows))
    loader = data.train_dataloader()
    loader.skip(first)
    cards: list[Card] = []
    skipped: list[Skipped] = []
    producer = next(iter(data.pipeline.entries["train"].values())).producer
    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), count), first):
        cards += [replace(card, step=step) for card in producer.cards(batch)]
        skipped += batch.skipped
    write_text(out, render_page(cards, skipped, audit(data.fewshot) if data.fewshot else None))
    show(f"Wrote {out}, with {len(cards)} samples.")
