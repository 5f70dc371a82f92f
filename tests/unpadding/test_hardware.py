import os
import platform
import subprocess
import sys

import pytest
import torch

from lightning_finetune.unpadding import hardware


@pytest.mark.parametrize(
    ("flags", "bf16", "onednn"),
    [
        pytest.param("sse4a avx2 avx512_f avx512_bf16", True, True, id="AMD Zen 4"),
        pytest.param("sse4a avx2", False, False, id="AMD Zen 3"),
        pytest.param("avx2 avx512_f", False, False, id="Intel Skylake"),
        pytest.param("avx512_f avx512_bf16 amx_bf16", True, False, id="Intel Sapphire Rapids"),
        pytest.param("", False, False, id="none listed"),
    ],
)
def test_flags_decide(monkeypatch, flags, bf16, onednn):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert (hardware.bf16_is_faster_on_cpu(), hardware.onednn_is_faster_than_blas()) == (bf16, onednn)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are flags of x86 processors")
def test_torch_knows_the_flags_by_these_names():
    assert {"sse4a", "avx512_f", "avx512_bf16", "amx_bf16"} <= set(torch.cpu.get_capabilities())


def test_the_users_malloc_settings_win(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    assert not hardware.keep_freed_memory()


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_stays_with_the_process():
    program = """
import psutil
from lightning_finetune.unpadding.hardware import keep_freed_memory
assert keep_freed_memory()
before = psutil.Process().memory_info().rss
block = b"x" * 2**27
del block
assert psutil.Process().memory_info().rss > before + 2**26
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_users_cache_size_wins(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DNNL_PRIMITIVE_CACHE_CAPACITY": "500"})
    hardware.forget_old_shapes()
    assert os.environ == {"DNNL_PRIMITIVE_CACHE_CAPACITY": "500"}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch sends GELU to oneDNN on x86 processors")
@pytest.mark.parametrize(("call", "generated"), [("", 100), ("forget_old_shapes()", 101)])
def test_code_is_generated_again_for_an_old_shape_but_not_for_a_recent_one(call, generated):
    program = f"""
import torch
from lightning_finetune.unpadding.hardware import forget_old_shapes
{call}
for tokens in [*range(1, 101), 80, 1]:
    torch.nn.functional.gelu(torch.ones(tokens, 8))
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert log.stdout.count("create:cache_miss,cpu,eltwise") == generated
