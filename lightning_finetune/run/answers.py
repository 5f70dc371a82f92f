"""What some weights have answered, kept so that the same weights need not answer those rows again."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.data.baselines import Estimates
from lightning_finetune.tasks.base import ragged

# They go into each last.ckpt, at 8 bytes apiece.
_MOST_VALUES = 2_000_000


def checksum_of(model: nn.Module) -> int | None:
    """The same on any device, or None for sharded weights. A callback may change weights at any time, as SWA does."""
    weights = [each for each in model.state_dict().values() if isinstance(each, Tensor) and each.is_floating_point()]
    if not weights or any(map(is_sharded, weights)):
        return None
    sums = [each.to_dense().float().view(torch.int32).sum(dtype=torch.int32).to(weights[0].device) for each in weights]
    return int.from_bytes(hashlib.sha256(torch.stack(sums).cpu().numpy().tobytes()).digest()[:7], "big")


class Answers(NamedTuple):
    checksum: int
    outputs: Estimates

    @classmethod
    def if_few(cls, checksum: int, outputs: Estimates) -> "Answers | None":
        count = sum(map(np.size, outputs.values))
        return cls(checksum, outputs) if count <= _MOST_VALUES else None

    def as_stored(self) -> dict[str, Any]:
        """For a checkpoint, which holds no arrays. A row of tags has outputs for each of its words."""
        rows, values = self.outputs
        lengths = list(map(len, values)) if values.dtype == object else None
        flat = values if lengths is None else np.concatenate(list(values))
        return {"checksum": self.checksum, "rows": torch.tensor(rows), "values": torch.tensor(flat), "lengths": lengths}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Answers":
        rows, values = (stored[key].cpu().numpy() for key in ("rows", "values"))
        if stored["lengths"] is not None:
            values = ragged(np.split(values, np.cumsum(stored["lengths"])[:-1]))
        return cls(stored["checksum"], Estimates(rows, values))
