"""Sends a stock attention module to a kernel for packed batches. Those of accelerators are here too.

Only attention needs to know where a row ends. All other layers run transformers' own code on the flat row.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.autograd.parameters import HALF_TYPES
from lightning_finetune.unpadding.attention_cpu import attend_row_by_row
from lightning_finetune.unpadding.hardware import computing_dtype, is_ampere_or_later
from lightning_finetune.unpadding.override import Override
from lightning_finetune.unpadding.packing import Packing

# (query, key, value, packing, scale, dropout, reach) -> output, with each tensor as [tokens, heads, head size]
Kernel = Callable[[Tensor, Tensor, Tensor, Packing, float, float, int | None], Tensor]

_IMPLEMENTATION = "lightning_finetune_packed"


def kernels_for(device: torch.device, dtype: torch.dtype) -> list[Kernel]:
    """The kernels worth trying, fastest first."""
    if device.type == "cpu":
        return [attend_row_by_row]
    if dtype in HALF_TYPES and has_flash_attention(device):
        return [attend_flash, attend_padded]
    return [attend_padded]


def has_flash_attention(device: torch.device) -> bool:
    return device.type == "cuda" and is_ampere_or_later(device)


def is_attention(module: nn.Module) -> bool:
    return hasattr(module, "is_causal") and hasattr(module, "config")


def reach_of(sliding_window: int | None) -> int | None:
    """How many columns to each side a token of a local layer sees. transformers' number counts the token too."""
    return None if sliding_window is None else sliding_window - 1


class PackedAttention(Override):
    """The `forward` of an attention module.

    The packing arrives as an argument, so gradient checkpointing replays it. The model's config, which other models
    may share and which is saved, is never changed: the stock code is only shown a view that names our attention.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "packing" not in kwargs:
            return self.stock(*args, **kwargs)
        # Also while compiling: stock attention cannot serve the flat row.
        config = _View(self.module.config, _attn_implementation=_IMPLEMENTATION)
        every_token = kwargs.pop("every_token", None)  # from a `LastLayer`
        hidden = args[0] if every_token is None else every_token
        # Autocast would make, and keep, a copy for each of the query, the key and the value.
        if hidden.dtype == torch.float32:
            hidden = hidden.to(computing_dtype(hidden.device, hidden.dtype))
        output, *rest = type(self.module).forward(_View(self.module, config=config), hidden, *args[1:], **kwargs)
        return output if every_token is None else kwargs["packing"].firsts(output), *rest


class _View:
    """An object, with some attributes replaced."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        self._target = target
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


@functools.cache
def register_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    packed_kernel: Kernel,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return packed_kernel(query, key, value, packing, scaling, dropout, reach_of(sliding_window))[None], None


def attend_padded(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, reach: int | None
) -> Tensor:
    """Pads for the attention alone. It runs on any device and dtype, and with any mask."""
    query, key, value = (packing.unpack(tensor[None]).transpose(1, 2) for tensor in (query, key, value))
    allowed = packing.real[:, None, None, :]
    if reach is not None:
        columns = torch.arange(packing.length, device=packing.device)
        allowed = allowed & ((columns[:, None] - columns).abs() <= reach)
    # Some kernels give NaN for a query with nothing to attend to: let it see all, and zero its result.
    blind = ~allowed.any(-1, keepdim=True)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=allowed | blind, dropout_p=dropout, scale=scale
    )
    return packing.pack(output.masked_fill(blind, 0).transpose(1, 2)).squeeze(0)


def attend_flash(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, reach: int | None
) -> Tensor:
    """Variable-length flash attention. It counts distances in tokens, so it serves right-padded batches only."""
    if not packing.is_right_padded:
        return attend_padded(query, key, value, packing, scale, dropout, reach)
    # The filler is one more row. Left out, it would get whatever the output's memory held.
    offsets, longest = packing.offsets, packing.most_tokens_between_offsets
    # The public `varlen_attn` takes no dropout.
    return torch.ops.aten._flash_attention_forward(
        query.to(value.dtype).contiguous(),
        key.to(value.dtype).contiguous(),
        value.contiguous(),
        offsets,
        offsets,
        longest,
        longest,
        dropout_p=dropout,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=reach,
        window_size_right=reach,
    )[0]
