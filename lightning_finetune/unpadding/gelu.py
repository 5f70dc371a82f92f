"""Lets a linear layer on a CPU compute its input again in the backward pass, where that input is a GELU's output.

The GELU keeps its own input anyway. Its output is as large, and a fifth of all that a step would keep.
"""

import torch
from torch import Tensor, nn

from lightning_finetune.unpadding.override import Override, is_plain_cpu_tensor, one_operation

_MARK = "lightning_finetune_gelu"


def is_gelu(module: nn.Module) -> bool:
    return type(module).__name__ == "GELUActivation" and getattr(module, "act", None) is nn.functional.gelu


class MarkingGelu(Override):
    """The `forward` of transformers' GELU."""

    def run(self, input: Tensor) -> Tensor:
        is_recorded = torch.is_grad_enabled() and input.requires_grad
        return _marked_gelu(input) if is_recorded and is_plain_cpu_tensor(input) else self.stock(input)


@one_operation
def _marked_gelu(input: Tensor) -> Tensor:
    output = nn.functional.gelu(input)
    setattr(output, _MARK, (input, _checksum(output)))
    return output


def is_marked(tensor: Tensor) -> bool:
    return hasattr(tensor, _MARK)


def before_gelu(output: Tensor) -> Tensor | None:
    """The tensor of which `output` is the GELU, or None."""
    input, checksum = getattr(output, _MARK, (None, None))
    # A hook may have changed it since, and through `.data` no version counter would tell.
    return input if checksum is not None and checksum.equal(_checksum(output)) else None


def _checksum(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(-1)
