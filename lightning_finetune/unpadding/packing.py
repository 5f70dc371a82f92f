"""Where the tokens of a padded batch lie in one flat row."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor


class Row(NamedTuple):
    """One row's part of the flat row."""

    queries: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


def _filler_for(tokens: int) -> int:
    """How many tokens round the count up to six significant bits, which adds less than one in 32.

    oneDNN generates and keeps code for every shape that it meets: hundreds of megabytes if each batch has its own.
    """
    return -tokens % 2 ** max(tokens.bit_length() - 6, 0)


class Packing:
    """Holds the real tokens of each row, and its first position even where that is padding.

    Classifiers read the first position whatever the mask says. Under left padding it is therefore computed, as a token
    that attends to the real ones and that none attends to. Filler after the last row belongs to no row, and its
    results are dropped.
    """

    def __init__(self, real: Tensor, device: torch.device) -> None:
        """`real` is a boolean `[batch, length]` mask on the CPU; `device` is where the model computes."""
        self.real = real
        self.device = device
        self.batch_size, self.length = real.shape
        kept = real.clone()
        kept[:, 0] = True
        places = kept.flatten().nonzero().squeeze(1)
        self._columns = places % self.length
        self.tokens = len(places)
        filler = _filler_for(self.tokens) if device.type == "cpu" else 0
        self.places = torch.nn.functional.pad(places, (0, filler)).to(device)
        self.columns = self.places % self.length
        self.offsets = [0, *itertools.accumulate(kept.sum(1).tolist())]
        self.rows = [
            Row(queries=slice(start, end), keys=slice(start if starts_real else start + 1, end))
            for (start, end), starts_real in zip(itertools.pairwise(self.offsets), real[:, 0].tolist(), strict=True)
        ]

    def pack(self, padded: Tensor) -> Tensor:
        """`[batch or 1, length, ...]` to `[1, tokens, ...]`."""
        padded = padded.expand(self.batch_size, *padded.shape[1:])
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, flat: Tensor) -> Tensor:
        """`[1, tokens, ...]` to `[batch, length, ...]`, with zeros for what was left out."""
        padded = flat.new_zeros(self.batch_size, self.length, *flat.shape[2:])
        padded.flatten(0, 1).index_copy_(0, self.places[: self.tokens], flat.squeeze(0)[: self.tokens])
        return padded  # Not a view: changing one in place would cut off the hook that FSDP puts on an output.

    def out_of_reach(self, row: Row, reach: int | None) -> Tensor | None:
        """For local attention, the `[queries, keys]` pairs that lie more than `reach` columns apart, if any do."""
        if reach is None or self._columns[row.queries.stop - 1] <= reach:
            return None
        return (self._columns[row.queries, None] - self._columns[row.keys]).abs() > reach

    def has_blind_token(self, reach: int | None) -> bool:
        """Whether a row's first position has no real token to attend to."""
        return not self.real[:, : None if reach is None else reach + 1].any(1).all()

    @functools.cached_property
    def is_right_padded(self) -> bool:
        return bool(self.real[:, 0].all() and (self.real[:, :-1] >= self.real[:, 1:]).all())

    @functools.cached_property
    def real_on_device(self) -> Tensor:
        return self.real.to(self.device)

    @functools.cached_property
    def offsets_on_device(self) -> Tensor:
        return torch.tensor(self.offsets, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def longest_row(self) -> int:
        return max(end - start for start, end in itertools.pairwise(self.offsets))
