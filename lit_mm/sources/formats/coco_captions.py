"""COCO's caption files."""

from collections.abc import Iterator, Sequence

from lit_mm.samples import ImageRef, Sample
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
        for file in files:
            with source.record(read_document(file)) as document:
                for key, image, captions, fields in annotated_images(source, file, document, _caption):
                    if captions or not document.look("annotations"):
                        yield Sample(key, (image,), captions=tuple(captions), fields=fields)
                    else:
                        source.notes["images without a caption are left out"] += 1


def _caption(record: Record, image: ImageRef) -> str:
    return as_text(record.get("caption") if record.has("caption") else record.need("caption"), "caption")
