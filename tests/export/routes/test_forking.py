import subprocess
import sys

import pytest
import torch

PROGRAM = """
import os, torch, lightning_finetune

def train():
    torch.ones((), requires_grad=True).exp().backward()

lightning_finetune.export_model(torch.nn.Linear(2, 2), "model.pt2", torch.ones(3, 2))
train()
if os.fork() == 0:
    train()
    print("trained", flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="autograd has threads for a real device")
def test_a_process_that_is_forked_after_an_export_can_train(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "trained\n", done.stderr
