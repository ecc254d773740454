"""What a task says about itself, beside turning samples into conversations."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from lit_mm.errors import warn
from lit_mm.runtime.components import Spec
from lit_mm.samples import Sample


@dataclass(frozen=True)
class Traits:
    """A task sets any of these as an attribute of the same name.

    class Count:
        needs = ("objects",)
        metrics = ("exact_match",)
    """

    needs: Sequence[str] = ()
    """Fields of `Sample`, of which the source must fill at least one."""
    metrics: Sequence[Spec] = ()
    """The default metrics of val and test entries."""
    augmentation: Spec = "mild"
    """The preset that `augment: true` gives."""
    augment: Spec = False
    """What `augment` is when the entry does not say."""
    framing: Spec | None = None
    """The preset that places the image when there is no augmentation. `identity` does so only under `pad_pages`."""
    may_flip: bool = True
    """False forbids mirroring."""
    template: str | None = None
    """A built-in template to use in place of the model's."""
    prompt_list: str | None = None
    """The list of the prompts file that the task's `prompts` argument gets."""
    takes_prompt: bool = True
    """False refuses an entry's `prompt`, which the task would not read."""
    usable: Callable[[Sample], bool] | None = None
    """Is false for samples that the entry is to leave out."""
    each_question: Callable[[Sample], Sequence[Sample]] | None = None
    """For a task that draws one of a sample's questions: a copy of the sample for each, which leaves no other to
    draw. Evaluation and prediction ask them all."""
    must_fit: bool = False
    """True keeps a sample that is too long from being cut, also under `truncate`."""
    batch_kind: str = "conversation"
    """The producer that makes its batches: a name in `lit_mm.batches.kinds.PRODUCERS`."""

    @property
    def reads_pages(self) -> bool:
        return self.framing == "identity"

    @property
    def finds_objects(self) -> bool:
        """Whether an answer lists the objects of some categories, with their boxes."""
        return "map" in self.metrics

    @property
    def answers_with_boxes(self) -> bool:
        return self.finds_objects or "iou_accuracy" in self.metrics


_NAMES = tuple(item.name for item in fields(Traits))


def traits_of(task: object) -> Traits:
    """The traits of a task. Of its class, those that do not depend on the task's options."""
    found = {name: getattr(task, name) for name in _NAMES if hasattr(task, name)}
    found = {name: value for name, value in found.items() if not isinstance(value, property)}
    for name in ("needs", "metrics"):
        if isinstance(found.get(name), str):  # As ("objects") is, without its comma.
            found[name] = (found[name],)
    return Traits(**found)


def warn_of_near_misses(task: object, task_name: str) -> None:
    """A trait whose name is misspelt would silently keep its default."""
    unset = [name for name in _NAMES if not hasattr(task, name)]
    for attribute in dir(task):
        if attribute.startswith("_") or attribute in _NAMES:
            continue
        for meant in difflib.get_close_matches(attribute.lower(), unset, n=1, cutoff=0.8):
            warn(f"the task {task_name} has an attribute `{attribute}`, which nothing reads. Did you mean `{meant}`?")
