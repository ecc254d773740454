"""Made-up samples with which a model is tried before a run."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from lit_mm.batches.batch import Encoded
from lit_mm.batches.budget import ImageBudget
from lit_mm.batches.encoder import Encoder
from lit_mm.batches.views import ViewChooser
from lit_mm.conversation import Conversation, Picture, assistant, user
from lit_mm.errors import BadSample
from lit_mm.families.chat_format import ChatFormat
from lit_mm.samples import ImageRef, Size
from lit_mm.vision.augmentation import Augmentation


def probe(chat_format: ChatFormat, sizes: Sequence[Size], max_tiles: int, template: str | None = None) -> Encoded:
    """A question about images of noise, and its answer."""
    unchanged = Augmentation.of(None)
    views = ViewChooser(ImageBudget(chat_format.family, 2**16, max_tiles), unchanged, unchanged)
    encoder = Encoder(chat_format, views, 2**16, template)
    with tempfile.TemporaryDirectory(prefix="lit_mm_probe_") as folder:
        pictures = [_noise(Path(folder) / f"{number}.png", size) for number, size in enumerate(sizes)]
        answer = "It shows " + "some noise, " * len(sizes) + "and nothing else."
        plan = encoder.plan(Conversation(user(*pictures, "What is there?"), assistant(answer)), seed=0)
        return Encoded("probe/", "chat", plan.tokens, encoder.render(plan), [seen.tiling for seen in plan.pictures])


def mixed_probes(chat_format: ChatFormat, template: str | None = None) -> list[Encoded]:
    """With one image, and where the model takes them with none and with two."""
    samples = [probe(chat_format, [(320, 240)], 4, template)]
    for sizes in ([], [(97, 211), (61, 43)]):
        with suppress(BadSample):
            samples.append(probe(chat_format, sizes, 4, template))
    return samples


def _noise(path: Path, size: Size) -> Picture:
    pixels = np.random.default_rng(size).integers(40, 216, (*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, compress_level=1)
    return Picture(ImageRef(str(path)))
