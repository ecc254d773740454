"""Preference pairs, as a task that wants pairs reads them."""

from tests.sources.examples import IMAGE, Example

PAIRS = {"columns": {"chosen": "good", "rejected": "bad"}, "wants_pairs": True}
EXAMPLES = [
    Example(
        "preferences", {"a.png": IMAGE, "captions.json": {"7": {"image": "a.png", "good": "A.", "bad": "B."}}}, PAIRS
    ),
    Example(
        "preferences",
        {"a.png": IMAGE, "asked.jsonl": [{"image": "a.png", "prompt": "?", "good": "A.", "bad": "B."}]},
        PAIRS,
    ),
]
