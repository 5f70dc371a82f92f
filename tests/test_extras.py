import sys

import pytest

from lightning_finetune import ConfigError
from lightning_finetune.extras import import_extra


def test_a_missing_package_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ConfigError, match=r"(?s)The baseline needs scikit-learn.*pip install scikit-learn"):
        import_extra("sklearn", "text", "The baseline")
