"""A task turns a sample into a conversation, and knows nothing of tokens, pixels, workers or ranks.

Any callable `(sample, rng) -> Conversation` is a task. These attributes are optional:

needs          fields of `Sample`, of which the source must fill at least one
metrics        the default metrics of val and test entries
augmentation   the preset that `augment: true` gives (default `mild`)
augment        whether it is on when the entry does not say
framing        the preset used when there is no augmentation
template       a built-in template to use in place of the model's
may_flip       False forbids mirroring
prompt_lists   for each constructor argument that takes prompts, its list in the prompts file

A constructor that has a parameter `stage`, `categories` or `references` is handed that value.
"""

from collections.abc import Callable

from numpy.random import Generator

from lit_mm.conversation import Conversation
from lit_mm.samples import Sample
from lit_mm.tasks.caption import Caption
from lit_mm.tasks.chat import Chat
from lit_mm.tasks.pretrain import Pretrain
from lit_mm.tasks.vqa import Vqa

Task = Callable[[Sample, Generator], Conversation]
TASKS: dict[str, Callable[..., Task]] = {"caption": Caption, "pretrain": Pretrain, "chat": Chat, "vqa": Vqa}
