import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore")

EXPECTED = {
    "inference_tensors": [
        "Stock Lightning: Inference tensors cannot be saved for backward",
        r"With CloneInferenceTensors: accuracy (0\.9|1\.0)",
    ],
    "weight_views": [
        "Stock Lightning: Output 0 of Unbind.* is a view",
        r"With GradientCollector: 'penalized\[0\]' keeps a view",
        r"With Regularize: mean weight 0\.500",
    ],
    "nan_and_missing_gradients": [
        "Stock Lightning: 178 weights are NaN",
        "With GradientCollector: 0 weights are NaN, 1 step skipped",
        r"Stock Lightning: the encoder moved by 0\.0",
        r"'encoder' ran under torch.no_grad\(\) \(nan_and_missing_gradients.py:\d+\)",
    ],
    "watch_a_loop": [r"Stopped: 'encoder.weight' and 1 more", r"torch.no_grad\(\) \(watch_a_loop.py:\d+\)"],
    "add_a_callback": [r"Last gradient norm: 0\.\d*[1-9]"],
    "unfreeze_image_model": [r"Accuracy on the new task: (0\.9|1\.0)", "unchanged: True"],
    "own_image_model": [r"uint8 \[batch, height, width, 3\]", "large photo: True"],
    "hand_written_loop": [r"Accuracy: (0\.9|1\.0)"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    for pattern in EXPECTED[name]:
        assert re.search(pattern, output), output
