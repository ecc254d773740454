"""Talk to a checkpoint."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from lit_mm.batches.batch import Collator, Encoded
from lit_mm.batches.encoder import LONGEST_EVALUATED, Encoder
from lit_mm.batches.views import ViewChooser
from lit_mm.conversation import Boxes, Conversation, Part, Picture, Points, Turn, Verbatim, assistant, user
from lit_mm.errors import ConfigError, check_choice
from lit_mm.models.generation import generated
from lit_mm.pipeline.entry import check_generation
from lit_mm.results import Prediction, Target
from lit_mm.samples import Box, ImageRef, Object
from lit_mm.sources import storage
from lit_mm.sources.headers import pages_of
from lit_mm.sources.images import PAGE_MARK
from lit_mm.tasks import TASKS
from lit_mm.tasks.traits import traits_of
from lit_mm.training.checkpoint.restoring import restore
from lit_mm.training.export.processor import budget_of, is_shown_whole, new_tokens_of, template_of
from lit_mm.vision.augmentation import Augmentation
from lit_mm.vision.decoding import some_deep_values
from lit_mm.vision.deep import levels_of, nearest
from lit_mm.vision.drawing import marked, upright

_RED = (255, 0, 0)


class ChatSession:
    """Ask a checkpoint about images. Prompts go through the encoder that training used, so they cannot drift from
    it.

    session = ChatSession("runs/mine/checkpoints/last.ckpt")
    print(session.ask("What is this?", "photo.jpg").text)
    """

    def __init__(
        self,
        checkpoint: str | Path,
        *,
        task: str | None = None,
        device: str | None = None,
        trust: bool = False,
        base: str | Sequence[str] = (),
    ) -> None:
        """Load the checkpoint.

        Args:
            task: Ask as the train entries with this task, or the one with this name, were asked: with their template,
                image size and framing. By default all train entries count, and where they differ, the run's settings.
            device: Where the model runs, such as `cpu`.
            trust: Import the classes outside lit_mm that the checkpoint names.
            base: Where the checkpoint's base is now, if it has moved: one model, or a composed model's two.
        """
        restored = restore(checkpoint, trust, [base] if isinstance(base, str) else base)
        check_choice("task or train entry", task or "chat", {*TASKS, *restored.lessons})
        traits, data = traits_of(TASKS.get(task or "chat", TASKS["chat"])), restored.data
        self._chat_format = restored.chat_format
        self._model = restored.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        taught = list(restored.lessons.values())
        named = [restored.lessons[task]] if task and task in restored.lessons else []
        lessons = named or [lesson for lesson in taught if lesson.task == (task or "chat")] or taught
        keeps_shape = bool(lessons) and all(lesson.framing == "identity" for lesson in lessons)
        framing = Augmentation.of("identity" if keeps_shape or (traits.reads_pages and data["pad_pages"]) else None)
        budget = budget_of(self._chat_format.family, lessons, data)
        shows_all = "objects" in traits.needs or traits.reads_pages or all(map(is_shown_whole, lessons))
        views = ViewChooser(budget, framing, framing, may_crop=not shows_all)
        max_length, exact_pixels = max(data["max_length"] or 0, LONGEST_EVALUATED), data["exact_pixels"] is not False
        self._encoder = Encoder(self._chat_format, views, max_length, template_of(lessons), exact_pixels)
        self._max_new_tokens = new_tokens_of(lessons)
        self._levels = [(lesson.levels[0], lesson.levels[1]) for lesson in taught if lesson.levels]
        self._turns: list[Turn] = []
        self._image: ImageRef | None = None

    def reset(self) -> None:
        """Forget the turns so far, and start a new conversation."""
        self._turns, self._image = [], None

    def ask(
        self,
        text: str,
        image: str | os.PathLike[str] | None = None,
        *,
        boxes: Sequence[Box] = (),
        points: Sequence[tuple[float, float]] = (),
        max_new_tokens: int | None = None,
        generation: Mapping[str, object] | None = None,
    ) -> Prediction:
        """Each `<box>` and `<point>` in the text takes the next one given. All are in pixels of the latest image.

        `generation` says how to decode, as an entry's does. The default is greedy. `max_new_tokens` is by default
        enough for the longest answer of training, and at least 256.
        """
        check_generation(generation or {})
        if (text.count("<box>"), text.count("<point>")) != (len(boxes), len(points)):
            raise ConfigError(
                f"the text must hold a <box> for each of the {len(boxes)} boxes, and a <point> for each of the "
                f"{len(points)} points."
            )
        shown = [] if image is None else self._pages(image)
        if len(shown) > 1 and (boxes or points):
            raise ConfigError(f"boxes and points are for one page. Name it, as in {image}#page=1.")
        regions: dict[str, Iterator[Part]] = {
            "<box>": (Boxes((Object("", box),)) for box in boxes),
            "<point>": (Points((point,)) for point in points),
        }
        parts: list[Part] = list(map(Picture, shown))
        parts += [next(regions[piece]) if piece in regions else piece for piece in re.split("(<box>|<point>)", text)]
        conversation = Conversation(*self._turns, user(*parts), assistant("?"))
        chat_format, template = self._chat_format, self._encoder.template
        plan = self._encoder.plan(conversation, 0)
        sample = Encoded(
            "chat/", "chat", plan.tokens, self._encoder.render(plan), [framed.tiling for framed in plan.pictures]
        )
        inputs = Collator.of(chat_format)([[sample]]).to(self._model.device).generation_inputs(self._model.dtype)
        stops = {"eos_token_id": chat_format.stop_ids(template), "pad_token_id": chat_format.pad_id}
        limit = max_new_tokens or self._max_new_tokens
        ids = generated(self._model, **inputs, **stops, max_new_tokens=limit, **(generation or {}))
        target = plan.with_frame(Target("", template=template))
        answer = chat_format.read(ids[0, plan.tokens.answer_start :].tolist(), target)
        said = answer.text.replace(chat_format.family.image_token, "").strip() or "..."
        self._turns = [*conversation.turns[:-1], assistant(Verbatim(said))]
        self._image = shown[-1] if shown else self._image
        return answer

    def _pages(self, name: str | os.PathLike[str]) -> list[ImageRef]:
        path = storage.normalise(name)
        image = ImageRef(path.partition(PAGE_MARK)[0], path)
        own = some_deep_values(image) if len(self._levels) > 1 else None
        return pages_of(replace(image, levels=nearest(self._levels, None if own is None else levels_of([own]))))

    def draw(self, answer: Prediction) -> Image.Image:
        """The latest image, with the answer's boxes and points on it."""
        if self._image is None:
            raise ConfigError("there is no image to draw on.")
        return marked(upright(self._image), answer.objects, answer.points, _RED)
