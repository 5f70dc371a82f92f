import pytest

from tests import HAS_PROJECTS

collect_ignore_glob = [] if HAS_PROJECTS else ["*.py"]

if HAS_PROJECTS:
    from huggingface_hub import constants

    assert constants.HF_HUB_OFFLINE and constants.HF_HUB_DISABLE_TELEMETRY, "it has read the environment too early"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
