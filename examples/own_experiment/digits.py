"""A task of your own takes a DataModule, a model and a config. From this folder:

PYTHONPATH=. lightning-finetune --config-dir conf +experiment=digits
"""

import torch
from sklearn.datasets import load_digits

from lightning_finetune.data.task import Source, TaskData


class DigitsData(TaskData):
    def read(self):
        pixels, digits = load_digits(return_X_y=True)
        self.pixels = torch.tensor(pixels / 16, dtype=torch.float32)
        return {"train": Source("scikit-learn's digits", [str(digit) for digit in digits])}

    def inputs(self, rows):
        return (self.pixels[rows],)


def network(data, *, width):
    return torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, len(data.labels)))
