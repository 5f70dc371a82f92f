"""The devices that this machine can give a run."""

import os
from dataclasses import dataclass

import torch

from lightning_finetune.errors import ConfigError
from lightning_finetune.run.cluster import ClusterTask, launched_as_rank
from lightning_finetune.run.settings import Settings

_ALL_DEVICES = ("auto", -1)


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    # This node's devices, one process each.
    devices: list[int]
    nodes: int
    strategy: str

    @property
    def is_distributed(self) -> bool:
        return self.strategy != "auto"


def choose_hardware(settings: Settings, task: ClusterTask | None = None) -> Hardware:
    """Resolve every "auto", and refuse what the machine cannot run."""
    trainer, strategy = settings["trainer"], settings["strategy"]["name"]
    is_one_of_several = task is not None or launched_as_rank()
    asks_for_several = strategy != "auto" or trainer["devices"] not in (*_ALL_DEVICES, 1) or is_one_of_several
    accelerator = _accelerator(trainer["accelerator"], asks_for_several)
    if task is not None:
        devices, nodes = _devices_of_task(trainer, accelerator, task), task.count
    elif launched_as_rank():
        devices, nodes = _devices_under_torchrun(trainer, accelerator)
    else:
        devices, nodes = _devices(trainer["devices"], accelerator), trainer["num_nodes"]
    if strategy == "auto" and len(devices) * nodes > 1:
        strategy = "ddp"
    return Hardware(accelerator, devices, nodes, strategy)


def _accelerator(wanted: str, asks_for_several: bool) -> str:
    usable = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and not asks_for_several,
        "cpu": True,
    }
    present = [name for name in usable if usable[name]]
    if wanted == "auto" or (wanted == "gpu" and len(present) > 1):
        return present[0]
    if wanted not in present:
        raise ConfigError(f"trainer.accelerator={wanted}, but this machine offers only: {', '.join(present)}.")
    return wanted


def _devices(wanted: str | int | list[int], accelerator: str) -> list[int]:
    present = torch.cuda.device_count() if accelerator == "cuda" else 1
    if isinstance(wanted, list):
        devices = wanted
    else:
        devices = list(range(wanted if isinstance(wanted, int) and wanted > 0 else present))
    if not devices or len(set(devices)) < len(devices):
        raise ConfigError(f"trainer.devices={wanted} must name at least one device, and each once.")
    if accelerator != "cpu" and max(devices) >= present:
        raise ConfigError(f"trainer.devices={wanted}, but this machine has {present} of the kind {accelerator}.")
    return devices


def _devices_under_torchrun(trainer: Settings, accelerator: str) -> tuple[list[int], int]:
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // per_node
    devices = _devices(per_node if trainer["devices"] in _ALL_DEVICES else trainer["devices"], accelerator)
    if len(devices) != per_node or trainer["num_nodes"] not in (1, nodes):
        raise _contradicted(trainer, "torchrun", f"{nodes} x {per_node} processes")
    return devices, nodes


def _devices_of_task(trainer: Settings, accelerator: str, task: ClusterTask) -> list[int]:
    """A task that has a machine to itself takes its devices. Tasks that share one take a device each."""
    wanted = trainer["devices"]
    if task.per_machine == 1:
        if trainer["num_nodes"] not in (1, task.count):
            raise _contradicted(trainer, task.launcher, f"{task.count} tasks, one per node")
        return _devices(wanted, accelerator)
    asked_for = len(wanted) if isinstance(wanted, list) else wanted
    if wanted not in (*_ALL_DEVICES, 1) and task.count != asked_for * trainer["num_nodes"]:
        raise _contradicted(trainer, task.launcher, f"{task.count} tasks")
    # A task that sees a single GPU has had it bound by the cluster.
    if accelerator != "cuda" or torch.cuda.device_count() == 1:
        return [0]
    shared = _devices(wanted if isinstance(wanted, list) else "auto", accelerator)
    if task.local_rank >= len(shared):
        raise ConfigError(
            f"{task.launcher} started more tasks on this machine than it has GPUs ({len(shared)}).\n"
            "Start one task per GPU, or one per machine."
        )
    return [shared[task.local_rank]]


def _contradicted(trainer: Settings, launcher: str, started: str) -> ConfigError:
    return ConfigError(
        f"{launcher} started {started}, but trainer.num_nodes={trainer['num_nodes']} and "
        f"trainer.devices={trainer['devices']}.\nLeave both keys out: they then follow {launcher}."
    )
