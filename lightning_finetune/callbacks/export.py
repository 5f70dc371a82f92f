"""The callback that writes a verified file when fitting ends, and finds out at the first step whether it can."""

import gc
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.callbacks.distributed import mend_sharding, reshard, waiting_for_the_first
from lightning_finetune.callbacks.interception import InterceptingCallback
from lightning_finetune.callbacks.packages import is_a
from lightning_finetune.callbacks.target import has_forward, name_prefix, target_model
from lightning_finetune.errors import ConfigError, ExportError, FineTuneWarning
from lightning_finetune.export.exporter import DynamicAxes, ExportReport, checked_request, export_checked, try_export
from lightning_finetune.export.isolation import undisturbed
from lightning_finetune.export.model.calls import as_call, plain_call
from lightning_finetune.export.model.copying import ModelCopies, copy_model
from lightning_finetune.export.training.best_weights import with_weights_of
from lightning_finetune.export.training.examples import StepCalls, StepSettings, find_example
from lightning_finetune.own_files import require_replaceable

Returned = TypeVar("Returned")


class Export(InterceptingCallback):
    """Calls `export_model` when fitting ends, and keeps its result as `.report`.

    It exports `.model` of a FineTuneModule, and else the LightningModule. With no `example_inputs` it takes the
    module's `example_input_array`, or else what the first training step passes to the model. After that step it tries
    the export cheaply, and stops the fit if it cannot work. `weights` is "last", or "best" for those of the Trainer's
    ModelCheckpoint. Of several processes, rank 0 writes the whole model, and all get the report or the error.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        example_inputs: Any = None,
        *,
        check_inputs: Iterable[Any] = (),
        dynamic_axes: DynamicAxes | None = None,
        weights: Literal["last", "best"] = "last",
    ) -> None:
        super().__init__()
        if weights not in ("last", "best"):
            raise ConfigError(f'Export: weights must be "last" or "best", not {weights!r}.')
        self._request = checked_request(path, check_inputs, dynamic_axes)
        self.path, self.weights = self._request.path, weights
        self._given = None if example_inputs is None else plain_call(as_call(example_inputs), "example_inputs")
        self._start_anew()

    def _start_anew(self) -> None:
        self.report: ExportReport | None = None
        self._example: Any = self._given
        self._is_tried = False
        self._calls: StepCalls | None = None
        self._settings: StepSettings | None = None

    def _state_between_runs(self) -> dict[str, Any]:
        return super()._state_between_runs() | {"_calls": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        mend_sharding(trainer, self._intercept)
        if stage != "fit":
            return
        self._start_anew()
        require_replaceable(self.path)
        model = target_model(pl_module)
        if not has_forward(model):
            raise ExportError(
                f"{type(model).__name__} has no forward, so there is nothing to export.\n"
                "Add a forward that takes the inputs as tensors and returns the predictions."
            )
        if self._takes_best(trainer):
            _checkpoint_of_best(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def watched(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._is_tried and self._settings is None:
                return step(*args, **kwargs)
            model = target_model(pl_module)
            calls = StepCalls(model)
            with calls.watching(is_lightning_module=model is pl_module):
                result = step(*args, **kwargs)
            if self._settings is None:
                self._calls = calls
            elif calls.of_model is not None:
                self._settings.follow(calls.of_model)
            return result

        if self._example is None and trainer.is_global_zero:
            self._intercept(trainer.strategy, "training_step", watched)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._is_tried:
            self._try_early(trainer, pl_module, batch)

    def _try_early(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self._is_tried = True

        def trial(model: nn.Module) -> None:
            model = self._prepared(model)
            if self._example is None:
                model = self._find_example(pl_module, model, batch)
            if trainer.global_step != trainer.max_steps:  # Else the export itself comes next.
                try_export(model, self._example, self._request._replace(path=self.path))

        try:
            _on_rank_zero(trainer, pl_module, trial)
        except ExportError as error:
            raise ExportError(f"{error}\n{self._why_stopped()}") from error.__cause__
        finally:
            self._calls = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def export(model: nn.Module) -> ExportReport:
            if self._takes_best(trainer):
                model = _best_model(trainer, pl_module, model)
            model = self._prepared(model)
            if self._example is None:
                batch = _any_batch(trainer, pl_module) if pl_module.example_input_array is None else None
                model = self._find_example(pl_module, model, batch)
            if self._settings is not None:
                self._example = self._settings.example
                if caution := self._settings.caution(model, self.path):
                    warnings.warn(caution, FineTuneWarning, stacklevel=1)
            return export_checked(model, self._example, self._request._replace(path=self.path))

        self.report = _on_rank_zero(trainer, pl_module, export)

    def _takes_best(self, trainer: Trainer) -> bool:
        return self.weights == "best" and not getattr(trainer, "fast_dev_run", False)  # That saves no checkpoint.

    def _prepared(self, model: nn.Module) -> nn.Module:
        """For a subclass that exports a changed copy."""
        return model

    def _why_stopped(self) -> str:
        return "Export found this at the first step, and stopped the fit. Mend it, or train without the callback."

    def _find_example(self, pl_module: LightningModule, model: nn.Module, batch: Any) -> nn.Module:
        """Returns a copy of the model on the CPU, so that its weights need not cross from a device twice."""
        declared = pl_module.example_input_array
        if declared is None:
            declared = getattr(target_model(pl_module), "example_input_array", None)
        with undisturbed():
            copies = ModelCopies(model)
            self._example, has_settings = find_example(copies, declared, batch, self._calls or StepCalls(model))
        if has_settings:
            self._settings = StepSettings(self._example)
        return copies.untouched


def _on_rank_zero(trainer: Trainer, pl_module: LightningModule, action: Callable[[nn.Module], Returned]) -> Returned:
    """Act on the whole model in one process. All get the result, or raise the error."""
    model = target_model(pl_module)
    gathered = _gather_shards(model, keep=trainer.is_global_zero)
    result: Any = None
    message, failure = None, None
    with waiting_for_the_first(trainer.strategy.root_device) if trainer.world_size > 1 else nullcontext():
        if trainer.is_global_zero:
            try:
                result = action(copy_model(model, _is_shareable, gathered) if gathered else model)
            except Exception as error:  # The other ranks wait, and must hear of it.
                failure, message = error, str(error) or type(error).__name__
            gc.collect()  # Cycles hold copies of the weights, and the program goes on to train, test or export.
    result, message = trainer.strategy.broadcast((result, message))
    if message is not None:
        raise failure or ExportError(message)
    return result  # type: ignore[no-any-return]


def _is_shareable(value: Any) -> bool:
    """The copy with the gathered weights is itself only copied from, so it needs no memory of its own."""
    return isinstance(value, Tensor) and not value.is_inference()


def _gather_shards(model: nn.Module, *, keep: bool) -> dict[int, Tensor]:
    """The whole value of each sharded tensor, by its id. Every rank has to take part, but only one needs the result."""
    # After a forward pass with no backward, FSDP2 shows gathered weights in their compute precision.
    reshard(model)
    whole = {}
    with torch.no_grad():
        for tensor in chain(model.parameters(), model.buffers()):
            if is_sharded(tensor):
                # When fitting ends, Lightning has moved the shards to the CPU, where the process group may not reach.
                gathered = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
                if keep:
                    whole[id(tensor)] = gathered.cpu()
    return whole


def _checkpoint_of_best(trainer: Trainer) -> Any:
    for callback in trainer.checkpoint_callbacks:
        if is_a(callback, "ModelCheckpoint") and callback.monitor is not None and callback.save_top_k != 0:  # type: ignore[attr-defined]
            return callback
    raise ExportError(
        'weights="best" takes the weights of a ModelCheckpoint that monitors a score, and the Trainer has none.\n'
        'Add one, such as ModelCheckpoint(monitor="val_loss"), or leave weights="last".'
    )


def _best_model(trainer: Trainer, pl_module: LightningModule, model: nn.Module) -> nn.Module:
    checkpoint = _checkpoint_of_best(trainer)
    if not checkpoint.best_model_path:
        raise ExportError(
            f"ModelCheckpoint has saved no best weights, so nothing was exported. Was {checkpoint.monitor} ever logged?"
            "\nThe model has its last weights, which export_model can write."
        )
    prefix = f"{name_prefix(pl_module)}.".lstrip(".")
    with undisturbed():
        return with_weights_of(checkpoint.best_model_path, model, prefix=prefix, is_strict=pl_module.strict_loading)


def _any_batch(trainer: Trainer, pl_module: LightningModule) -> Any:
    """A batch for a fit that took no step, as when a finished run is resumed."""
    batch = None if trainer.train_dataloader is None else next(iter(trainer.train_dataloader), None)
    if batch is None:
        raise ExportError("The fit had no training batch to take as an example. Give Export its example_inputs.")
    return pl_module.on_after_batch_transfer(pl_module.on_before_batch_transfer(batch, 0), 0)
