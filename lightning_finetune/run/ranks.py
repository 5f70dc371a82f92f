"""The processes of a run acting as one. With a single process, each of these is a plain call."""

import atexit
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_finetune.errors import FineTuneError
from lightning_finetune.run.cluster import launched_as_rank
from lightning_finetune.run.devices import Hardware

T = TypeVar("T")


def connect(hardware: Hardware) -> None:
    """Join the other processes before Lightning would, so that they can agree on the output folder."""
    if not (hardware.is_distributed and launched_as_rank()) or dist.is_initialized():
        return
    if hardware.accelerator == "cuda":
        torch.cuda.set_device(hardware.devices[dist.get_node_local_rank()])
    has_nccl = hardware.accelerator == "cuda" and dist.is_nccl_available()  # Windows has none.
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    atexit.register(dist.destroy_process_group)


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
    """Run `action` everywhere. An error of ours in one process is raised in all, so that none is left waiting."""
    try:
        result = action()
    except FineTuneError as error:
        gather(error)
        raise
    for failure in gather(None):
        if failure is not None:
            raise failure
    return result


def on_first(action: Callable[[], T]) -> T:
    """Run `action` in the first process alone. All get its result, or its error."""
    result: Any = on_all(action if is_first() else lambda: None)
    return gather(result)[0]


def largest(value: int) -> int:
    return int(_reduce(value, dist.ReduceOp.MAX))


def mean(value: float) -> float:
    return _reduce(value, dist.ReduceOp.SUM) / dist.get_world_size() if dist.is_initialized() else value


def _reduce(value: float, operation: Any) -> float:
    if not dist.is_initialized():
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.item()
