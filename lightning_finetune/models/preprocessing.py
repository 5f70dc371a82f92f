"""The layer that takes raw pixels into a model, so that no client has to resize, crop or normalize."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.data.image.framing import Framing
from lightning_finetune.errors import ConfigError

_FILTERS = ("bilinear", "bicubic", "lanczos")


class Preprocess(nn.Module):
    """From uint8 RGB pixels of any size, as [batch, height, width, 3], to normalized ones as [batch, 3, *crop].

    It computes what Pillow's `resize` does, with its antialiasing, and then keeps the middle.

    Args:
        crop: The size that the model takes: a number, or (height, width).
        resize: The size that a picture must cover, with its shape kept. By default that of `crop`.
        squash: Whether it is brought to just that size instead, whatever its shape.
        resample: "bilinear", "bicubic" or "lanczos".
        mean, std: For each channel, of values from 0 to 1. By default those of ImageNet.
        bgr: Whether the model takes blue first. `mean` and `std` are in the model's order.
    """

    def __init__(
        self,
        crop: int | Sequence[int],
        resize: int | Sequence[int] | None = None,
        *,
        squash: bool = False,
        resample: str = "bilinear",
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.crop, self.resize = _pair(crop), _pair(crop if resize is None else resize)
        if not all(0 < kept <= whole for kept, whole in zip(self.crop, self.resize, strict=True)):
            raise ConfigError(f"Preprocess: crop {self.crop} must be above 0, and no larger than resize {self.resize}.")
        if resample not in _FILTERS:
            raise ConfigError(f"Preprocess: resample must be one of {', '.join(_FILTERS)}, not {resample!r}.")
        if not (len(mean) == len(std) == 3 and all(std)):
            raise ConfigError("Preprocess: mean and std take three numbers each, and no std may be 0.")
        self.squash, self.resample, self.bgr = squash, resample, bgr
        self.mean, self.std = list(map(float, mean)), list(map(float, std))

    def framing(self) -> Framing:
        return Framing(self.crop, self.resize, self.squash, self.resample)

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("crop", "resize", "squash", "resample", "mean", "std", "bgr")}

    def forward(self, pixels: Tensor) -> Tensor:
        # Runtimes and their versions differ in their own resizing. Two products of matrices mean the same in all.
        rows, columns = _places(pixels[0, :, 0, 0]), _places(pixels[0, 0, :, 0])
        down = self._weights(rows, columns, self.resize[0], self.resize[1], self.crop[0])
        across = self._weights(columns, rows, self.resize[1], self.resize[0], self.crop[1])
        values = (down @ pixels.flatten(2).float()).reshape(pixels.size(0), self.crop[0], -1, 3)
        values = (values.permute(0, 3, 1, 2) @ across.t()).float().clamp(0, 255)
        channels = [values[:, 2 - at if self.bgr else at] for at in range(3)]
        return torch.stack([(channels[at] / 255 - self.mean[at]) / self.std[at] for at in range(3)], dim=1)

    def _weights(self, places: Tensor, other_places: Tensor, size: int, other_size: int, crop: int) -> Tensor:
        """[crop, length]: the share of each pixel along one side in each that is kept. Sizes stay tensors."""
        length, other_length = places[-1:] + 1, other_places[-1:] + 1
        resized = torch.full_like(length, size)
        if not self.squash:
            resized = torch.maximum(resized, torch.div(length * other_size, other_length, rounding_mode="trunc"))
        first = torch.div(resized - crop, 2, rounding_mode="trunc")
        scale = length.float() / resized.float()
        centers = ((torch.arange(crop, device=places.device) + first).float() + 0.5) * scale
        weights = self._filter((places.float() + 0.5 - centers[:, None]).abs() / scale.clamp(min=1))
        return weights / weights.sum(1, keepdim=True)

    def _filter(self, distance: Tensor) -> Tensor:
        if self.resample == "bilinear":
            return (1 - distance).clamp(min=0)
        if self.resample == "bicubic":
            x = distance.clamp(max=2)
            return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
        angle = distance.clamp(1e-4, 3.0) * math.pi
        return 3 * angle.sin() * (angle / 3).sin() / (angle * angle) * (distance < 3)


def _places(line: Tensor) -> Tensor:
    return torch.arange(line.size(0), device=line.device)


def _pair(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)
