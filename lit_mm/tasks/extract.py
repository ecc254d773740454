"""Give a document's fields as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from numpy.random import Generator

from lit_mm.conversation import Conversation, assistant, user
from lit_mm.runtime.seeding import pick
from lit_mm.runtime.validation import Text, checked
from lit_mm.samples import Sample
from lit_mm.tasks.ocr import Reading, pages_in_view
from lit_mm.tasks.prompts import default_prompts


@dataclass
@checked
class Extract(Reading):
    """Answer with the fields of a document, such as a receipt's date and total, as JSON."""

    prompts: Sequence[str] = default_prompts()["extract"]
    schema: Text | Mapping[str, object] | None = None
    """A JSON schema, or its file, to which a run's generated answers are held. It needs the extra `schema`."""

    needs: ClassVar = ("document",)
    metrics: ClassVar = ("field_f1",)
    prompt_list: ClassVar = "extract"

    def __call__(self, sample: Sample, rng: Generator) -> Conversation:
        pages = pages_in_view(sample, sample.words, sample.hidden)
        return Conversation(user(*pages, pick(rng, self.prompts)), assistant(sample.document or ""))
