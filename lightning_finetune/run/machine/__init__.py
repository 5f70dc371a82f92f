"""Where a job runs: its devices and their precision, the cluster, the ranks, and the signals that stop it."""

from dataclasses import dataclass
from typing import Annotated

from lightning_finetune.config_keys import NO_LIMIT, either, list_of, one_of, whole

_DEVICES = either(either(whole(1), NO_LIMIT), either(list_of(whole(0)), one_of("auto")))


@dataclass(frozen=True)
class MachineSettings:
    accelerator: Annotated[str, "trainer.accelerator", one_of("auto", "cpu", "gpu", "cuda", "mps")]
    devices: Annotated[str | int | list[int], "trainer.devices", _DEVICES]
    num_nodes: Annotated[int, "trainer.num_nodes", whole(1)]
    strategy: Annotated[str, "strategy.name", one_of("auto", "ddp", "fsdp2")]
    precision: Annotated[str, "precision.mode", one_of("auto", "32-true", "bf16-mixed", "16-mixed")]
