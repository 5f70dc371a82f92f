"""All that the checks know of the loop around them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer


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

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def is_manual(self) -> bool:
        """Whether the user's own code runs the backward pass and steps the optimizers."""

    def schedule_of(self, optimizer: Optimizer) -> Schedule | None: ...

    def replicated_weights(self) -> list[Tensor]:
        """The weights of which every process should hold the same copy, or its share."""
