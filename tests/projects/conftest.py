import os
import sys
from importlib.util import find_spec

import pytest

# Only the venv of `make test-projects` has the packages.
HAS_PACKAGES = find_spec("darts") is not None
collect_ignore_glob = [] if HAS_PACKAGES else ["*.py"]

if HAS_PACKAGES:
    assert "huggingface_hub.constants" not in sys.modules, "it has read the environment already"
    os.environ |= {
        "HF_HUB_DISABLE_TELEMETRY": "1",  # trl reports each trainer that is made.
        "HF_HUB_OFFLINE": "1",  # sentence-transformers looks its base model up.
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "LIGHTLY_DID_VERSION_CHECK": "True",
        "RAY_USAGE_STATS_ENABLED": "0",  # neuralforecast imports Ray.
    }


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
