"""The devices that this machine can give a run, and the precision that they can give it."""

import os
import re
import shutil
import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_finetune import console
from lightning_finetune.errors import ConfigError
from lightning_finetune.module.modes import is_recurrent
from lightning_finetune.run.machine import MachineSettings, ranks
from lightning_finetune.run.machine.cluster import ClusterTask, launched_as_rank
from lightning_finetune.unpadding.hardware import bf16_is_faster_on_cpu, is_ampere_or_later

_ALL_DEVICES = ("auto", -1)
# PyPI's torch is built for CUDA 13. This build serves older GPUs and older drivers.
_INSTALL_FOR_CUDA_12 = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
_INSTALL_FOR_CUDA_13 = _INSTALL_FOR_CUDA_12.replace("cu126", "cu130")
_OR_THE_CPU = "To train on the CPU, set trainer.accelerator=cpu."
# With fewer weights in products, the casts to bf16 cost a CPU more than the faster products save.
_FEWEST_WEIGHTS_FOR_CPU_BF16 = 256 * 1024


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


def choose_hardware(asked: MachineSettings, task: ClusterTask | None = None) -> Hardware:
    """Resolve every "auto", and refuse what the machine cannot run."""
    strategy = asked.strategy
    is_one_of_several = task is not None or launched_as_rank()
    asks_for_several = strategy != "auto" or asked.devices not in (*_ALL_DEVICES, 1) or is_one_of_several
    accelerator = _accelerator(asked.accelerator, asks_for_several)
    if launched_as_rank():
        devices, nodes = _devices_under_torchrun(asked, accelerator)
    elif task is not None:
        devices, nodes = _devices_of_task(asked, accelerator, task), task.count
    else:
        devices, nodes = _devices(asked.devices, accelerator), asked.num_nodes
    if accelerator == "cuda":
        _require_code_for(devices)
    if strategy == "auto" and len(devices) * nodes > 1:
        strategy = "ddp"
    return Hardware(accelerator, devices, nodes, strategy)


def _accelerator(wanted: str, asks_for_several: bool) -> str:
    usable = {
        "cuda": wanted != "cpu" and _has_cuda(),
        "mps": torch.backends.mps.is_available() and not asks_for_several,
        "cpu": True,
    }
    present = [name for name in usable if usable[name]]
    if wanted == "auto" or (wanted == "gpu" and len(present) > 1):
        return present[0]
    if wanted not in present:
        raise ConfigError(f"trainer.accelerator={wanted}, but this machine offers only: {', '.join(present)}.")
    return wanted


