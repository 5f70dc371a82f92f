"""Where the tokens of a padded batch lie in one flat row."""

from dataclasses import dataclass

import torch
from torch import Tensor

# oneDNN generates and keeps code for every shape that it meets: hundreds of megabytes if each batch has its own.
_SIGNIFICANT_BITS_ON_CPU = 6
# An accelerator keeps a graph and its buffers for each.
_SIGNIFICANT_BITS = 4
_SMALLEST_STEP = 8


def _rounded(tokens: int, device: torch.device) -> int:
    if device.type == "cpu":
        step = 2 ** max(tokens.bit_length() - _SIGNIFICANT_BITS_ON_CPU, 0)
    else:
        step = max(2 ** (tokens.bit_length() - _SIGNIFICANT_BITS), _SMALLEST_STEP)
    return tokens + -tokens % step


def with_first_positions(real: Tensor) -> Tensor:
    """The positions that are computed."""
    kept = real.clone()
    kept[:, 0].fill_(True)
    return kept


@dataclass(frozen=True)
class Packing:
    """Holds the real tokens of each row, and its first position even where that is padding.

    Classifiers read the first position whatever the mask says. Under left padding it is therefore computed, as a token
    that attends to the real ones and that none attends to. After the last row comes filler, which rounds the count up:
    some of the batch's padding, whose results are dropped.

    All tensors lie where the model computes, and no shape depends on the count before rounding.
    """

    real: Tensor  # [batch, length]
    places: Tensor  # each token's index in the flattened batch
    is_filler: Tensor
    offsets: Tensor  # where each row starts, where the filler starts, and the end
    is_right_padded: bool
    leaves_out_any: bool

    @classmethod
    def of(cls, real: Tensor, real_on_host: Tensor) -> "Packing":
        """Takes a boolean mask twice, so that it neither reads from the device nor uploads to it."""
        tokens = int(real_on_host[:, 1:].sum()) + len(real)
        size = min(_rounded(tokens, real.device), real.numel())
        kept = with_first_positions(real)
        indices = torch.arange(real.numel(), device=real.device)
        kept_so_far = kept.flatten().cumsum(0)
        slots = torch.where(kept.flatten(), kept_so_far - 1, tokens + indices - kept_so_far)
        row_ends = kept_so_far.view(real.shape)[:, -1]
        return cls(
            real=real,
            places=torch.empty_like(indices).scatter_(0, slots, indices)[:size].clone(),
            is_filler=indices[:size] >= tokens,
            offsets=torch.cat([row_ends.new_zeros(1), row_ends, row_ends.new_full((1,), size)]).int(),
            is_right_padded=bool(real_on_host[:, 0].all() and (real_on_host[:, :-1] >= real_on_host[:, 1:]).all()),
            leaves_out_any=tokens < real.numel(),
        )

    @property
    def device(self) -> torch.device:
        return self.real.device

    @property
    def length(self) -> int:
        return self.real.size(1)

    @property
    def columns(self) -> Tensor:
        return self.places % self.length

    @property
    def most_tokens_between_offsets(self) -> int:
        """A bound that follows from the shapes alone."""
        return max(self.length, len(self.places) // 2 ** (_SIGNIFICANT_BITS - 1), _SMALLEST_STEP)

    def pack(self, padded: Tensor) -> Tensor:
        """`[batch or 1, length, ...]` to `[1, tokens, ...]`."""
        padded = padded.expand(len(self.real), *padded.shape[1:])
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def firsts(self, flat: Tensor) -> Tensor:
        """`[1, tokens, ...]` to `[1, batch, ...]`."""
        return flat.index_select(1, self.offsets[:-2])

    def unpack_firsts(self, firsts: Tensor) -> Tensor:
        """`[1, batch, size]` to `[batch, length, size]`, with zeros after the first position."""
        return torch.nn.functional.pad(firsts.transpose(0, 1), (0, 0, 0, self.length - 1))

    def unpack(self, flat: Tensor) -> Tensor:
        """`[1, tokens, ...]` to `[batch, length, ...]`, with zeros for what was left out."""
        tokens = flat.squeeze(0)
        tokens = tokens.masked_fill(self.is_filler.view(-1, *[1] * (tokens.dim() - 1)), 0)
        padded = flat.new_zeros(*self.real.shape, *flat.shape[2:])
        padded.flatten(0, 1).index_copy_(0, self.places, tokens)
        return padded  # Not a view: changing one in place would cut off the hook that FSDP puts on an output.
