"""Saving a run as it goes, and resuming it."""

from dataclasses import dataclass
from typing import Annotated

from lightning_finetune.config_keys import POSITIVE, optional, whole


@dataclass(frozen=True)
class CheckpointSettings:
    every_n_steps: Annotated[int | None, "checkpoint.every_n_steps", optional(whole(1))]
    every_n_minutes: Annotated[float | None, "checkpoint.every_n_minutes", optional(POSITIVE)]
