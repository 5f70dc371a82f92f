import os

import pytest
import torch

# The models are tiny and the tests run side by side, so more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
torch.manual_seed(0)  # For the tensors that are drawn while tests are collected.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws must not depend on the tests that its worker ran before."""
    torch.manual_seed(0)
