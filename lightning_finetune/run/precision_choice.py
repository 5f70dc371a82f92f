"""The precision that a run's devices can give it."""

import torch
from torch import nn

from lightning_finetune.errors import ConfigError
from lightning_finetune.module.modes import is_recurrent
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.unpadding.hardware import bf16_is_faster_on_cpu, is_ampere_or_later

# In narrower layers, the casts to bf16 cost a CPU more than its faster products save.
_SMALLEST_LAYER_FOR_CPU_BF16 = 256 * 1024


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
    widest = max((part.weight.numel() for part in model.modules() if isinstance(part, nn.Linear)), default=0)
    worth_it = hardware.accelerator == "cpu" and widest >= _SMALLEST_LAYER_FOR_CPU_BF16 and bf16_is_faster_on_cpu()
    return "bf16-mixed" if worth_it else "32-true"


def _gpus_have_bf16(hardware: Hardware) -> bool:
    return all(is_ampere_or_later(torch.device("cuda", index)) for index in hardware.devices)
