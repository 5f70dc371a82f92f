"""The callback that writes a verified file when fitting ends."""

import gc
import os
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.callbacks.packages import EitherCallback
from lightning_finetune.callbacks.shards import reshard
from lightning_finetune.callbacks.target import has_forward, target_model
from lightning_finetune.errors import ExportError
from lightning_finetune.export.examples import Example, example_from_batch
from lightning_finetune.export.exporter import ExportReport, as_checks, as_inputs, checked_path, export_gathered


class Export(EitherCallback):
    """Calls `export_model` when fitting ends, with the weights of that moment, and keeps its result as `.report`.

    It exports `.model` of a FineTuneModule, and else the LightningModule. With no `example_inputs` it takes them from
    the first training batch. Of several processes, rank 0 writes the whole model, and all get the report or the error.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        example_inputs: Sequence[Tensor] | None = None,
        *,
        check_inputs: Iterable[Sequence[Tensor]] = (),
    ) -> None:
        self.path = checked_path(path)
        self.report: ExportReport | None = None
        self._given = None if example_inputs is None else Example(as_inputs(example_inputs, "example_inputs"))
        self._example = self._given
        self._checks = as_checks(check_inputs)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.report, self._example = None, self._given
        model = target_model(pl_module)
        if not has_forward(model):
            raise ExportError(
                f"{type(model).__name__} has no forward, so there is nothing to export.\n"
                "Add a forward that takes the inputs as tensors and returns the predictions."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._example is None:
            self._example = example_from_batch(target_model(pl_module), batch)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = target_model(pl_module)
        whole_tensors = _gather_shards(model, keep=trainer.is_global_zero)
        outcome: ExportReport | str = ""
        failure = None
        if trainer.is_global_zero:
            try:
                example = self._example or example_from_batch(model, _any_batch(trainer, pl_module))
                outcome = self._write(model, example, whole_tensors)
            except Exception as error:  # The other ranks wait below, and must hear of it.
                failure, outcome = error, str(error) or type(error).__name__
            gc.collect()  # Cycles hold several copies of the weights, and the program goes on to test or export.
        outcome = trainer.strategy.broadcast(outcome)
        if isinstance(outcome, str):
            raise failure or ExportError(outcome)
        self.report = outcome

    def _write(self, model: nn.Module, example: Example, whole_tensors: dict[int, Tensor]) -> ExportReport:
        inputs, names = example
        return export_gathered(model, self.path, inputs, self._checks, names=names, whole_tensors=whole_tensors)


def _gather_shards(model: nn.Module, *, keep: bool) -> dict[int, Tensor]:
    """The whole value of each sharded tensor, by its id. Every rank has to take part, but only one needs the result."""
    # After a forward pass with no backward, FSDP2 shows gathered weights in their compute precision.
    reshard(model)
    whole = {}
    with torch.no_grad():
        for tensor in chain(model.parameters(), model.buffers()):
            if is_sharded(tensor):
                # Lightning has moved the shards to the CPU by now, where the process group may not reach.
                gathered = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
                if keep:
                    whole[id(tensor)] = gathered.cpu()
    return whole


def _any_batch(trainer: Trainer, pl_module: LightningModule) -> Any:
    """A batch for a fit that took no step, as when a finished run is resumed."""
    batch = None if trainer.train_dataloader is None else next(iter(trainer.train_dataloader), None)
    if batch is None:
        raise ExportError("The fit had no training batch to take as an example. Give Export its example_inputs.")
    return pl_module.on_after_batch_transfer(pl_module.on_before_batch_transfer(batch, 0), 0)
