"""Replacing inference tensors, which autograd refuses, by normal ones."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.autograd.memory import changes_of, memory_of, trainable_memory
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.watching import (
    Watcher,
    WholeCall,
    function_name,
    is_in_custom_function,
    unwatched,
    writes_first_argument,
)
from lightning_finetune.errors import GradientError
from lightning_finetune.introspect.nested import map_attributes, map_batch, tensors_in
from lightning_finetune.introspect.signatures import is_scripted

# Tensors that outlived a call without gradients, each with the names of the weights it came from (empty if unknown).
CACHE_SOURCES = WeakIdKeyDictionary()

Value = TypeVar("Value")


def clone_inference_tensors(value: Value) -> Value:
    """Repair a module in place, or a nested batch (dataclasses too), and return it.

    A module keeps its parameter objects, so ties and optimizers stay valid. Only a TorchScript module gets new ones:
    repair it before you make its optimizer. A batch is not changed; the containers that need it are copied.
    """
    if isinstance(value, nn.Module):
        repair_module(value)
        return value
    return repair_batch(value)[0]


def is_inference(tensor: Tensor) -> bool:
    """Also true after `tensor.data = normal`, as in a move to a GPU: it clears the flag but brings no version."""
    with unwatched():  # a lazy parameter refuses every question
        try:
            changes_of(tensor)
        except RuntimeError:
            return True
        return tensor.is_inference()


def repair_batch(batch: Any) -> tuple[Any, list[str]]:
    """The batch with normal tensors, and the paths of those that were cloned."""
    paths = []

    def visit(path: str, tensor: Tensor) -> Tensor:
        if not is_inference(tensor):
            return tensor
        paths.append(path)
        return _clone(tensor)

    return map_batch(batch, visit), paths


def repair_module(model: nn.Module, optimizers: Iterable[Optimizer] = (), prefix: str = "") -> list[str]:
    """Make every tensor that the model keeps a normal one, and return the names of those that were not."""
    found: dict[int, tuple[str, Tensor]] = {}

    def find(holder: str, path: str, value: Any) -> Any:
        if isinstance(value, Tensor) and is_inference(value):
            found.setdefault(id(value), (plain_name(path, prefix), value))
        return value

    map_attributes(model, find)
    if not found:
        return []
    _refuse_views_of_weights(model, found.values())
    parameters = {id(parameter) for parameter in model.parameters()}
    with torch.inference_mode(False), _recurrent_weights_released(model) as replacements:
        for key, (_, tensor) in found.items():
            normal = _on_same_memory(tensor)
            try:
                torch.utils.swap_tensors(tensor, normal)
            except (RuntimeError, AttributeError):  # C++ code or a weak reference holds it.
                replacements[key] = normal
            # In a model that was not itself built in inference mode, a call made this tensor, perhaps from a weight.
            if not parameters & found.keys():
                CACHE_SOURCES.setdefault(replacements.get(key, tensor), ())
        map_attributes(model, lambda holder, path, value: replacements.get(id(value), value))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(id(parameter), parameter) for parameter in group["params"]]
        for parameter in [parameter for parameter in optimizer.state if id(parameter) in replacements]:
            optimizer.state[replacements[id(parameter)]] = optimizer.state.pop(parameter)
    return [name for name, _ in found.values()]


class InferenceGuard(Watcher):
    """Makes what a step computes in inference mode normal at once, and clones older inference tensors where needed.

    It reports only those that autograd would have refused.
    """

    def __init__(self, model: nn.Module, prefix: str, report: Callable[[str], None]) -> None:
        super().__init__(model, prefix)
        self._report = report
        self._written: dict[int, tuple[Tensor, Tensor]] = {}
        self._made_normal = WeakIdKeyDictionary()  # by storage, so that views count

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if not is_lazy(tensor)]
        if torch.is_inference_mode_enabled():
            return map_batch(function(*args, **kwargs), lambda _, result: self._make_normal(result, tensors))
        writes = kwargs.get("inplace") or writes_first_argument(function_name(function))
        if self._made_normal and any(map(self._was_made_normal, tensors)):
            in_graph = isinstance(function, WholeCall) or any(tensor.requires_grad for tensor in tensors)
            is_saved = in_graph if torch.is_grad_enabled() else is_in_custom_function()
            if is_saved or (writes and self._was_made_normal(tensors[0])):
                self._note()
        with unwatched():
            has_inference_tensor = any(tensor.is_inference() for tensor in tensors)
        if not has_inference_tensor:
            return function(*args, **kwargs)
        if writes and tensors[0].is_inference() and id(tensors[0]) not in self._written:
            # The write must reach the original memory, and later readers must see the graph that it makes.
            self._written[id(tensors[0])] = (tensors[0], _on_same_memory(tensors[0]))
            self._note()
        args, kwargs = map_batch((args, kwargs), lambda _, tensor: self._written.get(id(tensor), (None, tensor))[1])
        needs_graph = isinstance(function, WholeCall) or any(t.requires_grad for t in tensors_in((args, kwargs)))
        if torch.is_grad_enabled() and needs_graph:
            (args, kwargs), cloned = repair_batch((args, kwargs))
            if cloned:
                self._note()
        return function(*args, **kwargs)

    def _make_normal(self, result: Tensor, inputs: list[Tensor]) -> Tensor:
        """Later may be too late: a custom autograd function saves its inputs where no watcher sees it."""
        is_plain = type(result) is Tensor and memory_of(result) and not (result.is_conj() or result.is_neg())
        if not is_plain or not result.is_inference() or result.requires_grad or any(result is t for t in inputs):
            return result
        self._made_normal[result.untyped_storage()] = True
        # Unwatched, so that other watchers know the twin by its memory rather than as a new, empty tensor.
        with torch.inference_mode(False), unwatched():
            return _on_same_memory(result)

    def _was_made_normal(self, tensor: Tensor) -> bool:
        return bool(memory_of(tensor)) and tensor.untyped_storage() in self._made_normal

    def _note(self) -> None:
        site = self.site()
        self._report(f"an input of {site.module or 'the model'}{site.at}")


def _clone(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _on_same_memory(tensor: Tensor) -> Tensor:
    """A normal twin. It shares the memory, so it costs none, and tensors that overlapped still do."""
    if is_lazy(tensor):
        return type(tensor)(requires_grad=tensor.requires_grad, device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
    if memory_of(tensor) is None:
        normal = _clone(tensor)
    else:
        normal = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        normal.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]
    if isinstance(tensor, nn.Parameter):
        normal = nn.Parameter(normal, requires_grad=False)
    vars(normal).update(vars(tensor))
    return normal.requires_grad_(tensor.requires_grad)


@contextmanager
def _recurrent_weights_released(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Recurrent layers keep a private list of their weights, and weak references that would block a swap."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    scripted: list[Any] = [m for m in model.modules() if is_scripted(m) and hasattr(m, "_flat_weights")]
    for layer in layers:
        layer._flat_weight_refs = []
    replacements: dict[int, Tensor] = {}
    try:
        yield replacements
    finally:
        for layer in layers:
            layer._init_flat_weights()
        for layer in scripted:
            layer._flat_weights = [replacements.get(id(weight), weight) for weight in layer._flat_weights]


def _refuse_views_of_weights(model: nn.Module, found: Iterable[tuple[str, Tensor]]) -> None:
    """Inference mode forgets whether such a tensor was a view or was detached, so no repair is sure to be right."""
    parameters = {id(parameter) for parameter in model.parameters()}
    names = [name for name, _ in model.named_parameters() if name.endswith("_orig")]
    weights = trainable_memory(model)
    for name, tensor in found:
        is_recomputed = any(other.endswith(f"{name}_orig") for other in names)  # as spectral_norm does at each call
        if id(tensor) not in parameters and memory_of(tensor) in weights and not is_recomputed:
            raise GradientError(
                f"'{name}' is a view of a trainable weight, made in inference mode, so no gradient can pass it.\n"
                "Keep the parameter itself in that attribute, and take the view inside forward."
            )
