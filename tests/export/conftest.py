import pytest


@pytest.fixture
def shared_process():
    """Every test has it."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"
