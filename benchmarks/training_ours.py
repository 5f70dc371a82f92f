"""One turn of ours. training.py starts it: it reads FOLDER/job.json and writes rates.json."""

import json
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from benchmarks.plain_settings import settings_of
from lightning_finetune.commands.launch import launch

PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class LastEpochClock(Callback):
    """Times the steps and their data loading, as the rivals' clock does."""

    seconds = None

    def on_train_epoch_start(self, trainer, module):
        self.start = now()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_last_batch:
            LastEpochClock.seconds = now() - self.start


def our_rate(job, folder, compiled):
    settings = {
        "model.name": job["model"],
        "data.tokenizer": job["model"],
        "data.path": str(folder / "train.csv"),
        "data.validation_path": str(folder / "validation.csv"),
        "data.test_path": str(folder / "test.csv"),
        "data.batch_size": job["batch_size"],
        "data.max_length": job["max_length"],
        "compile": compiled,
        "trainer.accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "trainer.max_epochs": 2 if compiled else 1,  # The first epoch compiles, and is not timed.
        "precision.mode": PRECISIONS[job["precision"]],
        "callbacks.clock._target_": "__main__.LastEpochClock",
        "export.formats": [],
        "output_dir": str(folder / "ours"),
        "overwrite": True,
    }
    launch(settings_of("bert_reviews", settings))
    result = json.loads((folder / "ours" / "result.json").read_text())
    trained = result["data"]["splits"]["train"]
    if trained != len(job["rows"]):
        sys.exit(f"Our run trained on {trained} of {len(job['rows'])} rows, so the figures do not compare.")
    fallbacks = [warning for warning in result["warnings"] if warning.startswith(("compile=true", "unpad"))]
    if fallbacks:
        sys.exit(f"Our run did not take the path that is to be timed: {fallbacks}")
    return trained / LastEpochClock.seconds


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    rate = our_rate(json.loads((folder / "job.json").read_text()), folder, compiled=name == "ours_compiled")
    (folder / "rates.json").write_text(json.dumps({name: rate}))
