"""What the training steps pass to the model and to its children."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.isolation import undisturbed
from lightning_finetune.export.model.calls import Arguments, FileSignature, SizeOf
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import answer, difference
from lightning_finetune.introspect.signatures import is_scripted


class StepCalls:
    """The first call of the model, and of each child. It holds the step's own tensors, and calls no torch function."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: dict[nn.Module, Arguments] = {}

    @property
    def of_model(self) -> Arguments | None:
        return self._calls.get(self._model)

    @property
    def of_children(self) -> dict[nn.Module, Arguments]:
        return {module: call for module, call in self._calls.items() if module is not self._model}

    @property
    def of_network(self) -> Arguments | None:
        """The call of a child that holds all the weights."""
        weights = set(map(id, self._model.parameters()))
        calls = (call for child, call in self.of_children.items() if weights <= set(map(id, child.parameters())))
        return next(calls, None)

    @contextmanager
    def watching(self, *, is_lightning_module: bool) -> Iterator[None]:
        with ExitStack() as stack:
            hooked = [self._model]
            if is_lightning_module:  # Its steps often call `self.forward`, which runs no hook.
                stack.enter_context(mock.patch.object(self._model, "forward", self._noting_forward()))
                hooked = list(self._model.children())
            for module in hooked:
                # A hook would take a frozen transformer layer off its fast path, and so change its rounding.
                if not (is_scripted(module) or isinstance(module, nn.TransformerEncoderLayer)):
                    stack.enter_context(module.register_forward_pre_hook(self._note, prepend=True, with_kwargs=True))
            yield

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and module not in self._calls:
            self._calls[module] = Arguments(args, kwargs).mapped(lambda _, value: value)  # forward may empty a dict.

    def _noting_forward(self) -> Callable[..., Any]:
        forward = self._model.forward

        @functools.wraps(forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._note(self._model, args, kwargs)
            return forward(*args, **kwargs)

        return noted


def settings_in(call: Arguments) -> dict[Any, Any]:
    def is_setting(value: Any) -> bool:
        items = value if isinstance(value, tuple) else [value]
        return all(isinstance(item, int | float | str) for item in items)

    return {path: value for path, value in call.leaves().items() if is_setting(value)}


def _sizes(call: Arguments) -> Iterator[SizeOf]:
    for index, tensor in enumerate(call.tensors()):
        yield from (SizeOf(index, dim) for dim in range(tensor.dim()))
        yield from (SizeOf(index, *ends) for ends in combinations(range(tensor.dim() + 1), 2))


class StepSettings:
    """The numbers, flags and words that a step passes beside its tensors. A file bakes in their last values.

    One that has changed along with a tensor's size, such as `len(x)`, is computed in the file.
    """

    def __init__(self, example: Arguments) -> None:
        self._example, self._changed = example, set[Any]()
        self._other: Arguments | None = None
        self._tensors = [path for path, value in example.leaves().items() if isinstance(value, Tensor)]
        self._sizes = {path: list(_sizes(example)) for path in settings_in(example)}
        """For each setting, the sizes that it has equalled at every step."""
        self.follow(example)

    @property
    def example(self) -> Arguments:
        return self._with_sizes(self._example)

    def follow(self, call: Arguments | None) -> None:
        if call is None:
            return
        leaves, old, now = call.leaves(), settings_in(self._example), settings_in(call)
        tensors: list[Any] = [leaves.get(path) for path in self._tensors]
        shapes = {at: each for at, each in enumerate(tensors) if isinstance(each, Tensor)}
        for path, sizes in self._sizes.items():
            sizes[:] = [
                size
                for size in sizes
                if size.tensor in shapes
                and size.start < shapes[size.tensor].dim()
                and size.filled(shapes[size.tensor]) == now.get(path)
            ]
        new = {path: value for path, value in now.items() if old.get(path, value) != value}
        self._changed.update(new)
        if not (new := {path: value for path, value in new.items() if not self._sizes[path]}):
            return
        latest = self._example.mapped(new.get)
        if any(isinstance(value, tuple) for value in new.values()):  # It may fit only the tensors that it came with.
            self._other = latest
        else:
            self._other, self._example = self._example, latest

    def _with_sizes(self, call: Arguments) -> Arguments:
        return call.mapped({path: self._sizes[path][0] for path in self._changed if self._sizes[path]}.get)

    def caution(self, model: nn.Module, path: Path) -> str | None:
        """A warning if a setting has changed from step to step, and the model's answer follows it."""
        if self._other is None:
            return None
        calls = self.example, self._with_sizes(self._other)
        with undisturbed(), suppress(ExportError):
            copies = ModelCopies(model)
            last, earlier = (answer(copies, call) for call in calls)
            if difference(last, earlier)[0] == 0:
                return None
        baked, other = (FileSignature.of(model, call).constants for call in calls)
        changed = ", ".join(constant for constant in baked if constant not in other)
        if not changed:  # It is an input of the file.
            return None
        return (
            f"{path.name} bakes in {changed}, though it changed from step to step.\n"
            "If it has to vary when the model is served, pass it to forward as a tensor."
        )
