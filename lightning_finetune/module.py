"""The LightningModule that fine-tunes any model."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric, MetricCollection

from lightning_finetune.autograd.batches import TARGET_KEY, primary_output, split_batch
from lightning_finetune.autograd.groups import biases_and_norms, optimized_parameters, regroup
from lightning_finetune.autograd.modes import resume_dropout, set_training_modes
from lightning_finetune.autograd.parameters import (
    gather_parameters,
    parameters_by_name,
    require_patterns,
    values_by_name,
)
from lightning_finetune.callbacks.clone_inference_tensors import CloneInferenceTensors
from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.callbacks.shards import reshard
from lightning_finetune.callbacks.target import ModelWrapper
from lightning_finetune.errors import ConfigError

Kind = TypeVar("Kind", bound=Callback)


class FineTuneModule(ModelWrapper):
    """Trains any model, kept as `.model`. Brings `GradientCollector` and `CloneInferenceTensors` with it.

    A batch is a sequence `(*inputs, target)` or a mapping with the target under `"labels"`.

    Args:
        model: Returns a tensor, an object with `logits`, or a tuple whose first item goes into the loss.
        loss: Called as `loss(output, target)`. If it is a module, its parameters are trained too.
        optimizer: A callable from parameters to an optimizer. The default is AdamW at a rate of 5e-5.
        scheduler: A callable from the optimizer to a scheduler, which steps with the optimizer.
            `ReduceLROnPlateau` steps after each epoch with a validation, on `val/loss`.
        metrics: torchmetrics metrics by name, logged as `val/NAME` and `test/NAME`.
        learning_rates: Rates by name pattern. Where patterns overlap, the one with the fewest matches wins.
        decay_biases_and_norms: Whether the optimizer's weight decay also applies to biases and norm layers.
        manage_modes: While fitting, keep what learns in train mode and what is wholly frozen in eval mode.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        *,
        optimizer: Callable[[Any], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        learning_rates: Mapping[str, float] | None = None,
        decay_biases_and_norms: bool = False,
        manage_modes: bool = True,
    ) -> None:
        super().__init__()
        _check_arguments(model, loss, optimizer, scheduler, metrics or {}, learning_rates or {})
        self.model = model
        self.loss = loss
        self.make_optimizer = optimizer or _default_optimizer
        self.make_scheduler = scheduler
        self.learning_rates = dict(learning_rates or {})
        self.decay_biases_and_norms = decay_biases_and_norms
        self.manage_modes = manage_modes
        self.val_metrics = _collection(metrics or {}, "val/")
        self.test_metrics = _collection(metrics or {}, "test/")
        self._metrics_of_other_loaders: dict[tuple[str, int], MetricCollection] = {}
        self._trainable_when_modes_were_set: list[bool] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def output_and_target(self, batch: Any) -> tuple[Any, Any]:
        """Call the model on a batch, and return the two arguments of the loss."""
        args, kwargs, target = split_batch(batch)
        return primary_output(self.model(*args, **kwargs)), target

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        loss = self._one_loss(*self.output_and_target(batch))
        self._log_training_loss(loss)
        return loss

    def _log_training_loss(self, loss: Tensor) -> None:
        """The progress bar and each logger would wait for an accelerator to read the loss, so they get a host copy."""
        collector = None if self.device.type == "cpu" else self._callback(GradientCollector)
        if collector is None or self.trainer.barebones:
            self.log("train/loss", loss, prog_bar=True)
        else:
            self.log("train/loss", loss, logger=False)
            collector.log_after_read("train/loss", loss)

    def _callback(self, kind: type[Kind]) -> Kind | None:
        callbacks = self.trainer.callbacks if self._trainer else []  # type: ignore[attr-defined]
        return next((callback for callback in callbacks if isinstance(callback, kind)), None)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val/loss", self.val_metrics, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test/loss", self.test_metrics, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Takes a batch as in training, or one without a target: a tensor, a sequence of one, or a mapping."""
        if isinstance(batch, Mapping):
            return primary_output(self.model(**{key: batch[key] for key in batch if key != TARGET_KEY}))
        inputs = (batch[:-1] or batch) if isinstance(batch, Sequence) else [batch]
        return primary_output(self.model(*inputs))

    def _one_loss(self, output: Any, target: Any) -> Tensor:
        loss = self.loss(output, target)
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ConfigError(
                f"FineTuneModule: loss must return one number, but it returned a tensor of shape {list(loss.shape)}.\n"
                'End it with .mean(), or leave out reduction="none".'
            )
        return loss

    def _evaluate(self, batch: Any, loss_name: str, metrics: MetricCollection, loader: int) -> None:
        if loader:
            if (loss_name, loader) not in self._metrics_of_other_loaders:
                self._metrics_of_other_loaders[loss_name, loader] = fresh = metrics.clone()
                fresh.reset()
            metrics = self._metrics_of_other_loaders[loss_name, loader].to(self.device)
        output, target = self.output_and_target(batch)
        rows = len(output) if isinstance(output, Tensor) and output.dim() else None
        self.log(loss_name, self._one_loss(output, target), prog_bar=True, batch_size=rows, sync_dist=True)
        for name, metric in metrics.items():
            metric.update(output, target)
            self.log(name, metric, prog_bar=True, batch_size=rows, metric_attribute=name)

    def configure_callbacks(self) -> list[Callback]:
        self._hide_validation_step(self.trainer.state.fn == "fit" and not _has_validation_data(self.trainer))
        kinds: list[type[Callback]] = [CloneInferenceTensors, GradientCollector]
        return [kind() for kind in kinds if self._callback(kind) is None]

    def _hide_validation_step(self, hidden: bool) -> None:
        """Right after `configure_callbacks`, Lightning warns about a validation step that has no data."""
        if self.validation_step is None:
            del self.validation_step
        if hidden and getattr(self.validation_step, "__func__", None) is FineTuneModule.validation_step:
            vars(self)["validation_step"] = None

    def configure_optimizers(self) -> Any:
        reshard(self)
        by_name = parameters_by_name(self.model)
        rates = values_by_name(self.model, self.learning_rates, "learning_rates")
        parameters = gather_parameters(self)
        if not parameters:
            raise ConfigError("The model has no trainable parameter.\nSet requires_grad on those that should learn.")
        optimizer = self.make_optimizer(parameters)
        undecayed = set() if self.decay_biases_and_norms else biases_and_norms(self)
        regroup(optimizer, {id(by_name[name]): rate for name, rate in rates.items()}, undecayed)
        if self.make_scheduler is None:
            return optimizer
        scheduler = self.make_scheduler(optimizer)
        timing: dict[str, Any] = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            timing = {"monitor": "val/loss", "frequency": self.trainer.check_val_every_n_epoch or 1}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # AdamW refuses the sparse gradient of an embedding, and its state is dense anyway.
        if self.make_optimizer is _default_optimizer:
            for weight in optimized_parameters(optimizer):
                if weight.grad is not None and weight.grad.is_sparse:
                    weight.grad = weight.grad.to_dense()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if self.global_step > 1:
            super().lr_scheduler_step(scheduler, metric)
            return
        with warnings.catch_warnings():
            # The fp16 scaler usually leaves out the first step, which torch takes for calls in the wrong order.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            super().lr_scheduler_step(scheduler, metric)

    def on_fit_start(self) -> None:
        self._hide_validation_step(False)
        self._trainable_when_modes_were_set = None
        if self.manage_modes:
            self.train()  # Lightning warns about parts in eval mode, so frozen ones go there after it has looked

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if not self.manage_modes:
            return
        trainable = [parameter.requires_grad for parameter in self.parameters()]
        if trainable != self._trainable_when_modes_were_set or not self.model.training:
            self._trainable_when_modes_were_set = trainable
            set_training_modes(self)  # a loss may hold a frozen network too

    def on_train_end(self) -> None:
        resume_dropout(self)


def _has_validation_data(trainer: Trainer) -> bool:
    """Lightning has no public way to ask before it loads the data."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def _default_optimizer(parameters: list[Tensor]) -> Optimizer:
    return torch.optim.AdamW(parameters, lr=5e-5, fused=all(map(_can_fuse, parameters)) or None)


