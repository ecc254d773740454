"""The frames of a conversation's clips: as images of their own, or as the model's video form samples them."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lit_mm.batches.budget import ImageBudget
from lit_mm.conversation import Clip, Conversation, Part, Picture, Turn
from lit_mm.errors import ConfigError, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import LARGE_IMAGES, Family
from lit_mm.families.processors import layout_values
from lit_mm.families.video_form import VideoForm
from lit_mm.samples import ImageRef, Size
from lit_mm.sources.video import Footage, frames_of
from lit_mm.vision.geometry import Tiling, Timing

_FRAMES, _MOST_FRAMES = 8, 64
"""Of a clip that goes in as images: how many by default, and how many at most when only `fps` is given."""
_ASSUMED_RATE = 24
"""What transformers takes for frames that come without a rate."""


def form_of(family: Family) -> VideoForm:
    if family.video is None:
        raise ConfigError("this model has no video form of its own that lit_mm knows. Set video=frames.")
    return family.video


def is_native(family: Family, video: str | None) -> bool:
    """Whether clips go in in the model's own form, given the option `video`."""
    return video == "native" or (video is None and family.video is not None)


def check_native(chat_format: ChatFormat, fps: float | None, packing: bool) -> None:
    form = form_of(chat_format.family)
    if packing and form.cannot_pack:
        raise ConfigError(f"this model's clips cannot be packed: {form.cannot_pack} Or set packing=false.")
    if form.token not in chat_format.vocabulary.controls:
        raise ConfigError(f"the tokenizer lacks the video token {form.token}. Set video=frames.")
    layout = chat_format.family.layout
    if not np.allclose(layout_values(form.videos), (layout.mean, layout.std)):
        raise ConfigError("the processor normalises videos and images differently. Set video=frames.")
    if form.same_length and fps is not None:
        raise ConfigError("this model needs the same number of frames from each clip. Set `frames`, and not `fps`.")


def whole_pictures(turns: Sequence[Turn]) -> int:
    """How many images and clips share the budget. A crop of one object has a size of its own."""
    return sum(isinstance(part, Picture) and part.crop is None for turn in turns for part in turn.parts)


def sampled(clip: Clip, budget: ImageBudget, sharing: int) -> tuple[Timing, list[ImageRef]]:
    """The frames that the model's own form takes. Unless `frames` is given, no more than fit at their smallest."""
    form, footage, frames = form_of(budget.family), Footage.of(clip.video, timed=clip.fps is not None), clip.frames
    if footage.rate is None:
        # Such frames have mostly been sampled already, so a rate that is a guess must not thin them out.
        frames = frames or form.default_frames or footage.total
        warn(f"a folder of frames has no `fps` in its record, so the model is told {_ASSUMED_RATE} a second.")
    sample = partial(form.sample, footage.total, footage.rate or _ASSUMED_RATE)
    timing = sample(frames, clip.fps)
    if clip.frames is None and not form.same_length:
        count = len(timing.indexes)
        smallest = replace(form.tiling(LARGE_IMAGES[0], count, budget.cap(math.inf)), timing=timing)
        if (most := budget.most_frames(sharing, budget.family.tokens_of(smallest) / count)) < count:
            timing = sample(most, None)
    return timing, footage.frames(timing.indexes)


def frame_tiling(budget: ImageBudget, size: Size, sharing: float) -> Tiling:
    """Of a frame that goes in as an image: one tile, or less in a family that has less."""
    cap = budget.cap(sharing)
    return budget.family.tiling(size, cap) if cap and cap < 1 else budget.family.frame_tiling(size)


def as_images(conversation: Conversation, budget: ImageBudget) -> Conversation:
    """With a picture of its own for each frame of each clip."""
    if not any(isinstance(part, Picture) and part.clip for turn in conversation.turns for part in turn.parts):
        return conversation
    smallest = budget.family.tokens_of(frame_tiling(budget, LARGE_IMAGES[0], math.inf))
    most = budget.most_frames(whole_pictures(conversation.turns), smallest)

    def frames(part: Part) -> Sequence[Part]:
        if not isinstance(part, Picture) or (clip := part.clip) is None:
            return [part]
        count = clip.frames or min(most, _FRAMES if clip.fps is None else _MOST_FRAMES)
        return [Picture(frame, in_video=True) for frame in frames_of(clip.video, count, clip.fps)]

    return with_parts_replaced(conversation, frames)


def with_parts_replaced(conversation: Conversation, change: Callable[[Part], Iterable[Part]]) -> Conversation:
    changed = copy.copy(conversation)
    vars(changed)["turns"] = tuple(
        replace(turn, parts=tuple(new for part in turn.parts for new in change(part))) for turn in conversation.turns
    )
    return changed
