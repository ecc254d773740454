"""A task turns a sample into a conversation, and knows nothing of tokens, pixels, workers or ranks.

Any callable `(sample, rng) -> Conversation` is a task. Its optional attributes are the fields of `traits.Traits`.
A constructor that has a parameter `stage`, `categories`, `classes` or `references` is handed that value.
"""

from collections.abc import Callable

from numpy.random import Generator

from lit_mm.conversation import Conversation
from lit_mm.samples import Sample
from lit_mm.tasks.boxes import Boxes
from lit_mm.tasks.caption import Caption
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.contrastive import Contrastive
from lit_mm.tasks.detection import Detection
from lit_mm.tasks.extract import Extract
from lit_mm.tasks.fewshot_classification import FewshotClassification
from lit_mm.tasks.fewshot_detection import FewshotDetection
from lit_mm.tasks.layout import Layout
from lit_mm.tasks.ocr import Ocr
from lit_mm.tasks.preference import Preference
from lit_mm.tasks.pretrain import Pretrain
from lit_mm.tasks.referring import Rec, Reg
from lit_mm.tasks.tensor_episodes import TensorEpisodes
from lit_mm.tasks.vqa import Vqa

Task = Callable[[Sample, Generator], Conversation]
TASKS: dict[str, type] = {
    "caption": Caption,
    "pretrain": Pretrain,
    "chat": Chat,
    "vqa": Vqa,
    "ocr": Ocr,
    "extract": Extract,
    "detection": Detection,
    "rec": Rec,
    "reg": Reg,
    "fewshot_detection": FewshotDetection,
    "fewshot_classification": FewshotClassification,
    "boxes": Boxes,
    "contrastive": Contrastive,
    "layout": Layout,
    "episodes": TensorEpisodes,
    "preference": Preference,
}