def _can_fuse(weight: Tensor) -> bool:
    """The fused kernel silently updates the wrong elements of a weight that has gaps in memory."""
    is_dense = is_lazy(weight) or weight.is_contiguous()
    return is_dense and weight.dtype.is_floating_point and weight.device.type in ("cpu", "cuda")


def _collection(metrics: Mapping[str, Metric], prefix: str) -> MetricCollection:
    copies: dict[str, Any] = {name: metric.clone() for name, metric in metrics.items()}
    return MetricCollection(copies, prefix=prefix, compute_groups=False)


def _check_arguments(model: Any, loss: Any, optimizer: Any, scheduler: Any, metrics: Any, rates: Any) -> None:
    problems = []
    if not isinstance(model, nn.Module):
        problems.append(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not callable(loss) or isinstance(loss, type):
        problems.append(f"loss must be a function or an instance, such as torch.nn.CrossEntropyLoss(), not {loss!r}.")
    if optimizer is not None and not callable(optimizer):
        problems.append("optimizer must be a callable that makes one, such as partial(torch.optim.AdamW, lr=1e-4).")
    if scheduler is not None and not callable(scheduler):
        problems.append("scheduler must be a callable that makes one, such as partial(LinearLR, total_iters=100).")
    if not hasattr(metrics, "items") or not all(isinstance(metric, Metric) for _, metric in metrics.items()):
        problems.append('metrics must map names to torchmetrics metrics, such as {"accuracy": BinaryAccuracy()}.')
    require_patterns(rates, "learning_rates", '{"head.*": 1e-3}')
    for pattern, rate in rates.items():
        if not isinstance(rate, Real) or not math.isfinite(rate) or rate < 0:
            problems.append(f"learning_rates: '{pattern}' needs a finite number of at least 0, not {rate!r}.")
    if problems:
        raise ConfigError("\n".join(f"FineTuneModule: {problem}" for problem in problems))
