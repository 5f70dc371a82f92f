"""`[N, 1]` against `[N]` in a loss, which compares every output with every target."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.audit.data_flow import DataFlow
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import frames, project_lines

_LOSSES = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss", "kl_div"}
)
_BY_HAND = frozenset({"sub", "subtract", "__rsub__", "mul", "multiply", "div", "divide"})


class Broadcast(LossCheck):
    name = "broadcast-loss"

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        self._data = DataFlow(batch, set(map(id, self.model.buffers())))
        self._widened_in = WeakIdKeyDictionary()  # tensor -> the function that gave it a new axis
        try:
            yield
        finally:
            del self._data, self._widened_in

    def after_call(self, call: Call, result: Any) -> None:
        if outputs := tensors_in(result):
            name = "" if call.name.startswith("rand") else call.name  # noise is no target
            self._data.follow(name, tensors_in((call.args, call.kwargs)), outputs)
        if _adds_an_axis(call) and isinstance(result, Tensor):
            self._widened_in[result] = next(iter(_running_functions()), None)
        if call.name not in _LOSSES and call.name not in _BY_HAND:
            return
        first, second = call.argument(0, "input"), call.argument(1, "target" if call.name in _LOSSES else "other")
        if (
            are_plain(first, second, result)
            and _pairs_all_rows(first, second)
            and not self._is_meant(call, first, second)
        ):
            output, target = (first, second) if first.requires_grad else (second, first)
            site = call.site()
            self.suspect(
                result,
                f"`{call.name.strip('_')}`{site.at} broadcasts {list(output.shape)} against {list(target.shape)}, so "
                "the loss pairs every output with every target, and the model learns a constant.\n"
                "Give both the same shape, as in output.view_as(target).",
                site,
            )

    def _is_meant(self, call: Call, first: Tensor, second: Tensor) -> bool:
        """Pairs are meant among outputs, with a row of weights or constants, and where the code makes room."""
        if call.name in _LOSSES and call.kwargs.get("reduction") != "none":
            return False
        has_target = any(not tensor.requires_grad and self._data.holds(tensor) for tensor in (first, second))
        has_table = not self._data.holds(min(first, second, key=Tensor.dim))
        if call.name in _BY_HAND and (has_table or not has_target):
            return True
        running = _running_functions()
        return any(self._widened_in.get(tensor) in running for tensor in (first, second))


def _pairs_all_rows(first: Tensor, second: Tensor) -> bool:
    """Whether they hold the same axes, but for ones of length 1 that make broadcasting misalign them."""
    if first.dim() == second.dim() or first.squeeze().shape != second.squeeze().shape:
        return False
    return torch.broadcast_shapes(first.shape, second.shape).numel() > first.numel()


def _adds_an_axis(call: Call) -> bool:
    if call.name == "__getitem__":
        return isinstance(call.args[1], tuple) and any(index is None for index in call.args[1])
    return call.name == "unsqueeze"


def _running_functions() -> list[CodeType]:
    return [line.code for line in project_lines(frames())]
