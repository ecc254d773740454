"""The size at which a Qwen model sees an image or a clip: near its own, in whole tokens, and within limits."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from lit_mm.errors import BadSample
from lit_mm.families.processors import side_of
from lit_mm.families.video_form import VideoForm
from lit_mm.samples import Size
from lit_mm.text.masking import ImageText
from lit_mm.vision.geometry import Tiling, Timing

_TOKENS_PER_TILE = 256
"""These models have no tiles, so `max_tiles` counts this many tokens as one."""
_FEWEST_TOKENS = 16
"""Of an image, or of two frames, that share a budget with many others. Qwen's own fine-tuning code has this floor."""
_FPS = 2
"""The rate of Qwen's own tools, for a processor that states none."""
_LEAST_MARGIN = 1.05
"""Under `cap_pixels_per_frame`, a frame may always have this many times the fewest pixels."""
_FILLED = 0.9
"""Under `cap_pixels_per_frame`, the share of `max_video_tokens` that Qwen2-VL's frames take."""


class Sizing(NamedTuple):
    unit: int
    """The side of the square of pixels that becomes one token."""
    least: int
    most: int
    """The limits on the number of pixels."""

    @classmethod
    def of(cls, processor: Any) -> "Sizing":
        """Of an image processor or a video processor."""
        least, most = (side_of(processor.size, name) or 0 for name in ("shortest_edge", "longest_edge"))
        return cls(processor.patch_size * processor.merge_size, least, most)

    def tokens(self, tiling: Tiling) -> int:
        return math.prod(tiling.tile) // self.unit**2

    def cap_within(self, tokens: float, max_tiles: int | None) -> int | None:
        """The cap may be a fraction of a tile, which these models' tilings take as they do a whole number."""
        if tokens * self.unit**2 >= self._limits(max_tiles)[1]:
            return max_tiles
        return cast(int, max(tokens, _FEWEST_TOKENS) / _TOKENS_PER_TILE)

    def tiling(self, size: Size, max_tiles: int | None) -> Tiling:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        return self._fitted(smart_resize, size, max_tiles)

    def shared_tiling(self, size: Size, max_tiles: int | None, frames: int, step: int) -> Tiling:
        """Of each of `frames` that share the limits. `max_tiles` still holds for each."""
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        resize = partial(smart_resize, num_frames=frames, temporal_factor=step)
        return self._fitted(resize, size, max_tiles and max_tiles * frames)

    def serving(self, processor: Any, max_tiles: int | None) -> dict[str, object]:
        least, most = self._limits(max_tiles)
        # Where transformers keeps the older names too, they overrule `size`.
        older = {"min_pixels": least, "max_pixels": most}
        settings = {name: value for name, value in older.items() if getattr(processor, name, None)}
        return {**settings, "size": {"shortest_edge": least, "longest_edge": most}}

    @property
    def _per_tile(self) -> int:
        return _TOKENS_PER_TILE * self.unit**2

    def _limits(self, max_tiles: int | None) -> tuple[int, int]:
        most = min(self.most, round(max_tiles * self._per_tile)) if max_tiles else self.most
        return min(self.least, most), most

    def _fitted(self, resize: Callable[..., tuple[int, int]], size: Size, max_tiles: int | None) -> Tiling:
        least, most = self._limits(max_tiles)
        try:
            height, width = resize(height=size[1], width=size[0], factor=self.unit, min_pixels=least, max_pixels=most)
        except ValueError as error:
            raise BadSample(f"the model takes no {size[0]}×{size[1]} image: {error}.") from None
        return Tiling((width, height), worth=math.ceil(width * height / self._per_tile))


class QwenVideo(VideoForm):
    """A clip has one set of tokens for every two frames. Frames are chosen in the same way in every generation."""

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.step, self.sizing = self.videos.temporal_patch_size, Sizing.of(self.videos)
        self.default_frames = self.videos.num_frames
        self.default_fps = None if self.default_frames else self.videos.fps or _FPS
        self.capped = bool(getattr(self.videos, "cap_pixels_per_frame", False))
        self.videos = copy.copy(self.videos)
        self.videos.num_frames = None  # It would overrule the task's `fps`.

    def serving(self, tokens: int) -> dict[str, object]:
        most_frames = max(1, tokens // _FEWEST_TOKENS) * self.step
        return super().serving(tokens) | {"max_frames": min(self.videos.max_frames, most_frames)}

    def by_rate(self, clip: Any, fps: float | None) -> Sequence[int]:
        """The processor steps through the clip in floats, and may land on its end."""
        return [index for index in map(int, super().by_rate(clip, fps)) if index < clip.total_num_frames]


class Qwen2Video(QwenVideo):
    """One run of video tokens. The processor's limits on pixels hold for each frame."""

    def __init__(self, processor: Any) -> None:
        import transformers

        super().__init__(processor)
        if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
            self.cannot_pack = "before 5.27, transformers gives them other positions than lit_mm does. Upgrade it."

    def tiling(self, size: Size, frames: int, max_tiles: int | None) -> Tiling:
        most = self.sizing.most
        if self.capped:
            of_clip = int(self.videos.max_video_tokens * self.sizing.unit**2 * _FILLED)
            most = max(min(most, of_clip * self.step // frames), int(self.sizing.least * _LEAST_MARGIN))
        return self.sizing._replace(most=most).tiling(size, max_tiles)

    def serving(self, tokens: int) -> dict[str, object]:
        least = min(self.sizing.least, int(_FEWEST_TOKENS * self.sizing.unit**2 / _LEAST_MARGIN))
        size = {"shortest_edge": least, "longest_edge": self.sizing.most}
        cap = {"cap_pixels_per_frame": True, "max_video_tokens": math.ceil(tokens / _FILLED)}
        return super().serving(tokens) | cap | {"size": size}

    def text(self, tiling: Tiling, timing: Timing) -> ImageText:
        return ImageText(self.token, (math.ceil(tiling.count / self.step) * self.sizing.tokens(tiling),))


class Qwen3Video(QwenVideo):
    """A time stamp before every two frames. The processor's limits on pixels hold for the whole clip."""

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.wrapped_marker = f"{processor.vision_start_token}{self.token}{processor.vision_end_token}"

    def tiling(self, size: Size, frames: int, max_tiles: int | None) -> Tiling:
        frames, most = max(frames, self.step), self.sizing.most
        if self.capped:
            of_frame = min(self.videos.max_video_tokens * self.sizing.unit**2, most // frames)
            most = frames * max(of_frame, int(self.sizing.least * _LEAST_MARGIN))
        return self.sizing._replace(most=most).shared_tiling(size, max_tiles, frames, self.step)

    def serving(self, tokens: int) -> dict[str, object]:
        most = min(self.sizing.most, tokens * self.step * self.sizing.unit**2)
        return super().serving(tokens) | {"size": {"shortest_edge": min(self.sizing.least, most), "longest_edge": most}}

    def text(self, tiling: Tiling, timing: Timing) -> ImageText:
        times = timing.times
        groups = [times[start : start + self.step] for start in range(0, len(times), self.step)]
        text = "".join(f"<{(group[0] + group[-1]) / 2:.1f} seconds>{self.wrapped_marker}" for group in groups)
        return ImageText(text, (self.sizing.tokens(tiling),) * len(groups))
