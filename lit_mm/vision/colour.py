"""Apply photometric steps. The common ones keep torchvision's draws and meaning, and get OpenCV's quicker kernels."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from torchvision.transforms import v2

from lit_mm.errors import ConfigError
from lit_mm.vision.decoding import Pixels

_LUMA = np.array([0.2989, 0.587, 0.114])
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _jitter(step: Any, pixels: Pixels) -> Any:
    drawn = step.make_params([])
    for change in drawn["fn_idx"].tolist():
        if change == 0 and (factor := drawn["brightness_factor"]) is not None:
            pixels = _linear(pixels, factor, 0)
        elif change == 1 and (factor := drawn["contrast_factor"]) is not None:
            pixels = _linear(pixels, factor, (1 - factor) * float(_LUMA @ cv2.mean(pixels)[:3]))
    return pixels


def _linear(pixels: Pixels, gain: float, offset: float) -> Any:
    return cv2.addWeighted(pixels, gain, pixels, 0, offset - 0.499)  # OpenCV rounds, and torchvision cuts off.


def _grey(step: Any, pixels: Pixels) -> Any:
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _sharpen(step: Any, pixels: Pixels) -> Any:
    kernel = (1 - step.sharpness_factor) * _SMOOTH
    kernel[1, 1] += step.sharpness_factor
    changed = cv2.filter2D(pixels, -1, kernel)
    changed[[0, -1]], changed[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return changed


_BY_CHANCE: dict[type, Callable[[Any, Pixels], Any]] = {
    v2.RandomGrayscale: _grey,
    v2.RandomInvert: lambda step, pixels: np.invert(pixels),
    v2.RandomAdjustSharpness: _sharpen,
}


def apply_step(step: Callable[[torch.Tensor], torch.Tensor], pixels: Pixels) -> Pixels:
    own: Any = step
    if type(step) in _BY_CHANCE:
        return pixels if torch.rand(1) >= own.p else _BY_CHANCE[type(step)](step, np.ascontiguousarray(pixels))
    if type(step) is v2.ColorJitter and own.saturation is None and own.hue is None:
        return _jitter(step, np.ascontiguousarray(pixels))
    image = torch.from_numpy(pixels).permute(2, 0, 1).contiguous()
    changed = step(image)
    if changed.shape != image.shape or changed.dtype != image.dtype:
        raise ConfigError("a photometric step changed the image's shape or type; it must return uint8 of one size.")
    return np.asarray(cv2.merge(list(changed.contiguous().numpy())), np.uint8)
