"""Puts the cheap dropout of a CPU in the place of torch's."""

import torch
from torch import Tensor

from lightning_finetune.unpadding.dropped_elements import draw_seed, drop_by_seed
from lightning_finetune.unpadding.override import Override, is_plain_cpu_tensor, one_operation


@one_operation
def _dropout(values: Tensor, rate: float) -> Tensor:
    return drop_by_seed(values, draw_seed(), rate)


class CheapDropout(Override):
    """The `forward` of an `nn.Dropout`."""

    def __call__(self, input: Tensor) -> Tensor:
        # Unlike an exported graph, that of torch.compile stays in this process, and so may call our operators.
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting() and self._serves(input):
            from lightning_finetune.unpadding import operators

            return operators.dropout(input, draw_seed(), self.module.p)
        return super().__call__(input)

    def run(self, input: Tensor) -> Tensor:
        return _dropout(input, self.module.p) if self._serves(input) else self.stock(input)

    def _serves(self, input: Tensor) -> bool:
        dropout = self.module
        is_active = dropout.training and 0 < dropout.p < 1
        return is_active and not (dropout.inplace or self.removed) and is_plain_cpu_tensor(input)
