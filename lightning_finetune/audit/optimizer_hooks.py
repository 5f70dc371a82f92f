"""Hearing of the steps of optimizers that nobody hands to us."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_finetune.introspect.sites import frames, module_of

Hook = Callable[[Optimizer], None]


@contextmanager
def around_updates(before: Hook, after: Hook) -> Iterator[None]:
    """Calls them for each step of any optimizer. `before` has the gradients, so it follows each run of a closure."""

    def enter(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _counts():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            before(optimizer)
            return None

        def told(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            before(optimizer)
            return loss

        return ((args[0], told, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": told})

    def leave(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _counts():
            after(optimizer)

    with register_optimizer_step_pre_hook(enter), register_optimizer_step_post_hook(leave):
        yield


def _counts() -> bool:
    """An optimizer may step another, or call the step of its base class. Only the outermost counts."""
    if torch.compiler.is_compiling():
        return False
    in_optimizers = [frame.f_code.co_name for frame, _ in frames() if module_of(frame) == Optimizer.__module__]
    return in_optimizers.count("wrapper") <= 1
