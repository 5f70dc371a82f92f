"""The devices and the precision that this machine can give a run."""

import os
from dataclasses import dataclass

import torch
from torch import nn

from lightning_finetune.app.settings import Settings
from lightning_finetune.errors import ConfigError
from lightning_finetune.unpadding.hardware import bf16_is_faster_on_cpu

# In narrower layers, the casts to bf16 cost a CPU more than its faster products save.
_SMALLEST_LAYER_FOR_CPU_BF16 = 256 * 1024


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


def launched_as_rank() -> bool:
    """Whether torchrun, or our own launcher, started this process."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))


def choose_hardware(settings: Settings) -> Hardware:
    """Resolve every "auto", and refuse what the machine cannot run."""
    trainer, strategy = settings["trainer"], settings["strategy"]["name"]
    asks_for_several = strategy != "auto" or trainer["devices"] not in ("auto", -1, 1) or launched_as_rank()
    accelerator = _accelerator(trainer["accelerator"], asks_for_several)
    devices, nodes = _devices(trainer["devices"], accelerator), trainer["num_nodes"]
    if launched_as_rank():
        per_node, in_all = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        if trainer["devices"] in ("auto", -1):
            devices = _devices(per_node, accelerator)
        if len(devices) != per_node or nodes not in (1, in_all // per_node):
            raise ConfigError(
                f"torchrun started {in_all // per_node} x {per_node} processes, but trainer.num_nodes={nodes} and "
                f"trainer.devices={trainer['devices']}.\nLeave both keys out: they then follow torchrun."
            )
        nodes = in_all // per_node
    if strategy == "auto" and len(devices) * nodes > 1:
        strategy = "ddp"
    _require_precision(settings["precision"]["mode"], accelerator)
    return Hardware(accelerator, devices, nodes, strategy)


def choose_precision(mode: str, hardware: Hardware, model: nn.Module) -> str:
    if mode != "auto":
        return mode
    if hardware.accelerator == "cuda":
        if _cuda_has_bf16():
            return "bf16-mixed"
        return "32-true" if hardware.strategy == "fsdp2" else "16-mixed"
    widest = max((part.weight.numel() for part in model.modules() if isinstance(part, nn.Linear)), default=0)
    worth_it = hardware.accelerator == "cpu" and widest >= _SMALLEST_LAYER_FOR_CPU_BF16 and bf16_is_faster_on_cpu()
    return "bf16-mixed" if worth_it else "32-true"


def _accelerator(wanted: str, asks_for_several: bool) -> str:
    present = ["cuda"] * torch.cuda.is_available()
    present += ["mps"] * (torch.backends.mps.is_available() and not asks_for_several) + ["cpu"]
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


def _require_precision(mode: str, accelerator: str) -> None:
    possible = {"auto": "auto", "32-true": "32"}
    if accelerator != "cuda" or _cuda_has_bf16():
        possible["bf16-mixed"] = "bf16"
    if accelerator == "cuda":
        possible["16-mixed"] = "16"
    if mode not in possible:
        raise ConfigError(
            f"precision={mode.partition('-')[0]} cannot run on this machine's {accelerator.upper()}. "
            f"It can run: {', '.join(f'precision={name}' for name in possible.values())}."
        )


def _cuda_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)
