"""Imports of optional packages, with the install command when one is missing."""

import importlib
import os
from types import ModuleType

from lightning_finetune.errors import ConfigError

_PACKAGE_OF_MODULE = {"sklearn": "scikit-learn", "PIL": "pillow", "pillow_heif": "pillow-heif"}


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, which `purpose` (such as "Reading Parquet") needs and the given extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        package = _PACKAGE_OF_MODULE.get(missing, missing)
        raise ConfigError(
            f"{purpose} needs {package}, which is not installed.\n"
            f'Install it with: pip install {package}  (or, in a checkout: pip install ".[{extra}]")'
        ) from error


def import_onnxruntime(purpose: str) -> ModuleType:
    """Import onnxruntime with its telemetry off, here and in child processes, unless the user has set the variable."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx", purpose)
