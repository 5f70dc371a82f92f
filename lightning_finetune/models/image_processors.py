"""The Preprocess that does what a checkpoint's own processor does.

Each family of models gives its settings another meaning. So the processor is not read, but shown some pictures.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_finetune.data.image.decoding import pillow
from lightning_finetune.errors import ConfigError
from lightning_finetune.models.preprocessing import Preprocess

# From pixels as [height, width, 3] to the model's input as [3, height, width].
Process = Callable[[np.ndarray], np.ndarray]

# Pillow's numbers, and timm's names. All others become bilinear, since `nearest` has no antialiasing.
_FILTER_OF_SETTING = {1: "lanczos", 3: "bicubic", "lanczos": "lanczos", "bicubic": "bicubic"}
_WIDE, _TALL, _ODD = (600, 1200), (1200, 600), (420, 700)
# A ramp rises by so many grey levels along its side, and a little along the other, which evens out the rounding.
_RISE, _TILT, _FLOOR = 200, 23, 16
_LEVELS_OF_ROUNDING = 3


def preprocess_like(processor: Any, name: str) -> Preprocess:
    def process(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(processor(pillow().fromarray(pixels), return_tensors="pt")["pixel_values"][0].double())

    setting = getattr(processor, "data_config", {}).get("interpolation") or getattr(processor, "resample", None)
    try:
        ours = _observed(process, _FILTER_OF_SETTING.get(getattr(setting, "value", setting), "bilinear"))
        if _agrees(ours, process):
            return ours
    except (ValueError, IndexError, OverflowError, ConfigError):  # Its sizes follow the picture's, or it is not RGB.
        pass
    raise ConfigError(
        f"The processor of {name}, a {type(processor).__name__}, does more than resize to one size, crop and "
        "normalize, so the exported file could not do the same.\nSet model.name to a model that classifies pictures."
    )


def _observed(process: Process, resample: str) -> Preprocess:
    colours = (0, 0, 0), (255, 255, 255), (255, 0, 0)
    black, white, red = (process(np.full((*_ODD, 3), each, dtype=np.uint8)).mean((1, 2)) for each in colours)
    bgr = bool(abs(red - black).argmax() == 2)

    def resized(shape: tuple[int, int]) -> tuple[int, int]:
        levels = 255 * (process(_ramps(shape)) - black[:, None, None]) / (white - black)[:, None, None]
        across, down, _ = levels[::-1] if bgr else levels
        return round(_RISE / _slope(down.mean(1))), round(_RISE / _slope(across.mean(0)))

    wide, tall, crop = resized(_WIDE), resized(_TALL), process(_ramps(_ODD)).shape[1:]
    mean, std = ((each / (white - black)).round(6).tolist() for each in (-black, 1))
    return Preprocess(crop, (wide[0], tall[1]), squash=wide == tall, resample=resample, mean=mean, std=std, bgr=bgr)


def _ramps(shape: tuple[int, int]) -> np.ndarray:
    """Red rises to the right, and green and blue downwards."""
    down, across = np.meshgrid(*((np.arange(size) + 0.5) / size for size in shape), indexing="ij")
    channels = [_RISE * across + _TILT * down, _RISE * down + _TILT * across, _RISE * down]
    return (np.stack(channels, axis=-1) + _FLOOR).round().astype(np.uint8)


def _slope(values: np.ndarray) -> float:
    """Without the ends, where a filter runs out of pixels."""
    margin = min(3, len(values) // 4)
    inner = values[margin : len(values) - margin]
    return float(np.polyfit(np.arange(len(inner)), inner, 1)[0])


def _agrees(ours: Preprocess, process: Process) -> bool:
    """Libraries round the middle of an odd margin differently, so it may be off by a pixel."""
    for pixels in (_ramps(_ODD), _ramps(_TALL)):
        gaps = (ours(torch.from_numpy(pixels)[None])[0].numpy() - process(pixels)) * np.reshape(ours.std, (3, 1, 1))
        if 255 * abs(gaps).max() > _LEVELS_OF_ROUNDING + (_RISE + _TILT) / min(ours.resize):
            return False
    return True
