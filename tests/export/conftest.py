from contextlib import nullcontext

import pytest

from lightning_finetune.export import exporter


@pytest.fixture(scope="session")
def verifier():
    with exporter.Verifier() as running:
        yield running


@pytest.fixture
def shared_process(verifier, monkeypatch):
    """All exports verify in one other process: starting it takes longer than they do."""
    monkeypatch.setattr(exporter, "Verifier", lambda: nullcontext(verifier))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"
