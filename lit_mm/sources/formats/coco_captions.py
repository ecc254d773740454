"""COCO's caption files."""

from collections.abc import Iterator, Sequence
from functools import partial

from lit_mm.samples import ImageRef, Sample
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats.coco import annotated_images, coco_kind
from lit_mm.sources.parsing.jsonfiles import read_document
from lit_mm.sources.parsing.records import Record, as_text
from lit_mm.sources.source import Reader, Source


class CocoCaptions(Reader):
    """One sample per image, with all its captions."""

    task = "caption"
    provides = ("captions",)

    def recognise(self, source: Source) -> list[str]:
        return [file for file in source.record_files if coco_kind(file) == "caption"]

    def read(self, source: Source, files: Sequence[str]) -> Iterator[Sample]:
        caption = partial(_caption, source)
        for file in files:
            with source.record(read_document(file)) as document:
                for key, image, captions, fields in annotated_images(source, file, document, caption):
                    if captions or not document.look("annotations"):
                        yield Sample(key, (image,), captions=tuple(captions), fields=fields)
                    else:
                        source.notes["images without a caption are left out"] += 1


def _caption(source: Source, record: Record, image: ImageRef) -> str | None:
    """None if `where` names fields of the captions, as FOIL's `foil`, and does not keep this one."""
    if any(map(record.has, source.conditions.wanted)) and not source.conditions.keep_record(record):
        use_whole(record.values)
        return None
    return as_text(record.get("caption") if record.has("caption") else record.need("caption"), "caption")
