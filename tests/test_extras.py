import os
import subprocess
import sys

import pytest

from lightning_finetune import ConfigError
from lightning_finetune.extras import import_extra


def test_a_missing_package_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ConfigError, match=r"(?s)The baseline needs scikit-learn.*pip install scikit-learn"):
        import_extra("sklearn", "text", "The baseline")


@pytest.mark.parametrize(("chosen", "seen"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnxruntime_loads_unless_the_user_chose(chosen, seen, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; print(os.environ['ORT_DISABLE_TELEMETRY'])")
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from lightning_finetune.extras import import_onnxruntime\n"
        "import_onnxruntime('A test'); print('torch' in sys.modules)"
    )
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    said = subprocess.check_output([sys.executable, "-c", code], env=others | chosen, text=True)
    assert said.split() == [seen, "False"]
