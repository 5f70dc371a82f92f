"""Telling the values that come from the data from those that come from weights and constants alone."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.introspect.nested import map_batch

_SUMS = frozenset({"add", "add_", "__radd__", "sub", "sub_", "__rsub__", "stack"})
_FROM_PYTHON = frozenset({"tensor", "as_tensor"})


class DataFlow:
    """Follows the tensors of a batch. With none to go by, any tensor from elsewhere is data but for the `constants`."""

    def __init__(self, batch: Any, constants: Container[int] = ()) -> None:
        self._is_data = WeakIdKeyDictionary()
        self._constants = constants
        map_batch(batch, self._add_source)
        self.has_sources = bool(self._is_data)
        self.penalty_terms: set[tuple[Node, Node]] = set()
        """Each sum's node, with that of a number which it adds to the data's part and which comes from no data."""

    def holds(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return False
        known = self._is_data.get(tensor)
        if known is None:
            return not self.has_sources and id(tensor) not in self._constants and tensor.dim() > 0
        return known

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Note a call that has just run."""
        if name in _FROM_PYTHON and not inputs:
            return
        constants = [tensor for tensor in inputs if not self.holds(tensor)]
        has_data = len(constants) < len(inputs)
        if name in _SUMS and has_data and outputs and (total := outputs[0].grad_fn):
            for term in constants:
                if term.numel() == 1 and term.grad_fn is not None:
                    self._add_penalty(total, term, outputs[0])
        for tensor in outputs:
            self._is_data[tensor] = has_data or name.startswith("rand") or self._is_data.get(tensor, False)

    def _add_penalty(self, total: Node, term: Tensor, result: Tensor) -> None:
        # After `penalty += loss`, the penalty's own node is only known as the sum's first input.
        node = total.next_functions[0][0] if term is result else term.grad_fn
        if node is not None:
            self.penalty_terms.add((total, node))

    def _add_source(self, path: str, tensor: Tensor) -> Tensor:
        self._is_data[tensor] = True
        return tensor
