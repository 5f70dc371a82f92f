"""Pictures of any size as one batch for training.

The model resizes and crops by itself. So a picture is brought to the very size that the model resizes to, which the
model then only has to crop.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_finetune.data.image.decoding import decode_again, pillow

# A JPEG is decoded at this many times the size that is needed, where its own coarse reduction no longer shows.
_RESERVE = 2
_LEAST_AREA, _MOST_STRETCH = 0.5, 4 / 3


@dataclass(frozen=True)
class Framing:
    """Sizes are (height, width). A picture is resized to cover `resize`, or squashed to it. Its middle is kept."""

    crop: tuple[int, int]
    resize: tuple[int, int]
    squash: bool
    resample: str

    def framed(self, place: str) -> np.ndarray:
        image, *full = decode_again(place, _RESERVE * max(self.resize))
        starts, ends = [], []
        for length, resized, size, crop in zip(
            image.size, self._resized(*full), self.resize[::-1], self.crop[::-1], strict=True
        ):
            first = (resized - crop) // 2 - (size - crop) // 2
            starts.append(first * length / resized)
            ends.append((first + size) * length / resized)
        return self._part(image, (*starts, *ends), self.resize)

    def augmented(self, place: str, kinds: Collection[str], random: np.random.Generator) -> np.ndarray:
        is_flipped = random.random() < 0.5 and "flip" in kinds
        pixels = self._random_part(place, random) if "crop" in kinds else self.framed(place)
        return pixels[:, ::-1] if is_flipped else pixels

    def _random_part(self, place: str, random: np.random.Generator) -> np.ndarray:
        image, *full = decode_again(place, _RESERVE * max(self.resize))
        zoom, stretch = math.sqrt(random.uniform(_LEAST_AREA, 1)), _MOST_STRETCH ** random.uniform(-0.5, 0.5)
        shares = np.divide(self.resize[::-1], self._resized(*full)) * zoom * [stretch, 1 / stretch]
        size = np.minimum(shares, 1) * image.size
        start = (image.size - size) * random.random(2)
        part = self._part(image, (*start, *np.minimum(start + size, image.size)), self.crop)
        margins = [(each // 2, each - each // 2) for each in np.subtract(self.resize, self.crop)]
        return np.pad(part, [*margins, (0, 0)], mode="edge")

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        least_height, least_width = self.resize
        if self.squash:
            return least_width, least_height
        return max(least_width, width * least_height // height), max(least_height, height * least_width // width)

    def _part(self, image: Any, box: tuple[float, ...], size: tuple[int, int]) -> np.ndarray:
        return np.asarray(image.resize(size[::-1], pillow().Resampling[self.resample.upper()], box=box))
