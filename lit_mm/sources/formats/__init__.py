"""One reader per file format."""

from lit_mm.sources.formats.captions import Captions
from lit_mm.sources.formats.coco_captions import CocoCaptions
from lit_mm.sources.formats.imagefolder import ImageFolder
from lit_mm.sources.formats.llava import Llava
from lit_mm.sources.formats.vqa import Vqa
from lit_mm.sources.source import Reader

FORMATS: dict[str, type[Reader]] = {
    "coco_captions": CocoCaptions,
    "llava": Llava,
    "vqa": Vqa,
    "captions": Captions,
    "imagefolder": ImageFolder,
}