def _has_cuda() -> bool:
    """Where torch cannot use a GPU that is there, it only says no, and the run would crawl on the CPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
        # This asks the driver itself. torch warns only once in a process.
        count = torch.cuda.device_count()
    said = " ".join(str(warning.message).partition(" (Triggered")[0] for warning in caught)
    if count or ("too old" in said and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")):
        raise ConfigError(
            f"torch {torch.__version__} cannot use this machine's GPU. {said}\nIf `nvidia-smi` shows a CUDA version "
            f"below {torch.version.cuda}, the driver is too old. Update it, or install a torch for it:\n"
            f"  {_INSTALL_FOR_CUDA_12}\n{_OR_THE_CPU}"
        )
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        console.say(
            f"This machine has NVIDIA's driver, but torch {torch.__version__} is built for the CPU alone. To use a "
            f"GPU:\n  {_INSTALL_FOR_CUDA_13}"
        )
    return False


def _require_code_for(devices: list[int]) -> None:
    """torch would fail at the first kernel. Code for sm_80 runs on any 8.x, and that for compute_80 on all later."""
    named = [re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]  # AMD's are gfx.
    built = [(found[1], (int(found[2]), int(found[3]))) for found in named if found]
    for index in devices if built else ():
        own = torch.cuda.get_device_capability(index)
        if not any(version <= own and (kind == "compute" or version[0] == own[0]) for kind, version in built):
            is_old = own < min(version for _, version in built)
            raise ConfigError(
                f"torch {torch.__version__} has no code for GPU {index}, whose compute capability is {own[0]}.{own[1]}."
                f" Install one that has:\n  {_INSTALL_FOR_CUDA_12 if is_old else _INSTALL_FOR_CUDA_13}\n"
                f"Or name other GPUs, as in trainer.devices=[1]. {_OR_THE_CPU}"
            )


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


def _devices_under_torchrun(asked: MachineSettings, accelerator: str) -> tuple[list[int], int]:
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // per_node
    devices = _devices(per_node if asked.devices in _ALL_DEVICES else asked.devices, accelerator)
    if len(devices) != per_node or asked.num_nodes not in (1, nodes):
        raise _contradicted(asked, "torchrun", f"{nodes} x {per_node} processes")
    return devices, nodes


def _devices_of_task(asked: MachineSettings, accelerator: str, task: ClusterTask) -> list[int]:
    """A task that has a machine to itself takes its devices. Tasks that share one take a device each."""
    wanted = asked.devices
    if task.per_machine == 1:
        if asked.num_nodes not in (1, task.count):
            raise _contradicted(asked, task.launcher, f"{task.count} tasks, one per node")
        return _devices(wanted, accelerator)
    asked_for = len(wanted) if isinstance(wanted, list) else wanted
    if wanted not in (*_ALL_DEVICES, 1) and task.count != asked_for * asked.num_nodes:
        raise _contradicted(asked, task.launcher, f"{task.count} tasks")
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


def _contradicted(asked: MachineSettings, launcher: str, started: str) -> ConfigError:
    return ConfigError(
        f"{launcher} started {started}, but trainer.num_nodes={asked.num_nodes} and "
        f"trainer.devices={asked.devices}.\nLeave both keys out: they then follow {launcher}."
    )


def require_precision(mode: str, hardware: Hardware) -> None:
    possible = {"auto": "auto", "32-true": "32"}
    if hardware.accelerator != "cuda" or _gpus_have_bf16(hardware):
        possible["bf16-mixed"] = "bf16"
    if hardware.accelerator not in ("cpu", "mps"):
        possible["16-mixed"] = "16"
    if mode not in possible:
        raise ConfigError(
            f"precision={mode.partition('-')[0]} cannot run on this machine's {hardware.accelerator.upper()}. "
            f"It can run: {', '.join(f'precision={name}' for name in possible.values())}."
        )


def choose_precision(mode: str, hardware: Hardware, model: nn.Module) -> str:
    """All processes of a job must call this. Where their machines differ, they take what each can run."""
    if mode != "auto":
        return mode
    choices = ranks.gather(_fastest_here(hardware, model))
    return next(each for each in ("32-true", "16-mixed", "bf16-mixed") if each in choices)


def _fastest_here(hardware: Hardware, model: nn.Module) -> str:
    if hardware.accelerator == "cuda":
        # Under bf16, autocast runs cuDNN's RNNs in fp16, with no loss scaling to keep their gradients from vanishing.
        if any(map(is_recurrent, model.modules())):
            return "32-true"
        if _gpus_have_bf16(hardware):
            return "bf16-mixed"
        return "32-true" if hardware.strategy == "fsdp2" else "16-mixed"
    weights = sum(map(_weights_that_gain_from_bf16, model.modules()))
    worth_it = hardware.accelerator == "cpu" and weights >= _FEWEST_WEIGHTS_FOR_CPU_BF16 and bf16_is_faster_on_cpu()
    return "bf16-mixed" if worth_it else "32-true"


def _weights_that_gain_from_bf16(layer: nn.Module) -> int:
    """Networks of depthwise and 1 x 1 convolutions, such as MobileNet, are slower in bf16."""
    if not isinstance(layer, nn.Linear | nn.Conv2d) or is_lazy(layer.weight):
        return 0
    gains = isinstance(layer, nn.Linear) or (layer.groups == 1 and layer.kernel_size != (1, 1))
    return layer.weight.numel() if gains else 0


def _gpus_have_bf16(hardware: Hardware) -> bool:
    return all(is_ampere_or_later(torch.device("cuda", index)) for index in hardware.devices)
