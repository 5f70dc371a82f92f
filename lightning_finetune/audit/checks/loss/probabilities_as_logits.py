"""A softmax or a sigmoid before a loss that expects logits or logarithms."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import Site

_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_FIXES = {
    "cross_entropy": "Pass the logits, and apply the {} only to predictions.",
    "binary_cross_entropy_with_logits": "Pass the logits, and apply the {} only to predictions.",
    "log_softmax": "Remove the {}.",
    "nll_loss": "Use log_softmax in place of the {}.",
}
# A probability is still one after these.
_KEEPING_VALUES = frozenset(
    {"Alias", "Cat", "Clamp", "Clone", "Expand", "Index", "IndexSelect", "MaskedSelect", "Permute", "Reshape"}
    | {"ReshapeAlias", "Select", "Slice", "Squeeze", "Stack", "T", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze"}
    | {"Mean", "Split", "SplitWithSizes", "Unbind", "View"}
)


class ProbabilitiesAsLogits(LossCheck):
    name = "softmax-twice"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._sites: dict[Node, Site] = {}

    def after_call(self, call: Call, result: Any) -> None:
        if call.name.rstrip("_") in _ACTIVATIONS.values() and isinstance(result, Tensor) and result.grad_fn:
            self._sites[result.grad_fn] = call.site()
        scores = call.argument(0, "input")
        if call.name not in _FIXES or not are_plain(scores, result) or not scores.requires_grad:
            return
        if call.name == "nll_loss" and call.kwargs.get("reduction") == "none":
            return  # a common way to pick each row's probability
        node = _origin(scores.grad_fn)
        activation = _ACTIVATIONS.get(_operation(node))
        if activation is None and call.name in ("cross_entropy", "nll_loss") and _sums_to_one(scores):
            activation = "softmax"
        if activation is None or (call.name, activation) == ("log_softmax", "sigmoid"):
            return
        site = self._sites.get(node, Site("", None)) if node else Site("", None)
        self.suspect(
            result,
            f"{site.part} applies {activation}{site.at}, but `{call.name}`{call.site().at} does not take "
            f"probabilities, so the loss is flattened and learning stalls.\n{_FIXES[call.name].format(activation)}",
            call.site(),
            # Scores that a sigmoid has bounded may be meant as the logits of a choice among them.
            is_proof=activation == "softmax" or call.name == "binary_cross_entropy_with_logits",
        )

    def after_batch(self) -> None:
        super().after_batch()
        self._sites.clear()


def _operation(node: Node | None) -> str:
    return node.name().partition("Backward")[0] if node else ""


def _origin(node: Node | None) -> Node | None:
    while node and _operation(node) in _KEEPING_VALUES:
        node = node.next_functions[0][0]
    return node


def _sums_to_one(scores: Tensor) -> bool:
    """Finds a softmax that is written by hand, averaged, or hidden in compiled code."""
    values, axis = scores.detach().float(), min(1, scores.dim() - 1)
    if scores.dim() == 0 or values.shape[axis] < 2 or values.numel() < 4 * values.shape[axis]:
        return False
    tolerance = max(1e-4, 4 * torch.finfo(scores.dtype).eps)
    return bool((values >= 0).all() & ((values.sum(axis) - 1).abs() < tolerance).all())
