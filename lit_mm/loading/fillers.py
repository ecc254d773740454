"""Samples that belong to no dataset, and keep the ranks of a distributed run in step."""

import numpy as np

from lit_mm.batching import Encoded
from lit_mm.encoding.language import Language
from lit_mm.text.masking import Tokens


def stand_in(language: Language, supervised: bool = False) -> Encoded:
    """A white image with its tokens, and one token after them. Idefics3 would drop an image that normalises to 0.

    It makes the vision tower run on a rank that drew only text. With `supervised`, its last token carries a loss,
    so that a filler batch gives a finite one.
    """
    tiling = language.family.tiling((1, 1), 1)
    count = sum(language.family.image_text(tiling).repeats)
    ids = np.array([language.image_id] * count + [language.pad_id], np.int64)
    mask = np.arange(len(ids)) == (len(ids) - 1 if supervised else -1)
    tile = np.full((tiling.tile[1], tiling.tile[0], 3), 255, np.uint8)
    return Encoded("", "", Tokens(ids, mask, len(ids) - 1), [tile], [tiling])
