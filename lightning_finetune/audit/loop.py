"""All that the checks know of the loop around them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_finetune.audit.living import living
from lightning_finetune.autograd.parameters import optimized_parameters
from lightning_finetune.errors import ConfigError

# Their `module` is the model, whose names the user knows.
_WRAPPERS = frozenset({"DataParallel", "DistributedDataParallel", "_FabricModule"})
_MOST_OPTIMIZERS = 16  # a step may make a new one each time


class Schedule(NamedTuple):
    """A scheduler that the loop has been given."""

    scheduler: object
    interval: str
    """It steps with each "step" or each "epoch"."""
    monitor: str | None
    """The score that it waits for, if it waits for a plateau."""


class Loop(Protocol):
    model: nn.Module
    prefix: str
    """The level of `model` that messages and patterns leave out of its names."""
    is_lightning: bool
    """Only then may advice name the Trainer or a callback."""
    is_compiled: bool
    """Whether compiled code around the model hides its calls."""

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int | None: ...

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def is_manual(self) -> bool:
        """Whether the user's own code runs the backward pass and steps the optimizers."""

    def schedule_of(self, optimizer: Optimizer) -> Schedule | None: ...

    def how_to_allow(self, ignore: str) -> str:
        """Advice for a cut that is meant. `ignore` is the argument that covers it."""

    def replicated_weights(self) -> list[Tensor]:
        """The weights of which every process should hold the same copy, or its share."""


class PlainLoop:
    """Any loop, as far as it can be observed. Several models become the parts of one."""

    is_lightning, is_compiled, is_manual, epoch = False, False, True, None

    def __init__(self, given: Any) -> None:
        self.prefix, self.step = "", 0
        self.optimizers: list[Optimizer] = []
        """Those that have stepped."""
        self.models: list[nn.Module] = []
        self.model: nn.Module = nn.Module()
        self._wrappers: list[DistributedDataParallel] | None = None
        if isinstance(given, nn.Module) or not isinstance(given, Iterable):
            self.model = _unwrapped(given)
            self.models.append(self.model)
        else:
            for name, model in given.items() if isinstance(given, Mapping) else ((None, each) for each in given):
                self.add(model, name)

    @property
    def rank(self) -> int:
        return torch.distributed.get_rank() if self.world_size > 1 else 0

    @property
    def world_size(self) -> int:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_world_size() if is_distributed else 1

    def add(self, model: nn.Module, name: str | None) -> nn.Module:
        self.models.append(model := _unwrapped(model))
        if name == "":
            name = self.prefix = "_"
        self.model.add_module(name or str(len(self.models) - 1), model)
        return model

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if all(optimizer is not other for other in self.optimizers):
            self.optimizers = [*self.optimizers, optimizer][-_MOST_OPTIMIZERS:]

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return not set(map(id, self.model.parameters())).isdisjoint(map(id, optimized_parameters(optimizer)))

    def schedule_of(self, optimizer: Optimizer) -> None:
        return None

    def how_to_allow(self, ignore: str) -> str:
        return f"pass {ignore}"

    def replicated_weights(self) -> list[Tensor]:
        if self._wrappers is None:  # a trainer makes its own, out of sight
            self._wrappers = [each for each in living(DistributedDataParallel) if self._is_spread_by(each)]
        averaged = {id(weight) for wrapper in self._wrappers for weight in averaged_weights(wrapper)}
        return [weight for weight in self.model.parameters() if id(weight) in averaged]

    def _is_spread_by(self, wrapper: DistributedDataParallel) -> bool:
        is_ours = not set(map(id, wrapper.parameters())).isdisjoint(map(id, self.model.parameters()))
        return is_ours and wrapper.process_group.size() == self.world_size


def averaged_weights(wrapper: DistributedDataParallel) -> list[Tensor]:
    return [weight for name, weight in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore]


def _unwrapped(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The checks need the model, a torch.nn.Module, not a {type(model).__name__}.")
    while type(model).__name__ in _WRAPPERS:
        model = model.module
    return model
