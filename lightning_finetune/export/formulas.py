"""Bounds torch.export's work on sizes. It simplifies a formula for each, which can take hours for padded windows."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_finetune.introspect.nested import tensors_in

_MOST_TERMS = 150


class FormulaTooLongError(Exception):
    """The same model would give the same on any route through torch.export."""


class FormulaWatch(TorchFunctionMode):
    """Stops a capture at the first tensor whose size takes too long a formula."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[Any, int] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            sizes: Any = () if tensor.is_nested else tensor.shape
            if sum(self._count(size.node._expr) for size in sizes if isinstance(size, torch.SymInt)) > _MOST_TERMS:
                raise FormulaTooLongError("the sizes inside the model follow its input in too involved a way")
        return result

    def _count(self, formula: Any) -> int:
        if formula not in self._terms:
            self._terms[formula] = 1 + sum(map(self._count, formula.args))
        return self._terms[formula]
