"""The last layer of a model, and what comes after it in the exported file."""

import torch
from torch import nn

from lightning_finetune.data.task import TaskData


def start_head(head: nn.Linear, data: TaskData) -> None:
    """Have a new head start from what is usual in the training rows, where the task asks for that."""
    outputs = data.learning_task.first_outputs(data.row_targets[data.splits["train"]])
    if outputs is not None:
        with torch.no_grad():
            head.bias.copy_(torch.from_numpy(outputs))


class Served(nn.Module):
    """A model that learned standard scores and answers in the file's own unit, or one that must get no padding."""

    def __init__(self, model: nn.Module, factor: float, offset: float) -> None:
        super().__init__()
        self.model = model
        self.factor, self.offset = factor, offset

    def forward(self, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        outputs = self.model(*inputs, **named) * self.factor + self.offset
        if not takes_no_padding(self.model):
            return outputs
        # An exported graph cannot raise an error, and the answer for a padded row would be wrong.
        is_padded = (inputs[1] if len(inputs) > 1 else named["attention_mask"]).amin(1) == 0
        return outputs.masked_fill(is_padded.view(-1, *[1] * (outputs.dim() - 1)), torch.nan)


def takes_no_padding(model: nn.Module) -> bool:
    return getattr(model, "takes_no_padding", False)


def as_served(model: nn.Module, output_scale: tuple[float, float]) -> nn.Module:
    """The model as the exported file has it."""
    return model if output_scale == (1, 0) and not takes_no_padding(model) else Served(model, *output_scale)
