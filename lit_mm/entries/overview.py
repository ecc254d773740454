"""What set-up and the first batch print."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from lit_mm import components
from lit_mm.batching import IGNORE, Batch
from lit_mm.console import show, show_table
from lit_mm.entries.dataset import Datasets
from lit_mm.fewshot.audit import HEADER, audit
from lit_mm.fewshot.study import Study


def show_entries(datasets: Datasets, shares: Mapping[str, float], samples_in_run: float, span: str) -> None:
    """`samples_in_run` is how many samples the `span` (an epoch, or the whole run) will draw."""
    rows = []
    for stage, entries in datasets.items():
        for name, dataset in entries.items():
            share = shares.get(name) if stage == "train" else None
            mixing = ["", ""] if share is None else [f"{share:.1%}", f"{share * samples_in_run / len(dataset):.3g}"]
            rows.append([dataset.label, dataset.format, components.name_of(dataset.task), f"{len(dataset):,}", *mixing])
    show_table("Data", ["entry", "format", "task", "samples", "share", f"passes per {span}"], rows, text_columns=3)


def show_audit(study: Study) -> None:
    title, rows, notes = audit(study)
    show_table(title, HEADER, rows, text_columns=2)
    show("\n".join(notes))


def readable(tokenizer: Any, ids: Sequence[int]) -> str:
    """The decoded ids, with a run of one token shortened to `<image>..x64`, and -100 shown as `_`."""
    text, plain = "", []
    for token, run in groupby([*ids, None]):
        count = len(list(run))
        if token is not None and token != IGNORE and count < 4:
            plain += [token] * count
            continue
        text += tokenizer.decode(plain, clean_up_tokenization_spaces=False)
        plain = []
        if token is not None:
            text += ("_" if token == IGNORE else tokenizer.decode([token])) + (f"..x{count}" if count > 1 else "")
    return text


def show_batch(batch: Batch, tokenizer: Any, rows: int = 4) -> None:
    count, length = batch.input_ids.shape
    tiles = int(batch.num_tiles.sum())
    lines = [f"First training batch: {count} rows of {length} tokens, {tiles} tiles. `_` carries no loss."]
    for keys, ids, labels in list(zip(batch.keys, batch.input_ids.tolist(), batch.labels.tolist(), strict=True))[:rows]:
        lines += [
            " ".join(keys),
            f"  inputs: {readable(tokenizer, ids)!r}",
            f"  labels: {readable(tokenizer, labels)!r}",
        ]
    show("\n".join(lines))
