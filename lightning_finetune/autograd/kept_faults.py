"""Tensors from before a step that the loss uses, and that make it train wrong."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_finetune.autograd.kept import (
    CACHE_SOURCES,
    KeptTensor,
    find_kept,
    memory_of,
    trainable_memory,
    viewed_weight,
)


def fault_of_kept(
    model: nn.Module, parameters: Mapping[str, Tensor], kept: list[KeptTensor], outsiders: set[int], nodes: set[Node]
) -> str | None:
    """`nodes` is the graph of the loss, and `outsiders` holds the ids of its leaves that nothing updates."""
    weights = trainable_memory(model)
    for item in kept:
        weight = viewed_weight(item.tensor)
        if id(item.tensor if weight is None else weight) in outsiders:
            return (
                f"'{item.path}' gets a gradient, but it is not a parameter of the model, so nothing updates it.\n"
                "Register it (nn.Parameter, nn.ParameterList, nn.ModuleList), look it up inside forward if the "
                "model's own has been replaced, or set requires_grad=False."
            )
        if weight is None and (item.tensor.grad_fn in nodes or _is_outdated(model, parameters, item)):
            return (
                f"'{item.path}' was computed from trainable weights before this step, and the loss still uses "
                "it, so it does not follow the weights as they change.\n"
                "Compute it inside forward at each training step, or detach() it if it is meant as a constant."
            )
        if not item.tensor.requires_grad and memory_of(item.tensor) in weights:
            return (
                f"The loss uses {item.label}, a detached view of a trainable weight, which passes no gradient.\n"
                "Keep the parameter itself. If no gradient is meant to pass, call detach() inside forward."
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
