"""The LightningModule of a run: FineTuneModule with a weighted loss, and scores that count every row once."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from lightning_finetune.data.scores import Predictions, scores
from lightning_finetune.data.task import Target, TaskData
from lightning_finetune.module import FineTuneModule
from lightning_finetune.run import ranks
from lightning_finetune.transfers import on_host


def weighted_cross_entropy(logits: torch.Tensor, target: Target) -> torch.Tensor:
    """The weights already make this a mean over the whole step, so the rows are summed."""
    return (nn.functional.cross_entropy(logits.float(), target.label_ids, reduction="none") * target.weights).sum()


class Classifier(FineTuneModule):
    """After each validation or test, `predictions` and `scores` are the same in every process."""

    predictions: Predictions
    scores: dict[str, float | None]

    def __init__(self, model: nn.Module, data: TaskData, **options: Any) -> None:
        super().__init__(model, weighted_cross_entropy, **options)
        self._label_ids, self._score_names = data.label_ids, data.score_names
        self._seen: list[Predictions] = []

    def configure_model(self) -> None:
        strategy = self.trainer.strategy
        if not isinstance(strategy, ModelParallelStrategy) or isinstance(self.model, FSDPModule):
            return
        # Only one unit is whole at a time: each of a stack's layers, and the rest.
        stacks = [part for part in self.model.modules() if isinstance(part, nn.ModuleList)]
        layers = [layer for stack in reversed(stacks) for layer in stack if not isinstance(layer, nn.ModuleList)]
        for unit in dict.fromkeys([*layers, self.model]):
            fully_shard(unit, mesh=strategy.device_mesh["data_parallel"])

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        # Lightning would hold the gradients through the next forward pass, where memory peaks.
        optimizer.zero_grad()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:  # type: ignore[override]
        *inputs, target = batch
        probabilities = self.model(*inputs).cpu().double().softmax(dim=1)
        real = on_host(target.weights) > 0
        self._seen.append(Predictions(on_host(target.rows)[real].numpy(), probabilities[real].numpy()))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:  # type: ignore[override]
        # The test scores are those of the exported file, which is fp32.
        with torch.autocast(self.device.type, enabled=False):
            self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._score("val")

    def on_test_epoch_end(self) -> None:
        self._score("test")

    def _score(self, stage: str) -> None:
        parts = [part for seen in ranks.gather(self._seen) for part in seen]
        self._seen = []
        rows, probabilities = map(np.concatenate, zip(*parts, strict=True))
        order = rows.argsort()
        self.predictions = Predictions(rows[order], probabilities[order])
        self.scores = scores(self._score_names, self._label_ids[rows[order]], probabilities[order])
        self.log_dict({f"{stage}/{name}": v for name, v in self.scores.items() if v is not None}, sync_dist=True)
