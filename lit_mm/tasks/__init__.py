"""A task turns a sample into a conversation, and knows nothing of tokens, pixels, workers or ranks.

Any callable `(sample, rng) -> Conversation` is a task. These attributes are optional:

needs          fields of `Sample`, of which the source must fill at least one
metrics        the default metrics of val and test entries
augmentation   the preset that `augment: true` gives (default `mild`)
augment        whether it is on when the entry does not say
framing        the preset used when there is no augmentation
template       a built-in template to use in place of the model's
may_flip       False forbids mirroring
prompt_list    the list of the prompts file that its `prompts` argument gets
usable         `usable(sample)` is false for samples that the entry is to leave out
must_fit       True makes a prompt that is too long an error at set-up, and not a reason for fewer tiles

A constructor that has a parameter `stage`, `categories` or `references` is handed that value.
"""

from collections.abc import Callable

from numpy.random import Generator

from lit_mm.conversation import Conversation
from lit_mm.samples import Sample
from lit_mm.tasks.caption import Caption
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.detection import Detection
from lit_mm.tasks.extract import Extract
from lit_mm.tasks.fewshot_classification import FewshotClassification
from lit_mm.tasks.fewshot_detection import FewshotDetection
from lit_mm.tasks.layout import Layout
from lit_mm.tasks.ocr import Ocr
from lit_mm.tasks.pretrain import Pretrain
from lit_mm.tasks.referring import Rec, Reg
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
    "layout": Layout,
}
