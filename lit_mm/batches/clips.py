"""The frames of a conversation's clips: as images of their own, or as the model's video form samples them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lit_mm.conversation import Clip, Conversation, Part, Picture, Turn
from lit_mm.errors import ConfigError, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import Family
from lit_mm.families.processors import layout_values
from lit_mm.families.video_form import VideoForm
from lit_mm.samples import ImageRef
from lit_mm.sources.video import Footage, frames_of
from lit_mm.vision.geometry import Timing

_FRAMES, _MOST_FRAMES = 8, 64
"""Of a clip that goes in as images: how many by default, and how many at most when only `fps` is given."""
_ASSUMED_RATE = 24
"""What transformers takes for frames that come without a rate."""


def form_of(family: Family) -> VideoForm:
    if family.video is None:
        raise ConfigError("this model has no video form of its own that lit_mm knows. Set video=frames.")
    return family.video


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


def sampled(clip: Clip, form: VideoForm) -> tuple[Timing, list[ImageRef]]:
    footage, frames = Footage.of(clip.video, timed=clip.fps is not None), clip.frames
    if footage.rate is None:
        # Such frames have mostly been sampled already, so a rate that is a guess must not thin them out.
        frames = frames or form.default_frames or footage.total
        warn(f"a folder of frames has no `fps` in its record, so the model is told {_ASSUMED_RATE} a second.")
    timing = form.sample(footage.total, footage.rate or _ASSUMED_RATE, frames, clip.fps)
    return timing, footage.frames(timing.indexes)


def as_images(conversation: Conversation) -> Conversation:
    """With a picture of its own for each frame of each clip."""
    if not any(isinstance(part, Picture) and part.clip for turn in conversation.turns for part in turn.parts):
        return conversation
    changed = copy.copy(conversation)
    vars(changed)["turns"] = _with_clips(conversation.turns, _frames)
    return changed


def with_frames(turns: Sequence[Turn], counts: dict[Clip, int], most: int) -> tuple[Turn, ...]:
    """With `most` frames from each clip that has more. `counts` is how many each has."""

    def capped(picture: Picture, clip: Clip) -> list[Picture]:
        return [replace(picture, clip=replace(clip, frames=most, fps=None)) if counts[clip] > most else picture]

    return _with_clips(turns, capped)


def _frames(picture: Picture, clip: Clip) -> list[Picture]:
    count = clip.frames or (_FRAMES if clip.fps is None else _MOST_FRAMES)
    return [Picture(frame, in_video=True) for frame in frames_of(clip.video, count, clip.fps)]


def _with_clips(turns: Sequence[Turn], change: Callable[[Picture, Clip], list[Picture]]) -> tuple[Turn, ...]:
    """A turn that does not change stays the same object."""

    def changed(turn: Turn) -> Turn:
        parts: list[Part] = []
        for part in turn.parts:
            parts += change(part, part.clip) if isinstance(part, Picture) and part.clip else [part]
        return turn if tuple(parts) == turn.parts else replace(turn, parts=tuple(parts))

    return tuple(map(changed, turns))
