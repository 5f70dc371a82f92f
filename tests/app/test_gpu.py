import os
import subprocess
import sys

import pytest
import torch

from lightning_finetune.torchscript import access

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["bf16", "16"])
def test_mixed_precision_changes_only_the_rounding(command, quick, precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    arguments = [*quick, "trainer.accelerator=gpu", "trainer.devices=1", "trainer.max_epochs=10", "model.dropout=0"]
    exact = command(*arguments, "precision=32", into="exact").result
    rounded = command(*arguments, f"precision={precision}").result
    assert rounded["test"]["accuracy"] == pytest.approx(exact["test"]["accuracy"], abs=0.01)
    assert rounded["training"]["skipped_steps"] == 0


def test_a_file_trained_on_a_gpu_is_fp32_and_predicts_without_one(command, quick, reviews):
    run = command(*quick, "trainer.accelerator=gpu", "trainer.devices=1", "export.formats=[torchscript]")
    assert {weight.dtype for weight in access.load(str(run.folder / "model" / "model.pt")).parameters()} == {
        torch.float32
    }
    predict = [sys.executable, "-m", "lightning_finetune.app.predict_cli", run.folder / "model", reviews]
    done = subprocess.run(predict, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 305, done.stderr
