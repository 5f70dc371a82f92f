"""What the tests of the commands read from a run."""

import csv
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

TRAIN_PY = Path(__file__).parents[2] / "train.py"
TRAIN = [sys.executable, str(TRAIN_PY)]


@dataclass
class Run:
    folder: Path
    output: str = ""

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def checkpoint(self, name="last"):
        return torch.load(self.folder / "checkpoints" / f"{name}.ckpt", weights_only=True)

    def weights(self, name="last"):
        return self.checkpoint(name)["state_dict"]

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_same_bits(run, reference):
    for name in ("last", "best"):
        torch.testing.assert_close(run.weights(name), reference.weights(name), rtol=0, atol=0)
    assert run.result["test"] == reference.result["test"]
