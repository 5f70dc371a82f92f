import os
from importlib.util import find_spec

# Only the venv of `make test-projects` has the packages of tests/projects. Some read these when they are imported.
HAS_PROJECTS = find_spec("darts") is not None
if HAS_PROJECTS:
    os.environ |= {
        "HF_HUB_DISABLE_TELEMETRY": "1",  # trl reports each trainer that is made.
        "HF_HUB_OFFLINE": "1",  # sentence-transformers looks its base model up.
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "LIGHTLY_DID_VERSION_CHECK": "True",
        "RAY_USAGE_STATS_ENABLED": "0",  # neuralforecast imports Ray.
    }
