"""This file imports no library, since the process that hands tests out to workers needs none. See fixtures.py."""

import atexit
import gc
import os
import sys

# The models are tiny and the tests run side by side, so more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Whatever the machine has set, the loggers of the tests stay on it.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Else Inductor tries out each set of vector instructions, with a compiler and a new Python for each.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
gc.set_threshold(300_000)


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-device",
        action="store_true",
        help="where there is no GPU, run the tests marked gpu on a simulated device. Use it with -m gpu",
    )


def pytest_configure(config):
    if not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.fixtures")


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure(config):
    if hasattr(config, "workerinput"):  # It has reported, and would spend seconds on taking the libraries apart.
        atexit._run_exitfuncs()
        sys.stderr.flush()
        os._exit(0)
    gc.unfreeze()  # Some libraries report what is still there at the exit as a leak.
