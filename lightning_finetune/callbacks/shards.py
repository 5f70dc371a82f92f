"""Where FSDP2 needs help: with RNNs, and with parameters that are frozen for a while or never used."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.callbacks.packages import is_a


def mend_sharding(trainer: Trainer, intercept: Callable[[object, str, Callable[..., Any]], None]) -> None:
    """For a callback's `setup`, in any stage."""
    if is_a(trainer.strategy, "ModelParallelStrategy"):
        intercept(trainer.strategy, "setup", _set_up_with_rnns_in_place)
        intercept(trainer.strategy, "load_checkpoint", partial(_load_sharded_checkpoint, trainer))


def _set_up_with_rnns_in_place(set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
    """On CUDA, an RNN moves its weights into one buffer, and so away from the memory that FSDP2 gathers into.

    It would compute with its first weights for good. One call is enough for that, so this outlasts the run.
    """
    for unit in _sharded_modules(trainer.lightning_module):
        for module in unit.modules():
            if isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = _leave_in_place
    set_up(trainer)


def _leave_in_place() -> None:
    """cuDNN then copies the weights at each call."""


def reshard(model: nn.Module) -> None:
    """FSDP2 may leave gathered copies in place after a call, and a change to those would be lost."""
    for module in _sharded_modules(model):
        module.reshard()


def follow_unfrozen_shards(model: nn.Module) -> None:
    """FSDP2 notes the gradient types of what is trainable at its first call. Gathering by hand makes it look again."""
    for module in _sharded_modules(model):
        module.unshard()
        module.reshard()


def _load_sharded_checkpoint(trainer: Trainer, load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """`ModelParallelStrategy.load_checkpoint`, for a checkpoint in which only some parameters have optimizer state.

    torch loads state for exactly the trainable parameters: it fails on one that had none, such as an unused one, and
    silently drops that of one which is frozen now. So for the time of loading, those with state are the trainable.
    """
    model = trainer.lightning_module
    is_fitting = trainer.state.fn == "fit" and trainer.optimizers
    saved = _names_with_state(model, Path(trainer.strategy.broadcast(path))) if is_fitting else None
    if not saved:
        return load(path, *args, **kwargs)
    reshard(model)
    trainable = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad = plain_name(name) in saved
    try:
        return load(path, *args, **kwargs)
    finally:
        for name, parameter in model.named_parameters():
            parameter.requires_grad = trainable[name]


def _names_with_state(model: nn.Module, path: Path) -> set[str]:
    if (path / ".metadata").is_file():
        from torch.distributed.checkpoint import FileSystemReader

        places = FileSystemReader(path).read_metadata().planner_data.values()
        return {plain_name(place[2]) for place in places if place[0].startswith("optimizer_") and place[1] == "state"}
    if not path.is_file():
        return set()  # Lightning says what is wrong with it
    states = torch.load(path, "cpu", weights_only=True, mmap=True).get("optimizer_states", [])
    names = [name for name, _ in model.named_parameters()]
    return {plain_name(names[key] if isinstance(key, int) else key) for state in states for key in state["state"]}


def _sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if any(base.__name__ == "FSDPModule" for base in type(module).__mro__)]
