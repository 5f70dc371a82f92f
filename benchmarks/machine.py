"""What a figure is measured on."""

import os
import platform
import sys

import torch

from lightning_finetune.unpadding.hardware import bf16_is_faster_on_cpu, is_ampere_or_later

_WIDEST_FIRST = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 and bf16", "avx512_f": "AVX-512", "avx2": "AVX2"}


def processor():
    capabilities = torch.cpu.get_capabilities()
    name = capabilities.get("cpu_name") or platform.machine()
    return next((f"{name} with {title}" for flag, title in _WIDEST_FIRST.items() if capabilities.get(flag)), name)


def hardware():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} threads of {processor()}"


def on_one_gpu_at_most():
    """The environment of a contender."""
    return {**os.environ, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}


def python_of(checkout):
    own = checkout.resolve() / ".venv/bin/python"
    return own if own.exists() else sys.executable


def default_precision():
    """What `precision=auto` picks for an encoder such as MiniLM."""
    if torch.cuda.is_available():
        return "bf16" if is_ampere_or_later(torch.device("cuda", 0)) else "16"
    return "bf16" if bf16_is_faster_on_cpu() else "32"
