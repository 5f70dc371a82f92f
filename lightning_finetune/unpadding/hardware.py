"""What this processor does fast. Answers come from its flags, not from a timing, so every run chooses the same."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# oneDNN's own cache of generated code, and that of ideep, through which torch calls it. Each holds 1,024 by default.
_CACHE_CAPACITIES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_SHAPES_OF_ONE_LAYER = 64  # with room for LoRA's, and for those of attention in bf16


def bf16_is_faster_on_cpu() -> bool:
    """Whether the processor multiplies bf16 natively. Emulated bf16 is slower than fp32."""
    return _has_onednn() and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def onednn_is_faster_than_blas() -> bool:
    """Whether fp32 products should go to oneDNN. On AMD with AVX-512, MKL, torch's default, has half its rate."""
    is_such_an_amd = all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))  # Intel's lack SSE4a.
    return _has_onednn() and torch.backends.mkl.is_available() and is_such_an_amd


def is_ampere_or_later(gpu: torch.device) -> bool:
    """Whether this GPU has native bf16 and flash attention. AMD's report 9.0 and more."""
    return torch.cuda.get_device_capability(gpu.index) >= (8, 0)


def computing_dtype(device: torch.device, dtype_of_weights: torch.dtype) -> torch.dtype:
    has_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device.type)  # for torch 2.11
    if has_autocast and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype_of_weights


def keep_freed_memory() -> bool:
    """Have glibc reuse freed tensors' memory, which it would hand back and fault in again at every step.

    It holds for the whole process, so it is for a program to call, and `unpad` does not. Returns whether it took
    effect: it does nothing with another C library, or where the environment already tunes malloc.
    """
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & set(os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_THRESHOLD, 2**28) and mallopt(_M_TRIM_THRESHOLD, 2**31 - 1))


def forget_old_shapes() -> None:
    """Have oneDNN keep generated code for the latest shapes only, unless the environment says how many to keep.

    Each token count brings new code, whose small blocks lie scattered over the heap and split the space that tensors
    need. oneDNN reads the limit once per process, so call this before the first forward pass, and before `unpad`.
    """
    if not {*_CACHE_CAPACITIES, "DNNL_PRIMITIVE_CACHE_CAPACITY"} & set(os.environ):
        os.environ.update(dict.fromkeys(_CACHE_CAPACITIES, str(_SHAPES_OF_ONE_LAYER)))


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
