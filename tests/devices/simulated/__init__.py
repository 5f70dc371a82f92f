"""A second device with no GPU: real numbers, an error on mixed devices, CUDA's autocast rules, and counted transfers.

Importing this builds sim.cpp once (g++, about a minute), and registers the device "sim" for the whole process.
Use it as `Trainer(**placement("bf16-mixed"))`. Its flash attention is a stand-in, and it shows nothing about speed,
cuDNN, NCCL or CUDA graphs.
"""

import ctypes
import hashlib
import subprocess
import types
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_finetune.own_files import atomic_path


def _build():
    source, torch_folder = Path(__file__).with_name("sim.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + bytes(torch_folder)).hexdigest()[:12]
    built = Path(__file__).parents[3] / ".cache" / f"libsim-{torch.__version__}-{digest}.so"
    compiling = ["g++", "-std=c++20", "-w", "-fPIC", "-shared", source, f"-I{torch_folder}/include"]
    linking = [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch_folder}/lib"]
    with FileLock(f"{built}.lock"):
        if not built.exists():
            with atomic_path(built) as scratch:
                subprocess.run([*compiling, *linking, "-o", scratch], check=True)
    return built


_library = ctypes.CDLL(str(_build()))
torch.utils.rename_privateuse1_backend("sim")
_module = types.ModuleType("sim")
vars(_module).update(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    is_initialized=lambda: True,
    get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
    set_rng_state=lambda *a: None,
    synchronize=lambda *a: None,
)
torch._register_device_module("sim", _module)
DEVICE = torch.device("sim", 0)


class Counts(NamedTuple):
    reads: int
    uploads: int
    unpinned_uploads: int
    operators: int

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    """What has happened so far."""
    return Counts(*map(_library.sim_count, range(4)))


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = (input_gates + hidden_gates).float() + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, gates


def _flash(
    q,
    k,
    v,
    cq,
    ck,
    mq,
    mk,
    dropout_p,
    is_causal,
    debug,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
    **_,
):
    """The contract of the variable-length kernel, in plain operators."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16) and q.dim() == 3
    assert cq.dtype == torch.int32 and cq.device == q.device
    torch._check(q.size(-1) % 8 == 0, lambda: "head_size must be a multiple of 8")
    at = torch.arange(len(q), device=q.device)
    row = (at[:, None] >= cq[None, 1:]).sum(1)
    allowed = row[:, None] == row
    if window_size_left is not None:
        allowed = allowed & (at[:, None] - at <= window_size_left) & (at - at[:, None] <= window_size_right)
    out = torch.nn.functional.scaled_dot_product_attention(
        *(t.transpose(0, 1) for t in (q, k, v)), allowed, dropout_p, scale=scale
    )
    return out.transpose(0, 1), *(q.new_empty(0) for _ in range(4))


def _convolution(pixels, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    """That of a vision transformer, which cuts a picture into patches."""
    assert list(stride) == list(weight.shape[2:]) and not any(padding) and not transposed and groups == 1
    patches = pixels.unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0])).permute(0, 2, 4, 1, 3, 5)
    return torch.nn.functional.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


_aten = torch.library.Library("aten", "IMPL")
_aten.impl("convolution", _convolution, "AutogradPrivateUse1")
_aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_aten.impl("_flash_attention_forward", _flash, "AutogradPrivateUse1")


def placement(precision="32-true"):
    """Arguments for a Trainer."""

    class Sim(Accelerator):
        setup_device = teardown = lambda *a: None
        parse_devices = staticmethod(lambda devices: 1)
        get_parallel_devices = staticmethod(lambda devices: [DEVICE])
        auto_device_count = staticmethod(lambda: 1)
        is_available = staticmethod(lambda: True)
        name = staticmethod(lambda: "sim")

    plugins = []
    if precision != "32-true":
        scaler = torch.amp.GradScaler("sim") if precision == "16-mixed" else None
        plugins = [MixedPrecision(precision, "sim", scaler)]
    return {"accelerator": Sim(), "devices": 1, "strategy": SingleDeviceStrategy(DEVICE), "plugins": plugins}


def with_hub_kernels(setattr_=setattr, *, stand_in=True, has_backward=True):
    """transformers sees the device as CUDA. Nothing is downloaded: a stand-in takes the place of the hub's GELU."""
    from kernels._internals.layer import layer
    from transformers.integrations import hub_kernels

    asked = []

    class Gelu(torch.nn.Module):
        can_torch_compile = True

        def forward(self, x):
            if x.is_cpu:
                raise NotImplementedError("Could not run the hub's gelu with arguments from the 'CPU' backend.")
            return torch.nn.functional.gelu(x if has_backward else x.detach())

    Gelu.has_backward = has_backward
    setattr_(hub_kernels, "get_device_type", lambda device: "cuda" if device.type == "sim" else device.type)
    setattr_(torch.cuda, "get_device_capability", lambda *a, **k: (8, 0))
    if stand_in:
        setattr_(layer, "_get_layer_memoize", lambda repo, cls: asked.append(str(repo)) or Gelu)
    return asked


def _storage_to_host(storage, _stock=torch.UntypedStorage.cpu):
    if storage.device.type != "sim":
        return _stock(storage)
    copy = torch.UntypedStorage(storage.nbytes())
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), storage.nbytes())
    return copy


torch.UntypedStorage.cpu = _storage_to_host
