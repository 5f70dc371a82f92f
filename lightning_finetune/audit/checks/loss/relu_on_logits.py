"""A ReLU as the last layer of a classifier."""

from typing import Any

from torch import Tensor

from lightning_finetune.audit.checks.check import LossCheck
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import Site

_SITE = "site of a ReLU"  # in the metadata of the nodes that pass its result on
_RELUS = frozenset({"relu", "relu6"})
_LOSSES = frozenset({"cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"})
# Pooling is not among them: SqueezeNet is pretrained with a ReLU before its last pooling.
_PASSING_ON = frozenset(
    {"view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim", "contiguous", "clone"}
    | {"__getitem__", "float", "to", "dropout", "log_softmax", "softmax", "sigmoid", "log"}
)


class ReluOnLogits(LossCheck):
    name = "relu-on-logits"
    is_proof = False

    def after_call(self, call: Call, result: Any) -> None:
        given = call.argument(0, "input")
        if self.has_reported or not (isinstance(given, Tensor) and isinstance(result, Tensor) and result.grad_fn):
            return
        site = call.site() if call.name.rstrip("_") in _RELUS else _relu_behind(given)
        if site is None:
            return
        if call.name in _LOSSES:
            self.suspect(
                result,
                f"{site.part} applies a ReLU{site.at} to the logits of `{call.name}`, so a class whose logit is "
                "negative gets no gradient, and may never be predicted.\nRemove the ReLU after the last layer.",
                site,
            )
        elif call.name.rstrip("_") in _RELUS or call.name in _PASSING_ON or _is_a_temperature(call):
            result.grad_fn.metadata[_SITE] = site  # type: ignore[index]


def _relu_behind(tensor: Tensor) -> Site | None:
    """A cast to a subclass of Tensor, as in fastai's losses, is a node that no watcher sees."""
    node: Any = tensor.grad_fn
    while node is not None and _SITE not in node.metadata and node.name().startswith("AliasBackward"):
        node = node.next_functions[0][0]
    return None if node is None else node.metadata.get(_SITE)


def _is_a_temperature(call: Call) -> bool:
    factor = call.argument(1, "other")
    return call.name in ("mul", "div") and isinstance(factor, int | float) and factor > 0
