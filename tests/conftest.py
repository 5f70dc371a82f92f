import os

import pytest
import torch

# The models are tiny and the tests run side by side, so more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
torch.manual_seed(0)  # For the tensors that are drawn while tests are collected.


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-device",
        action="store_true",
        help="where there is no GPU, run the tests marked gpu on a simulated device. Use it with -m gpu",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or item.config.option.simulated_device):
        pytest.skip("needs a CUDA device, or --simulated-device")


@pytest.fixture
def device(monkeypatch):
    """For tests marked gpu."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    from tests.devices import simulated

    monkeypatch.setattr("lightning_finetune.unpadding.attention.has_flash_attention", lambda device: True)
    return simulated.DEVICE


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws must not depend on the tests that its worker ran before."""
    torch.manual_seed(0)
