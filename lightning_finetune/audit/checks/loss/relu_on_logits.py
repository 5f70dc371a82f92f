"""A ReLU as the last layer of a classifier."""

from typing import Any

from torch import Tensor

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import Site

_SITE = "site of a ReLU"  # in the metadata of the nodes that pass its result on
_RELUS = frozenset({"relu", "relu6"})
_CLAMPS = frozenset({"clamp", "clip", "clamp_min"})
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
        is_relu = _is_a_relu(call, given)
        site, has_logarithms = (call.site(), False) if is_relu else _relu_behind(given)
        if site is None and call.name == "mul" and isinstance(other := call.argument(1, "other"), Tensor):
            site, has_logarithms = _relu_behind(other)
        if site is None:
            return
        if call.name in _LOSSES or (has_logarithms and _picks_the_labels(call)):
            loss = f"`{call.name}`" if call.name in _LOSSES else "the loss"
            self.suspect(
                result,
                f"{site.part} applies a ReLU{site.at} to the logits of {loss}, so a class whose logit is "
                "negative gets no gradient, and may never be predicted.\nRemove the ReLU after the last layer.",
                site,
            )
        elif is_relu or call.name in _PASSING_ON or _is_a_temperature(call):
            result.grad_fn.metadata[_SITE] = site, has_logarithms or call.name == "log_softmax"  # type: ignore[index]


def _relu_behind(tensor: Tensor) -> tuple[Site | None, bool]:
    """Its site, and whether a log_softmax has followed it."""
    node: Any = tensor.grad_fn
    # A cast to a subclass of Tensor, as in fastai's losses, is a node that no watcher sees.
    while node is not None and _SITE not in node.metadata and node.name().startswith("AliasBackward"):
        node = node.next_functions[0][0]
    return (None, False) if node is None else node.metadata.get(_SITE, (None, False))


def _is_a_relu(call: Call, given: Tensor) -> bool:
    """A clamp is one only where it meets negative values, and so not as a guard on probabilities."""
    if call.name not in _CLAMPS:
        return call.name.rstrip("_") in _RELUS
    least = call.argument(1, "min")
    is_at_0 = isinstance(least, int | float) and least == 0 and call.argument(2, "max") is None
    return is_at_0 and are_plain(given) and bool(given.min() < 0)


def _picks_the_labels(call: Call) -> bool:
    """As a cross entropy does that is written by hand. A distillation of features has soft targets."""
    if call.name == "__getitem__":
        index = call.args[1] if isinstance(call.args[1], tuple) else ()
        return len(index) == 2 and all(isinstance(each, Tensor | range) for each in index)
    if call.name == "mul" and are_plain(*call.args) and len({each.shape for each in call.args}) == 1:
        targets = (each for each in call.args if not each.requires_grad)
        return any(bool((each.sum(-1) == 1).all() & ((each == 0) | (each == 1)).all()) for each in targets)
    return call.name in ("gather", "take_along_dim")


def _is_a_temperature(call: Call) -> bool:
    factor = call.argument(1, "other")
    return call.name in ("mul", "div") and isinstance(factor, int | float) and factor > 0
