"""The LightningModule of a run: FineTuneModule with the task's loss, and scores that count every row once."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from lightning_finetune.data.baselines import Estimates
from lightning_finetune.data.encoder import Batch
from lightning_finetune.data.task import Target, TaskData, Vectors
from lightning_finetune.models.lineage import TRAINED_ROWS_KEY, for_a_checkpoint
from lightning_finetune.models.saved import BLUEPRINT_KEY, blueprint_of
from lightning_finetune.module.finetune_module import FineTuneModule
from lightning_finetune.run.answers import Answers, checksum_of
from lightning_finetune.run.machine import ranks
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import are_finite
from lightning_finetune.tasks.calibration import NO_CALIBRATION
from lightning_finetune.tasks.scores import Scores
from lightning_finetune.transfers import on_host


def weighted_loss(task: Task, outputs: torch.Tensor, target: Target) -> torch.Tensor:
    """The weights already make this a mean over the whole step, so the rows are summed."""
    return (task.row_losses(target.pooled(outputs.float()), target.label_ids) * target.weights).sum()


class TaskModule(FineTuneModule):
    """After each validation or test, `rows`, `estimates`, `choices` and `scores` are the same in every process."""

    rows: np.ndarray
    estimates: np.ndarray
    # What the last validation chose for these weights, such as thresholds.
    choices: dict[str, Any]
    scores: Scores
    # After the test: the estimates for the rows that a model was not trained on, in validation, test or folds.
    held_out: Estimates
    # The model's own for `rows`, before and after calibration. In cross-validation `estimates` are those of the folds.
    outputs: np.ndarray
    own_estimates: np.ndarray
    # In cross-validation, the outputs of the folds' models. The run sets it before the test.
    of_folds: Estimates | None = None
    calibration, calibrated_on = NO_CALIBRATION, 0
    # For the rows to calibrate on, from the last validation. When training has ended, from that of the best weights.
    validated: Answers | None = None
    # The frozen pass's vectors for the validation examples, with the weights that training starts from.
    vectors_of_the_start: Answers | None = None
    _checksum: int | None = None

    def __init__(self, model: nn.Module, data: TaskData, **options: Any) -> None:
        super().__init__(model, partial(weighted_loss, data.learning_task), **options)
        self._data = data
        self._seen: list[Batch] = []
        self.blueprint = blueprint_of(model, data.learning_task)
        # Until the test has fitted the rest, class weights are undone.
        self.blueprint["calibration"] = data.calibration_from(None)[1]._asdict()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TaskModule":
        """SWA copies the module. The copy shares the data, which is large and leads to the whole Trainer."""
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self._data)] = self._data
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @property
    def task(self) -> Task:
        return self._data.learning_task

    def adopt(self, choices: Mapping[str, Any]) -> None:
        """Have the test, the report and the model folder use the choices that belong to the final weights."""
        self._data.learning_task = self.task.with_choices(choices)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[BLUEPRINT_KEY] = self.blueprint
        checkpoint[TRAINED_ROWS_KEY] = for_a_checkpoint(self._data.trained_before, self._data.trained_here)

    def configure_model(self) -> None:
        strategy = self.trainer.strategy
        if not isinstance(strategy, ModelParallelStrategy) or isinstance(self.model, FSDPModule):
            return
        # Only one unit is whole at a time: each of a stack's layers, and the rest.
        stacks = [part for part in self.model.modules() if isinstance(part, nn.ModuleList)]
        layers = [layer for stack in reversed(stacks) for layer in stack if not isinstance(layer, nn.ModuleList)]
        for unit in dict.fromkeys([*layers, self.model]):
            fully_shard(unit, mesh=strategy.device_mesh["data_parallel"])

    def output_and_target(self, batch: Any) -> tuple[Any, Any]:
        return (
            (self._outputs(batch[0]), batch[-1]) if isinstance(batch[0], Vectors) else super().output_and_target(batch)
        )

    def _outputs(self, *inputs: Any) -> torch.Tensor:
        model: Any = self.model
        return model.head(inputs[0].values) if isinstance(inputs[0], Vectors) else model(*inputs)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        # Lightning would hold the gradients through the next forward pass, where memory peaks.
        optimizer.zero_grad()

    def on_validation_epoch_start(self) -> None:
        # From cached vectors, a second answer costs nothing.
        self._checksum = None if self._data.cached_vectors else checksum_of(self.model)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:  # type: ignore[override]
        *inputs, target = batch
        if (known := self.vectors_of_the_start) and known.checksum == self._checksum:
            inputs = [Vectors(torch.from_numpy(known.outputs.of(on_host(target.rows).numpy())).to(self.device))]
        self._answer(*inputs, target)

    def _answer(self, *batch: Any) -> None:
        *inputs, target = batch
        factor, offset = self.task.output_scale
        outputs = self._outputs(*inputs).cpu().double() * factor + offset
        real = on_host(target.weights) > 0
        self._seen.append((on_host(target.rows)[real].numpy(), outputs[real].numpy()))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:  # type: ignore[override]
        # The test scores are those of the exported file, which is fp32.
        with torch.autocast(self.device.type, enabled=False):
            self._answer(*batch)

    def on_validation_epoch_end(self) -> None:
        self.rows, self.outputs = self._gather()
        targets, self.estimates = self._data.row_targets[self.rows], self.task.estimates(self.outputs)
        can_choose = self._data.has_rows_to_choose_on() and are_finite(self.estimates)
        self.choices = self.task.choices(targets, self.estimates) if can_choose else {}
        self._score("val", self.task.with_choices(self.choices), targets)
        self.validated, wanted = None, self._data.rows_to_calibrate_on()
        if self._checksum is not None and len(wanted) and np.isin(wanted, self.rows).all():
            outputs = Estimates(self.rows, self.outputs).of(wanted)
            self.validated = Answers.if_few(self._checksum, Estimates(wanted, outputs))

    def on_test_start(self) -> None:
        """Calibrate, on what validation has seen of these weights if that is at hand."""
        data, self._unseen = self._data, self.of_folds
        if self.validated and ranks.gather(self.validated.checksum == checksum_of(self.model))[0]:
            self._unseen = self.validated.outputs
        elif loader := data.calibration_dataloader():
            for index, batch in enumerate(loader):
                self.test_step(data.transfer_batch_to_device(batch, self.trainer.strategy.root_device, 0), index)
            self._unseen = self._gather()
        data.learning_task, self.calibration, self.calibrated_on = data.calibration_from(self._unseen)

    def on_test_epoch_end(self) -> None:
        self.rows, self.outputs = self._gather()
        self.own_estimates = self._calibrated(self.outputs)
        unseen = [Estimates(self._unseen.rows, self._calibrated(self._unseen.values))] if self._unseen else []
        self.held_out = Estimates.joined([*unseen, Estimates(self.rows, self.own_estimates)])
        self.estimates = self.held_out.of(self.rows)
        self._score("test", self.task, self._data.row_targets[self.rows])

    def _calibrated(self, outputs: np.ndarray) -> np.ndarray:
        return self.task.estimates(self.calibration.applied(outputs))

    def _gather(self) -> Estimates:
        """The outputs."""
        batches = [batch for seen in ranks.gather(self._seen) for batch in seen]
        self._seen = []
        return Estimates(*self._data.row_layout.by_row(batches))

    def _score(self, stage: str, task: Task, targets: np.ndarray) -> None:
        self.scores = task.score(targets, self.estimates)
        self.log_dict({f"{stage}/{name}": v for name, v in self.scores.items() if v is not None}, sync_dist=True)
