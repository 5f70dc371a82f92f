"""Counts the work of a call, so that what is too costly to try is the same on every machine."""

from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from lightning_finetune.introspect.nested import tensors_in

# Work is counted in multiply-adds of a matrix product. Calling an operator and writing an element cost about this many.
_PER_OPERATOR, _PER_ELEMENT = 200_000, 20
_FIRST_MATRIX = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


class Work(NamedTuple):
    operations: float
    largest_tensor: float

    def times(self, factor: float) -> "Work":
        return Work(self.operations * factor, self.largest_tensor * factor)

    def fits(self, budget: "Work") -> bool:
        return self.operations <= budget.operations and self.largest_tensor <= budget.largest_tensor


UNLIMITED = Work(float("inf"), float("inf"))


class TooMuchWork(BaseException):
    """No Exception, so that a model's `except` cannot hide it."""


class OperatorWatch(TorchDispatchMode):
    """Sees each operator, without the seconds that torch's modes spend on importing its compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class WorkMeter(OperatorWatch):
    """Adds up the work, and stops the call before the operator that would exceed the budget, where it can tell."""

    def __init__(self, budget: Work) -> None:
        super().__init__()
        self.work, self._budget = Work(0, 0), budget

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func._schema.name.rpartition("::")[2]
        self._add(*_products(name, args))
        result = func(*args, **(kwargs or {}))
        elements = 0 if func.is_view else sum(tensor.numel() for tensor in tensors_in(result))
        per_element = _PER_ELEMENT
        if name == "convolution":
            per_element += args[1].numel() // max(1, len(args[1]))
        self._add(_PER_OPERATOR + elements * per_element, elements)
        return result

    def _add(self, operations: int, elements: int) -> None:
        self.work = Work(self.work.operations + operations, max(self.work.largest_tensor, elements))
        if not self.work.fits(self._budget):
            raise TooMuchWork


def _products(name: str, args: Any) -> tuple[int, int]:
    """The multiply-adds and the result's elements of the operators whose work outgrows their arguments."""
    if name in _FIRST_MATRIX and not args[_FIRST_MATRIX[name]].is_nested:
        left, right = args[_FIRST_MATRIX[name] :][:2]
        return left.numel() * right.size(-1), left.shape[:-1].numel() * right.size(-1)
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        # Other runtimes hold all scores at once.
        query, key = args[:2]
        scores = query.shape[:-1].numel() * key.size(-2)
        return scores * (2 * query.size(-1) + _PER_ELEMENT), scores
    if name == "mkldnn_rnn_layer":
        return args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel()), 0
    return 0, 0
