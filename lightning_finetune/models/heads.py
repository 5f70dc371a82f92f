"""The last layer of a model, and what comes after it in the exported file."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_finetune.data.task import TaskData
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration


def start_head(head: nn.Linear, data: TaskData) -> None:
    """Have a new head start from what is usual in the training rows, where the task asks for that."""
    outputs = data.learning_task.first_outputs(data.row_targets[data.splits["train"]])
    if outputs is not None:
        with torch.no_grad():
            head.bias.copy_(torch.from_numpy(outputs))


def linear_head(model: Any) -> Any:
    """The layer whose outputs are the model's, if it is known to be one."""
    head = getattr(model, "head", None)
    # A model.pt of ours that trains again has lost its methods.
    is_ours = callable(getattr(model, "vectors", None)) or getattr(model, "original_name", "").endswith("Classifier")
    is_ours |= getattr(model, "ends_in_its_head", False)
    return head if is_ours and getattr(head, "original_name", type(head).__name__) == "Linear" else None


def calibrate_head(model: nn.Module, calibration: Calibration) -> Calibration:
    """Give the model's head new, calibrated weights if it has one. Returns what is left to apply."""
    if (head := linear_head(model)) is None or calibration == NO_CALIBRATION:
        return calibration
    head.weight = nn.Parameter(head.weight.detach() * calibration.factor)
    if getattr(head, "bias", None) is not None:
        bias = calibration.applied(head.bias.detach().cpu().double().numpy())
        head.bias = nn.Parameter(torch.from_numpy(bias).to(head.bias))
    return NO_CALIBRATION


class Served(nn.Module):
    """A model whose outputs are moved to the file's unit or to true rates, or one that must get no padding."""

    offset: torch.Tensor | float

    def __init__(self, model: nn.Module, factor: float, offset: float | Sequence[float]) -> None:
        super().__init__()
        self.model, self.factor = model, factor
        if isinstance(offset, Sequence):
            self.register_buffer("offset", torch.tensor(offset))
        else:
            self.offset = offset

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        outputs = self.model(*inputs, **named) * self.factor + self.offset
        if not takes_no_padding(self.model):
            return outputs
        # An exported graph cannot raise an error, and the answer for a padded row would be wrong.
        is_padded = (inputs[1] if len(inputs) > 1 else named["attention_mask"]).amin(1) == 0
        return outputs.masked_fill(is_padded.view(-1, *[1] * (outputs.dim() - 1)), torch.nan)


def takes_no_padding(model: nn.Module) -> bool:
    return getattr(model, "takes_no_padding", False)


def as_served(
    model: nn.Module, output_scale: tuple[float, float], calibration: Calibration = NO_CALIBRATION
) -> nn.Module:
    """The model as the exported file has it. `calibration` is one that `calibrate_head` has left."""
    if output_scale == (1, 0) and calibration == NO_CALIBRATION and not takes_no_padding(model):
        return model
    return Served(model, output_scale[0] * calibration.factor, calibration.applied(output_scale[1]).tolist())
