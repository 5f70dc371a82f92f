"""As many fresh copies of a model as an export needs, for the memory of none: they share its large weights."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_finetune.export.copying import copy_as_it_is, widened
from lightning_finetune.export.work import OperatorWatch
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.unpadding import remove_unpadding

Result = TypeVar("Result")
_FEWEST_ELEMENTS_TO_SHARE = 2**16


class _SharedWeightWritten(BaseException):
    """No Exception, so that a model's `except` cannot hide it."""


class _WriteGuard(OperatorWatch):
    """Stops an operator before it changes one of the storages."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self._addresses = addresses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for position, argument in enumerate(func._schema.arguments):
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                is_written = argument.alias_info is not None and argument.alias_info.is_write
                if is_written and not self._addresses.isdisjoint(map(_address, tensors_in(value))):
                    raise _SharedWeightWritten
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if is_dense else 0


class Copies:
    """Makes plain copies in eval mode. A model that writes into its weights gets copies that own theirs."""

    def __init__(self, model: nn.Module, whole_tensors: Mapping[int, Tensor]) -> None:
        self._may_share = True
        self._shared: set[int] = set()

        def prepared() -> nn.Module:
            duplicate = remove_unpadding(copy_as_it_is(model, whole_tensors, self._shares))
            self._guarded(duplicate.eval)
            return duplicate

        self.untouched = self._unshared_if_written(prepared)
        """A copy that is never run."""

    def fresh(self) -> nn.Module:
        """A copy that no call has changed. Call it only on inputs that `run` has shown to leave the weights alone."""
        return copy_as_it_is(self.untouched, {}, self._shares)

    def run(self, action: Callable[[nn.Module], Result]) -> Result:
        """Use a fresh copy."""

        def attempt() -> Result:
            # Copying a TorchScript module takes long, and only a capture changes one.
            model = copy_as_it_is(self.untouched, {}, lambda each: isinstance(each, nn.Module) or self._shares(each))
            return self._guarded(lambda: action(model))

        return self._unshared_if_written(attempt)

    def _unshared_if_written(self, action: Callable[[], Result]) -> Result:
        with suppress(_SharedWeightWritten):
            return action()
        self._may_share, self._shared = False, set()
        return action()

    def _guarded(self, action: Callable[[], Result]) -> Result:
        if not self._shared:
            return action()
        with _WriteGuard(self._shared):
            return action()

    def _shares(self, tensor: Any) -> bool:
        # Batch norm and the like write into buffers without declaring it, so only parameters are shared.
        is_candidate = self._may_share and type(tensor) is nn.Parameter and tensor.numel() >= _FEWEST_ELEMENTS_TO_SHARE
        if not is_candidate or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_inference():
            return False
        # A file would get the whole storage of which the tensor is a part.
        if tensor.dtype != widened(tensor.dtype) or tensor.untyped_storage().nbytes() != tensor.nbytes:
            return False
        self._shared.add(_address(tensor))
        return True
