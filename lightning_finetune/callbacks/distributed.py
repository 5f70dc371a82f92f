"""Keeping the processes of a distributed run in step, and the help that DDP and FSDP2 need for that."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.callbacks.packages import is_a

_REDUCED_PARAMETERS: WeakKeyDictionary[DistributedDataParallel, list[nn.Parameter]] = WeakKeyDictionary()
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.5


def sum_over_ranks(trainer: Trainer, values: Tensor) -> Tensor:
    """May change `values`. Lightning's `reduce` begins with a barrier, at which the host waits for its device."""
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return trainer.strategy.reduce(values, reduce_op="sum")
    torch.distributed.all_reduce(values)
    return values


@contextmanager
def waiting_for_the_first(device: torch.device) -> Iterator[None]:
    """The other processes leave this block when the first does, however late. The block must make no collective call.

    One long wait would end at the group's timeout. So there are many short ones, and the first's death still ends them.
    """
    if not torch.distributed.is_initialized():
        yield
    elif torch.distributed.get_rank() > 0:
        yield
        is_busy = torch.ones((), device=device)
        while is_busy.item():
            torch.distributed.broadcast(is_busy, 0)
    else:
        with in_background(partial(_send_signs_of_life, device)):
            yield


@contextmanager
def in_background(work: Callable[[threading.Event], None], threads: int = 1) -> Iterator[None]:
    """Run `work` beside the block. It has to return once its event says that the block has ended."""
    ended = threading.Event()
    workers = [threading.Thread(target=work, args=[ended], daemon=True) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        ended.set()
        for worker in workers:
            worker.join()


def _send_signs_of_life(device: torch.device, done: threading.Event) -> None:
    with suppress(RuntimeError):  # Another process has ended, as the next collective call will say.
        while not done.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE):
            torch.distributed.broadcast(torch.ones((), device=device), 0)
        torch.distributed.broadcast(torch.zeros((), device=device), 0)


def on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """For each flag, whether any process has set it. Every process must call this."""
    if trainer.world_size == 1:
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    return [count > 0 for count in sum_over_ranks(trainer, counts).tolist()]


def first_of_ranks(trainer: Trainer, message: str | None) -> str | None:
    """The message of the first process that has one, with its rank. Every process must call this."""
    if trainer.world_size == 1:
        return message
    messages: list[str | None] = [None] * trainer.world_size
    torch.distributed.all_gather_object(messages, message)
    return next((f"{text} [rank {rank}]" for rank, text in enumerate(messages) if text), None)


def follow_trainable_parameters(trainer: Trainer) -> None:
    """Wrap the model again if the trainable set has changed, since DDP averages only those it saw at the start.

    The first call must come before any change.
    """
    strategy, wrapper = trainer.strategy, trainer.strategy.model
    if not (is_a(strategy, "DDPStrategy") and isinstance(wrapper, DistributedDataParallel)):
        return
    trainable = [parameter for parameter in wrapper.module.parameters() if parameter.requires_grad]
    if list(map(id, _REDUCED_PARAMETERS.setdefault(wrapper, trainable))) != list(map(id, trainable)):
        wrapper._remove_autograd_hooks()  # the old wrapper may live on in a reference cycle
        strategy.model = wrapper.module
        strategy.configure_ddp()  # type: ignore[attr-defined]
        _REDUCED_PARAMETERS[strategy.model] = trainable  # type: ignore[index]


class UnusedParameters:
    """Lets DDP finish a backward pass that did not reach every parameter.

    `find_unused_parameters=True` would too, but it must be chosen before the first step and warns when all are used.
    """

    def __init__(self) -> None:
        self.borrowed: set[int] = set()
        """The ids of the parameters whose gradient came from other processes alone."""

    def backward(self, trainer: Trainer, run: Callable[[], Any]) -> None:
        wrapper = trainer.strategy.model
        self.borrowed = set()
        if not _waits_for_every_parameter(wrapper):
            run()
            return
        parameters = [parameter for parameter in _REDUCED_PARAMETERS[wrapper] if parameter.requires_grad]  # type: ignore[index]
        reached: set[int] = set()
        with ExitStack() as hooks:
            for weight in parameters:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda p: reached.add(id(p))))
            run()
        has_gradient = [parameter.grad is not None for parameter in parameters]
        if unreached := [parameter for parameter in parameters if id(parameter) not in reached]:
            sparse = {id(m.weight) for m in trainer.lightning_module.modules() if getattr(m, "sparse", None) is True}
            torch.autograd.backward(unreached, [_zeros(weight, id(weight) in sparse) for weight in unreached])
        for parameter, here, anywhere in zip(parameters, has_gradient, _anywhere(trainer, has_gradient), strict=True):
            if not anywhere:
                parameter.grad = None  # a zero would still let momentum and weight decay move it
            elif not here:
                self.borrowed.add(id(parameter))


def _anywhere(trainer: Trainer, flags: list[bool]) -> list[bool]:
    """`on_any_rank`, with no wait for the device in a process that knows the answer because it has set every flag."""
    if trainer.world_size == 1 or not all(flags):
        return on_any_rank(trainer, *flags)
    sum_over_ranks(trainer, torch.ones(len(flags), dtype=torch.float32, device=trainer.strategy.root_device))
    return flags


def _waits_for_every_parameter(wrapper: nn.Module | None) -> bool:
    return (
        isinstance(wrapper, DistributedDataParallel)
        and wrapper.require_backward_grad_sync
        and not (wrapper.find_unused_parameters or wrapper.static_graph)
    )


def _zeros(weight: Tensor, sparse: bool) -> Tensor:
    zeros = torch.zeros_like(weight)
    return zeros.to_sparse(1) if sparse else zeros


def mend_sharding(trainer: Trainer, intercept: Callable[[object, str, Callable[..., Any]], None]) -> None:
    """Help FSDP2 with RNNs, and with parameters that are frozen or unused. For a callback's `setup`, in any stage."""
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
