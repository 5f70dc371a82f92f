"""Dropout in frozen attention on Apple's GPUs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_finetune.introspect.nested import map_batch, tensors_in


def with_dropout_in_attention(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _DropoutInAttention():
        return step(*args, **kwargs)


class _DropoutInAttention(TorchFunctionMode):
    """MPS drops attention weights only where an input needs a gradient, so the query pretends to for that call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "MPS does not support dropout" not in str(error):
                raise
        # nn.MultiheadAttention comes here as one call, with its weights.
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        query = args[0] if args else kwargs.pop("query")
        with torch.enable_grad():
            result = func(query.detach().requires_grad_(), *args[1:], **kwargs)
        return result if learns else map_batch(result, lambda _, tensor: tensor.detach())
