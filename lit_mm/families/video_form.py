"""A model's own way of taking a clip: which frames, at which size, and with which text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_mm.errors import BadSample
from lit_mm.families.processors import resized_by
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.decoding import Pixels
from lit_mm.vision.geometry import Tiling, Timing


class VideoForm:
    """What `Family.video` holds. A subclass gives `text`, and `tile` or `tiling`.

    A clip is one item of a batch's `tilings`, in the order of the conversation, and is told from an image by its
    `timing`. Each of its frames is one tile. They reach `InputLayout.stack` among the tiles of images, so the layout
    takes them apart by `Tiling.count` in `image_inputs`, and `unstack` gives one array per frame.
    """

    token: str
    """The token that takes the frames' features. It may be the image token."""
    marker: str | None
    """The control token that the template writes for a video part. With None, `text` goes in as a text part."""
    tile: Size
    """The size of every frame, where it does not depend on the clip."""
    wrapped_marker: str | None = None
    """The marker with what a template writes around it, where `text` is to replace all that."""
    step = 1
    """Frames per temporal patch. Counts are multiples of it where the clip allows; else the layout repeats a frame."""
    default_frames: int | None = None
    default_fps: float | None = None
    """These two stand in when the task gives neither, for a processor that would take every frame."""
    cannot_pack: str | None = None
    """Why its clips cannot go into packed rows, where they cannot."""
    same_length = False
    """Whether the clips of a batch must have one number of frames: then that is the task's `frames` or else
    `default_frames`, a short clip repeats frames, and `fps` is refused."""

    def __init__(self, processor: Any) -> None:
        self.videos = processor.video_processor
        self.token = self.marker = str(processor.video_token)

    def tiling(self, size: Size, frames: int, max_tiles: int | None) -> Tiling:
        """One tile, which each of a clip's `frames` becomes. The caller adds the `timing`."""
        return Tiling(self.tile)

    def text(self, tiling: Tiling, timing: Timing) -> ImageText:
        """All that replaces the marker, with a count in `repeats` for each `token` in it."""
        raise NotImplementedError

    def serving(self, tokens: int) -> dict[str, object]:
        """The settings with which an exported video processor takes our frames, within so many tokens."""
        if self.default_frames and not self.default_fps:
            return {"do_sample_frames": True, "num_frames": self.default_frames, "fps": None}
        return {"do_sample_frames": True} | ({"fps": self.default_fps} if self.default_fps else {})

    def exact_frames(self, frames: Sequence[Pixels], tiling: Tiling) -> list[Pixels]:
        """The frames as the model's own processor resizes them."""
        return list(resized_by(self.videos, np.stack(frames), tiling.tile))

    def sample(self, total: int, rate: float, frames: int | None, fps: float | None) -> Timing:
        """Of a clip of `total` frames at `rate` a second: `frames` of them, or `fps` a second and at most `frames`."""
        from transformers.video_utils import VideoMetadata

        if frames is None and fps is None:
            frames, fps = self.default_frames, self.default_fps
        clip = VideoMetadata(total_num_frames=total, fps=rate, duration=total / rate)
        indexes: Sequence[int]
        try:
            if self.same_length and frames is not None and total < frames:
                indexes = [number * total // frames for number in range(frames)]
            elif total <= self.step:
                indexes = range(total)
            elif frames is None:
                indexes = self.by_rate(clip, fps)
            elif fps is None or len(indexes := self.by_rate(clip, fps)) > frames:
                indexes = self.by_count(clip, max(1, min(frames, total) // self.step) * self.step)
        except ValueError as error:
            raise BadSample(f"the model's processor cannot sample a clip of {total} frames: {error}") from None
        return Timing(tuple(map(int, indexes)), total, rate)

    def by_rate(self, clip: Any, fps: float | None) -> Sequence[int]:
        """The processor's choice from a transformers `VideoMetadata`. None stands for its own rate."""
        return list(self.videos.sample_frames(clip, fps=fps and min(fps, clip.fps)))

    def by_count(self, clip: Any, frames: int) -> Sequence[int]:
        """`frames` is a multiple of `step`, and no more than the clip has."""
        return list(self.videos.sample_frames(clip, num_frames=frames))[:frames]
