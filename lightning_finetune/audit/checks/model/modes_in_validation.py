"""Dropout that is on in validation, and batch norm that learns from it."""

from typing import Any

import torch

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.autograd.watching import RNN_FUNCTIONS, Call
from lightning_finetune.introspect.sites import Site

_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"})
_MODE_FIX = "Call eval() before validation and no train() in it. Create the layer in __init__, where eval() reaches."


class ModesInValidation(Check):
    """Under `watch`, a call without gradients may be a teacher's or a sampler's. It is a validation once scored."""

    name = "train-mode-in-validation"
    stages = ("validation",)

    _found: tuple[str, Site] | None = None

    def before_batch(self, batch: Any, stage: str) -> None:
        self._found = None

    def after_call(self, call: Call, result: Any) -> None:
        if self.has_reported or torch.is_grad_enabled():  # a validation that adapts the model is training
            return
        self._found = self._found or _trains(call)
        if self._found and (self.loop.is_lightning or _is_a_score(call, result)):
            self.warn(*self._found)


def _trains(call: Call) -> tuple[str, Site] | None:
    if rate := _dropout_rate(call):
        site = call.site()
        setting = "dropout_p=p if self.training else 0.0" if "attention" in call.name else "training=self.training"
        problem = f"applies dropout of {rate:g}{site.at} in validation, so the scores are noisy and too low"
        return f"{site.part} {problem}.\n{_MODE_FIX} Pass {setting} to a function.", site
    if _updates_statistics(call):
        site = call.site()
        problem = f"runs batch norm in train mode{site.at} in validation, so its statistics learn from that data"
        return f"{site.part} {problem}.\n{_MODE_FIX}", site
    return None


def _is_a_score(call: Call, result: Any) -> bool:
    """A loss that is one number, or answers that are compared with as many labels."""
    if call.name.endswith(("_loss", "cross_entropy", "_with_logits")):
        return are_plain(result) and result.numel() == 1
    if call.name not in ("eq", "__eq__") or len(call.args) != 2 or not are_plain(*call.args):
        return False
    return call.args[0].shape == call.args[1].shape and result.numel() > 1 and not call.site().module


def _dropout_rate(call: Call) -> float:
    if call.name.rstrip("_") in _DROPOUTS:
        is_on = call.argument(2, "training", call.kwargs.get("train"))
        return float(call.argument(1, "p", 0.0)) if is_on else 0.0
    if call.name == "scaled_dot_product_attention":
        return float(call.argument(4, "dropout_p", 0.0))
    if call.name == "multi_head_attention_forward":
        return float(call.argument(10, "dropout_p", 0.0)) if call.kwargs.get("training") else 0.0
    if call.name in RNN_FUNCTIONS and len(call.args) == 9:
        is_packed = not isinstance(call.args[3], bool)
        layers, rate, is_on = call.args[5:8] if is_packed else call.args[4:7]
        return float(rate) if is_on and layers > 1 else 0.0
    return 0.0


def _updates_statistics(call: Call) -> bool:
    if call.function is not torch.nn.functional.batch_norm:
        return False
    return bool(call.kwargs.get("training")) and call.argument(1, "running_mean") is not None
