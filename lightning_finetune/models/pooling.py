"""From a vector per token to a vector per row."""

import torch


def mean_of_tokens(hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """The mean over real tokens. It learns faster than the first token's vector, and padding has no say in it."""
    mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


def real_tokens(hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """Zeros at the padding, so that the outputs there are the same however the encoder treats it."""
    return hidden * attention_mask.unsqueeze(-1).to(hidden.dtype)
