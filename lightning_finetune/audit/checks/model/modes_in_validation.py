"""Dropout that is on in validation, and batch norm that learns from it."""

from typing import Any

import torch

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.watching import RNN_FUNCTIONS, Call

_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"})
_MODE_FIX = "Create the layer in __init__, so that eval() reaches it, and call no train() in validation."


class ModesInValidation(Check):
    stages = ("validation",)

    def after_call(self, call: Call, result: Any) -> None:
        if self.has_warned or torch.is_grad_enabled():  # a validation that adapts the model is training
            return
        if rate := _dropout_rate(call):
            site = call.site()
            setting = "dropout_p=p if self.training else 0.0" if "attention" in call.name else "training=self.training"
            self.warn(
                f"{site.part} applies dropout of {rate:g}{site.at} in validation, so the scores are noisy and too "
                f"low.\nPass {setting} to a function. {_MODE_FIX}"
            )
        elif _updates_statistics(call):
            site = call.site()
            self.warn(
                f"{site.part} runs batch norm in train mode{site.at} in validation, so its statistics learn from the "
                f"validation data.\n{_MODE_FIX}"
            )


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
