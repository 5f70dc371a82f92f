"""`kl_div` takes logarithms first and probabilities second, and computes nonsense from anything else."""

from typing import Any

import torch
from torch import Tensor

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.autograd.watching import Call

_SLACK = 0.05  # for half precision, and for a small number that is added before a logarithm
_LOG_OF_A_HALF = -0.69  # of two probabilities or more, one is no larger
_MOST_VALUES = 2**22


class KlDivInput(LossCheck):
    """One side must be a distribution: on scores of single tokens, or on rates, the formula has other uses."""

    name = "kl-div-input"

    def after_call(self, call: Call, result: Any) -> None:
        first, second = call.argument(0, "input"), call.argument(1, "target")
        if call.name != "kl_div" or not are_plain(first, second, result) or not result.requires_grad:
            return
        first, second, has_log_target = _some_rows(first), _some_rows(second), bool(call.kwargs.get("log_target"))
        problem = _problem(first, second, has_log_target)
        if not (problem or has_log_target or result.dim()) and second.min() < -_SLACK:
            problem = "got negative values as its target.\nPass it a log_softmax first, and then a softmax."
        if problem:
            site = call.site()
            self.suspect(result, f"`kl_div`{site.at} {problem}", site)


def _problem(first: Tensor, second: Tensor, has_log_target: bool) -> str | None:
    fix = "so the loss is no divergence.\nPass log_softmax(logits, dim=-1) as the first argument."
    if _is_distribution(first):
        return f"takes logarithms of probabilities first, but got the probabilities themselves, {fix}"
    is_too_high = first.max() > _SLACK or (first.max() > 0 and first.min() > _LOG_OF_A_HALF / 2)
    if is_too_high and _is_distribution(second.exp() if has_log_target else second):
        return f"takes logarithms of probabilities first, but got values of up to {first.max():.2g}, {fix}"
    if not _is_distribution(first.exp()):
        return None
    if has_log_target and second.max() > _SLACK:
        return "has log_target=True, but its target holds no logarithms of probabilities.\nPass a log_softmax."
    if not has_log_target and second.min() < -_SLACK:
        return "got negative values as its target.\nPass a softmax, or a log_softmax with log_target=True."
    return None


def _some_rows(values: Tensor) -> Tensor:
    """A copy of all the logits of a language model may not fit into the memory."""
    values = values.detach()
    for axis in range(values.dim() - 1):
        size = values.shape[axis]
        values = values.narrow(axis, 0, min(size, max(1, size * _MOST_VALUES // values.numel())))
    return values.float()


def _is_distribution(values: Tensor) -> bool:
    """Along any axis."""
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    sums_to_one = (torch.allclose(values.sum(axis), values.new_ones(()), atol=_SLACK) for axis in axes)
    return bool(values.min() >= 0) and any(sums_to_one)
