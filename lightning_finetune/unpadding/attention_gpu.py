"""Attention on an accelerator, in a few launches per layer. Both kernels take `[tokens, heads, head size]`."""

import torch
from torch import Tensor

from lightning_finetune.unpadding.packing import Packing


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
