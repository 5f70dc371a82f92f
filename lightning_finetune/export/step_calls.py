"""Notes what a training step passes to the model, and to its children."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lightning_finetune.export.calls import Call
from lightning_finetune.torchscript.capture import is_compiled


class StepCalls:
    """The first call of each. It holds the step's own tensors, and calls no torch function."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: dict[nn.Module, Call] = {}

    @property
    def of_model(self) -> Call | None:
        return self._calls.get(self._model)

    @property
    def of_children(self) -> dict[nn.Module, Call]:
        return {module: call for module, call in self._calls.items() if module is not self._model}

    @property
    def of_network(self) -> Call | None:
        """The call of a child that holds all the weights."""
        weights = set(map(id, self._model.parameters()))
        calls = (call for child, call in self.of_children.items() if weights <= set(map(id, child.parameters())))
        return next(calls, None)

    @contextmanager
    def watching(self, *, is_lightning_module: bool) -> Iterator[None]:
        with ExitStack() as stack:
            hooked = [self._model]
            if is_lightning_module:  # Its steps often call `self.forward`, which runs no hook.
                stack.enter_context(self._forward_wrapped())
                hooked = list(self._model.children())
            for module in hooked:
                # A hook would take a frozen transformer layer off its fast path, and so change its rounding.
                if not (is_compiled(module) or isinstance(module, nn.TransformerEncoderLayer)):
                    stack.enter_context(module.register_forward_pre_hook(self._note, prepend=True, with_kwargs=True))
            yield

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and module not in self._calls:
            self._calls[module] = Call(args, kwargs).mapped(lambda _, value: value)  # forward may empty a dict.

    @contextmanager
    def _forward_wrapped(self) -> Iterator[None]:
        model = self._model
        own, forward = vars(model).get("forward"), model.forward

        @functools.wraps(forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._note(model, args, kwargs)
            return forward(*args, **kwargs)

        vars(model)["forward"] = noted
        try:
            yield
        finally:
            vars(model).pop("forward", None)
            if own is not None:
                vars(model)["forward"] = own
