"""The processes of a run acting as one. With a single process, each of these is a plain call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_finetune.callbacks.distributed import waiting_for_the_first
from lightning_finetune.errors import FineTuneError

T = TypeVar("T")


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_all(action: Callable[[], T]) -> T:
    """Run `action` everywhere. An error in one process is raised in all, so that none is left waiting."""
    try:
        result = action()
    except Exception as error:
        gather(error if isinstance(error, FineTuneError) else RuntimeError(f"Another process failed: {error!r}"))
        raise
    for failure in gather(None):
        if failure is not None:
            raise failure
    return result


def alone(action: Callable[[], T]) -> T | None:
    """Run `action` in the first process, however long it takes. The others get None, or its error."""

    def act_or_wait() -> T | None:
        with waiting_for_the_first(torch.device("cpu")):
            return action() if is_first() else None

    return on_all(act_or_wait)


def on_first(action: Callable[[], T]) -> T:
    """As `alone`, but all get the result."""
    result: Any = alone(action)
    return gather(result)[0]


def largest(*values: int) -> list[int]:
    """Of each value, over the processes."""
    return [int(value) for value in _reduce(values, dist.ReduceOp.MAX)]


def mean(value: float) -> float:
    return _reduce([value], dist.ReduceOp.SUM)[0] / dist.get_world_size() if dist.is_initialized() else value


def _reduce(values: Sequence[float], operation: Any) -> Sequence[float]:
    if not dist.is_initialized():
        return values
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.tolist()
