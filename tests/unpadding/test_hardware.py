import os
import platform
import subprocess
import sys

import pytest
import torch

from lightning_finetune.unpadding import hardware


@pytest.fixture
def cpu_info(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(hardware, "_processor_traits", hardware._processor_traits.__wrapped__)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    return tmp_path / "cpuinfo"


@pytest.mark.parametrize(
    ("vendor", "flags", "bf16", "onednn"),
    [
        ("AuthenticAMD", "avx2 avx512f avx512_bf16", True, True),
        ("AuthenticAMD", "avx2", False, False),
        ("GenuineIntel", "avx2 avx512f", False, False),
        ("GenuineIntel", "avx512f avx512_bf16 amx_bf16", True, False),
    ],
)
def test_flags_decide(cpu_info, vendor, flags, bf16, onednn):
    cpu_info.write_text(f"processor\t: 0\nvendor_id\t: {vendor}\nflags\t\t: fpu {flags}\n\nprocessor\t: 1\n")
    assert (hardware.bf16_is_faster_on_cpu(), hardware.onednn_is_faster_than_blas()) == (bf16, onednn)


def test_a_system_that_lists_no_flags_gets_torchs_defaults(cpu_info):
    assert not hardware.bf16_is_faster_on_cpu()
    assert not hardware.onednn_is_faster_than_blas()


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
