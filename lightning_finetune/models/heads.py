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


class InUnit(nn.Module):
    """A model that learned standard scores, and answers in the file's own unit."""

    def __init__(self, model: nn.Module, factor: float, offset: float) -> None:
        super().__init__()
        self.model = model
        self.factor, self.offset = factor, offset

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs) * self.factor + self.offset


def as_served(model: nn.Module, output_scale: tuple[float, float]) -> nn.Module:
    """The model as the exported file has it."""
    return model if output_scale == (1, 0) else InUnit(model, *output_scale)
