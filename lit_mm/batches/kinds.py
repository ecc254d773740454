"""The producer of each kind of batch. A task names its kind in the trait `batch_kind`."""

from typing import Any

from lit_mm.batches.boxes import BoxProducer
from lit_mm.batches.captions import CaptionProducer
from lit_mm.batches.conversation import ConversationProducer
from lit_mm.batches.episodes.producer import EpisodeProducer
from lit_mm.batches.layout import LayoutProducer
from lit_mm.batches.pairs.producer import PairProducer
from lit_mm.batches.producer import Producer

PRODUCERS: dict[str, type[Producer[Any, Any, Any]]] = {
    "boxes": BoxProducer,
    "captions": CaptionProducer,
    "conversation": ConversationProducer,
    "episode": EpisodeProducer,
    "layout": LayoutProducer,
    "preference": PairProducer,
}
