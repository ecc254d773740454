"""What the reader must know before trusting the ranking of a train entry's boxes."""

from collections import Counter
from collections.abc import Iterator

from lit_mm.tasks.fewshot_classification import FewshotClassification
from lit_mm.tasks.referring import Reg
from lit_mm.tools.review.records import ReviewedEntry

_TOP = 100
_TIMES_ITS_SHARE = 3


def caveats(entry: ReviewedEntry, task: object) -> Iterator[str]:
    boxes = [box for sample in entry.samples for box in sample.true_boxes if box.suspicion is not None]
    if boxes and isinstance(task, Reg | FewshotClassification):
        yield (
            f"{entry.label}: {entry.task} has the box in its question, so this ranking finds wrong names and misses "
            "most misplaced boxes. For those, train and review an entry whose task is detection or rec."
        )
    everywhere = Counter(box.category for box in boxes)
    at_the_top = Counter(box.category for box in sorted(boxes, key=lambda box: -(box.suspicion or 0.0))[:_TOP])
    crowding = [
        name
        for name, count in at_the_top.most_common()
        if count / _TOP >= _TIMES_ITS_SHARE * everywhere[name] / len(boxes)
    ]
    if (count := sum(at_the_top[name] for name in crowding)) > _TOP / 2:
        share = sum(everywhere[name] for name in crowding) / len(boxes)
        names = ", ".join(crowding[:5]) + (", …" if crowding[5:] else "")
        yield (
            f"{entry.label}: {count} of the {_TOP} most suspect boxes are of categories that have only {share:.0%} of "
            f"all boxes ({names}). The model may doubt them just because they are rare. To compare like with like, "
            "set Rank to single boxes on the page and choose a category."
        )
