"""One reader per file format."""

from lit_mm.sources.formats.box_table import BoxTable
from lit_mm.sources.formats.captions import Captions
from lit_mm.sources.formats.coco import Coco
from lit_mm.sources.formats.coco_captions import CocoCaptions
from lit_mm.sources.formats.createml import CreateMl
from lit_mm.sources.formats.cvat import Cvat
from lit_mm.sources.formats.dota import Dota
from lit_mm.sources.formats.episodes import EpisodeFile, OmniglotRuns
from lit_mm.sources.formats.fields import FieldRows
from lit_mm.sources.formats.hf import Hf
from lit_mm.sources.formats.imagefolder import ImageFolder
from lit_mm.sources.formats.kitti import Kitti
from lit_mm.sources.formats.label_studio import LabelStudio
from lit_mm.sources.formats.label_table import LabelTable
from lit_mm.sources.formats.labelme import Labelme
from lit_mm.sources.formats.layout import Layout
from lit_mm.sources.formats.llava import Llava
from lit_mm.sources.formats.ocr import Ocr
from lit_mm.sources.formats.paddleocr import PaddleOcr
from lit_mm.sources.formats.preferences import Preferences
from lit_mm.sources.formats.shikra import Shikra
from lit_mm.sources.formats.voc import Voc
from lit_mm.sources.formats.vqa import Vqa
from lit_mm.sources.formats.webdataset import WebDataset
from lit_mm.sources.formats.yolo import Yolo
from lit_mm.sources.source import Reader

FORMATS: dict[str, type[Reader]] = {
    "coco_captions": CocoCaptions,
    "llava": Llava,
    "vqa": Vqa,
    "captions": Captions,
    "preferences": Preferences,
    "coco": Coco,
    "voc": Voc,
    "yolo": Yolo,
    "dota": Dota,
    "kitti": Kitti,
    "labelme": Labelme,
    "cvat": Cvat,
    "label_studio": LabelStudio,
    "createml": CreateMl,
    "shikra": Shikra,
    "ocr": Ocr,
    "paddleocr": PaddleOcr,
    "fields": FieldRows,
    "layout": Layout,
    "episodes": EpisodeFile,
    "omniglot_runs": OmniglotRuns,
    "box_table": BoxTable,
    "label_table": LabelTable,
    "webdataset": WebDataset,
    "hf": Hf,
    "imagefolder": ImageFolder,
}
