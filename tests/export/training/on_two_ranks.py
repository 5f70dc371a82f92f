"""One of the two processes of test_callback.py: `python -m tests.export.training.on_two_ranks STRATEGY FOLDER`."""

import copy
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_finetune import Export, ExportError, FineTuneModule, export_model
from tests.export import models
from tests.export.training.test_callback import QUIET

STRATEGY, FOLDER = sys.argv[1], Path(sys.argv[2])


class Module(FineTuneModule):
    def configure_model(self):
        if STRATEGY == "fsdp2":
            for part in (self.model.child, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Net(models.LoopInChild):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.child(x))


def fit(model, export):
    strategy = ModelParallelStrategy(tensor_parallel_size=1, data_parallel_size=2) if STRATEGY == "fsdp2" else STRATEGY
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "use_distributed_sampler": False, **QUIET}
    module = Module(model, nn.CrossEntropyLoss(), optimizer=partial(torch.optim.SGD, lr=0.5))
    batches = DataLoader([BATCH], batch_size=None)
    Trainer(strategy=strategy, callbacks=[export], **options).fit(module, batches, batches)


torch.manual_seed(0)
BATCH = (*models.series(), torch.tensor([0, 2]))
model = Net()
by_hand = copy.deepcopy(model)
nn.functional.cross_entropy(by_hand(BATCH[0]), BATCH[1]).backward()
torch.optim.SGD(by_hand.parameters(), lr=0.5).step()

export = Export(FOLDER / f"rank{os.environ['LOCAL_RANK']}.pt")
fit(model, export)
assert export.report.route == "script"
models.assert_agrees(FOLDER / "rank0.pt", by_hand, models.other_series())
if STRATEGY == "fsdp2":
    with pytest.raises(ExportError, match="sharded"):
        export_model(model, FOLDER / "shard.pt", BATCH[:1])
with pytest.raises(ExportError, match="itself fails"):
    fit(Net(), Export(FOLDER / "refused.pt", (torch.ones(1),)))
torch.distributed.destroy_process_group()
