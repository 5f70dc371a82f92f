"""What a model keeps in its attributes from one step to the next, and which of that gives wrong gradients."""

import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from lightning_finetune.audit.findings import NOT_IN_OPTIMIZER, STALE_TENSOR, Fault
from lightning_finetune.autograd.inference_tensors import CACHE_SOURCES
from lightning_finetune.autograd.memory import memory_of, trainable_memory
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.introspect.nested import map_attributes

_MULTIPLE_VIEWS = ("Unbind", "Split", "Chunk")


@dataclass
class KeptTensor:
    """A tensor from before this step that is not a registered parameter. Its path is empty if no attribute shows it."""

    holder: str
    path: str
    tensor: Tensor
    is_buffer: bool = False
    is_saved: bool = False
    """It is a buffer in the state_dict, so it is state of its own rather than a cache."""

    @property
    def label(self) -> str:
        return f"'{self.path}'" if self.path else f"a cached tensor in '{self.holder}'"


@dataclass
class Kept:
    tensors: dict[int, KeptTensor] = field(default_factory=dict)
    generators: dict[str, GeneratorType] = field(default_factory=dict)
    """By path, the `parameters()` generators that attributes hold, also behind filter, map or chain."""


def find_kept(model: nn.Module, prefix: str = "") -> Kept:
    kept = Kept()
    parameters = {id(parameter) for parameter in model.parameters()}
    buffers = set(map(id, model.buffers()))
    saved = {
        id(buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in getattr(module, "_non_persistent_buffers_set", ())
    }

    def visit(holder: str, path: str, value: Any) -> Any:
        holder, path = plain_name(holder, prefix), plain_name(path, prefix)
        if not isinstance(value, Tensor):
            if generator := _parameter_generator(value):
                kept.generators[path] = generator
        elif id(value) not in parameters and not is_lazy(value):
            kept.tensors.setdefault(
                id(value), KeptTensor(holder, path, value, id(value) in buffers, id(value) in saved)
            )
        return value

    map_attributes(model, visit)
    return kept


def is_spent(generator: GeneratorType) -> bool:
    return inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED


def refuse_spent(generators: dict[str, GeneratorType], report: Callable[[Fault], None]) -> None:
    for path, generator in generators.items():
        if is_spent(generator):
            message = (
                f"'{path}' keeps a generator of parameters, which is empty once it has been read.\n"
                "Keep the module instead, and call parameters() at each use."
            )
            report(Fault(STALE_TENSOR, message))


def viewed_weight(tensor: Tensor) -> Tensor | None:
    """The trainable parameter that the tensor is a view of."""
    base = tensor._base
    return base if base is not None and base.requires_grad and base.is_leaf else None


def view_fault(tensor: Tensor) -> str | None:
    """Why a kept view of a trainable weight cannot be trained through; None for a sound one and for other tensors."""
    weight = viewed_weight(tensor)
    if weight is None:
        return None
    if memory_of(weight) != memory_of(tensor):
        return "it still shows the values from before the model was cast or moved"
    try:
        node = tensor.grad_fn
    except RuntimeError:
        return "an optimizer step has made it invalid"
    if node is None:
        return "it was made without gradients"
    if node.name().startswith(_MULTIPLE_VIEWS):
        return "views from list(weight), unbind, split or chunk are invalid after the first optimizer step"
    return None


def _parameter_generator(value: Any, depth: int = 4) -> GeneratorType | None:
    if isinstance(value, GeneratorType) and value.__name__ in ("parameters", "named_parameters"):
        return value
    # An iterator shows what it reads from only to the garbage collector.
    for inner in gc.get_referents(value) if depth else ():
        if isinstance(inner, Iterator | FrameType | tuple) and (found := _parameter_generator(inner, depth - 1)):
            return found
    return None


def fault_of_kept(
    model: nn.Module, parameters: Mapping[str, Tensor], kept: list[KeptTensor], outsiders: set[int], nodes: set[Node]
) -> Fault | None:
    """`nodes` is the graph of the loss, and `outsiders` holds the ids of its leaves that nothing updates."""
    weights = trainable_memory(model)
    for item in kept:
        weight = viewed_weight(item.tensor)
        if id(item.tensor if weight is None else weight) in outsiders:
            return Fault(
                NOT_IN_OPTIMIZER,
                f"'{item.path}' gets a gradient, but it is not a parameter of the model, so nothing updates it.\n"
                "Register it (nn.Parameter, nn.ParameterList, nn.ModuleList), look it up inside forward if the "
                "model's own has been replaced, or set requires_grad=False.",
            )
        if weight is None and (item.tensor.grad_fn in nodes or _is_outdated(model, parameters, item)):
            return Fault(
                STALE_TENSOR,
                f"'{item.path}' was computed from trainable weights before this step, and the loss still uses "
                "it, so it does not follow the weights as they change.\n"
                "Compute it inside forward at each training step, or detach() it if it is meant as a constant.",
            )
        if not item.tensor.requires_grad and memory_of(item.tensor) in weights:
            return Fault(
                STALE_TENSOR,
                f"The loss uses {item.label}, a detached view of a trainable weight, which passes no gradient.\n"
                "Keep the parameter itself. If no gradient is meant to pass, call detach() inside forward.",
            )
    return None


def _is_outdated(model: nn.Module, parameters: Mapping[str, Tensor], item: KeptTensor) -> bool:
    """Whether validation computed it from weights that still train, and this step has not replaced it."""
    # Saved state, and a single number such as the validation loss, are taken to be meant as constants.
    if item.is_saved or not item.tensor.is_floating_point() or not item.tensor.dim():
        return False
    sources = CACHE_SOURCES.get(item.tensor, ())
    still_train = any(name in parameters and parameters[name].requires_grad for name in sources)
    return still_train and id(item.tensor) in find_kept(model).tensors
