"""Checking the arguments of FineTuneModule, so that all mistakes are named at once."""

import math
from numbers import Real
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_finetune.autograd.parameters import require_patterns
from lightning_finetune.errors import ConfigError

HOW_TO_LOAD = (
    "A checkpoint holds the weights but no code, so pass load_from_checkpoint what you passed at first, as in "
    "FineTuneModule.load_from_checkpoint(path, model=model, loss=loss)."
)


def check_arguments(model: Any, loss: Any, optimizer: Any, scheduler: Any, metrics: Any, rates: Any) -> None:
    problems = []
    if model is None:
        problems.append(f"model is missing.\n{HOW_TO_LOAD}")
    elif not isinstance(model, nn.Module):
        problems.append(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        problems.append(f"loss must be a function or an instance, such as torch.nn.CrossEntropyLoss(), not {loss!r}.")
    if optimizer is not None and not callable(optimizer):
        problems.append("optimizer must be a callable that makes one, such as partial(torch.optim.AdamW, lr=1e-4).")
    if scheduler is not None and not callable(scheduler):
        problems.append("scheduler must be a callable that makes one, such as partial(LinearLR, total_iters=100).")
    if not hasattr(metrics, "items") or not all(isinstance(metric, Metric) for _, metric in metrics.items()):
        problems.append('metrics must map names to torchmetrics metrics, such as {"accuracy": BinaryAccuracy()}.')
    require_patterns(rates, "learning_rates", '{"head.*": 1e-3}')
    for pattern, rate in rates.items():
        if not isinstance(rate, Real) or not math.isfinite(rate) or rate < 0:
            problems.append(f"learning_rates: '{pattern}' needs a finite number of at least 0, not {rate!r}.")
    if problems:
        raise ConfigError("\n".join(f"FineTuneModule: {problem}" for problem in problems))
