"""The preview as one HTML page that needs no other file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_mm.batches.cards import Card
from lit_mm.fewshot.audit import HEADER, Audit
from lit_mm.results import Skipped
from lit_mm.tools.templates import fill


def _entry_rows(cards: Sequence[Card]) -> list[dict[str, Any]]:
    longest, supervised = max(card.tokens for card in cards), sum(card.supervised for card in cards)
    rows = []
    for name in sorted({card.entry for card in cards}):
        own = [card for card in cards if card.entry == name]
        counts, edges = np.histogram([card.tokens for card in own], 16, (0, max(longest, 16)))
        rows.append(
            {
                "name": name,
                "task": own[0].task,
                "samples": len(own) / len(cards),
                "supervised": sum(card.supervised for card in own) / (supervised or 1),
                "truncated": sum(card.truncated for card in own) / len(own),
                "bars": list(
                    zip(
                        counts.tolist(),
                        (counts / counts.max()).tolist(),
                        edges.round().astype(int).tolist(),
                        strict=False,
                    )
                ),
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
