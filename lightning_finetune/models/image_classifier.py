"""A backbone under a linear head, from raw pixels on."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_finetune.models.preprocessing import Preprocess


class ImageClassifier(nn.Module):
    """`encoder` is a model of transformers, whose wrapper holds those of timm too."""

    # Of the exported file.
    dynamic_axes: ClassVar[Mapping[str, Any]] = {"pixels": {0: "batch", 1: "height", 2: "width"}}

    def __init__(self, preprocess: Preprocess, encoder: Any, vector_size: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.preprocess, self.encoder = preprocess, encoder
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(vector_size, outputs)
        # ViT's pooler has a layer of its own, which few checkpoints have trained.
        pooler = getattr(encoder, "pooler", None)
        self._skips_pooler = isinstance(pooler, nn.Module) and any(type(p) is nn.Linear for p in pooler.modules())
        takes_other_sizes = "interpolate_pos_encoding" in inspect.signature(encoder.forward).parameters
        is_other_size = getattr(encoder.config, "image_size", None) != preprocess.crop[0]
        self._options = {"interpolate_pos_encoding": True} if takes_other_sizes and is_other_size else {}

    def vectors(self, pixels: Tensor) -> Tensor:
        """What the head gets: the backbone's summary and, of a transformer, also the mean of its tokens."""
        output = self.encoder(pixel_values=self.preprocess(pixels), **self._options)
        hidden, pooled = output.last_hidden_state, None if self._skips_pooler else output.get("pooler_output")
        if hidden.dim() == 3:
            return torch.cat([hidden[:, 0] if pooled is None else pooled, hidden.mean(1)], dim=1)
        return hidden.mean((2, 3)) if pooled is None else pooled.flatten(1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.dropout(self.vectors(pixels)))

    def train(self, mode: bool = True) -> "ImageClassifier":
        """Batch norm keeps the checkpoint's statistics. Those of a batch would change with the number of devices."""
        super().train(mode)
        for part in self.encoder.modules():
            if getattr(part, "running_mean", None) is not None:
                part.eval()
        return self
