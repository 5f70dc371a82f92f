"""The LightningModule that fine-tunes any model."""

import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric, MetricCollection

from lightning_finetune.autograd.parameters import gather_parameters, require_patterns
from lightning_finetune.callbacks.clone_inference_tensors import CloneInferenceTensors
from lightning_finetune.callbacks.distributed import reshard
from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.callbacks.target import ModelWrapper, attached_trainer
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.introspect.batches import TARGET_KEY, primary_output, rows_of, target_of, without_loss
from lightning_finetune.module.model_calls import ModelCalls, RunningMean, require_loss
from lightning_finetune.module.modes import resume_dropout, set_training_modes
from lightning_finetune.module.optimizer import biases_and_norms, default_optimizer, make_gradients_dense, regroup
from lightning_finetune.module.widening import widen_for_fitting, widen_model

_NOT_GIVEN: Any = None  # a default lets `load_from_checkpoint` get as far as the message that says what to pass
_CHECKPOINT_KEY = "FineTuneModule"
_HOW_TO_LOAD = (
    "A checkpoint holds the weights but no code, so pass load_from_checkpoint what you passed at first, as in "
    "FineTuneModule.load_from_checkpoint(path, model=model, loss=loss)."
)


class FineTuneModule(ModelWrapper):
    """Trains any model, kept as `.model`. Brings `GradientCollector` and `CloneInferenceTensors` with it.

    A batch is a sequence `(*inputs, target)` or a mapping with the target under `"labels"`.

    Args:
        model: Returns a tensor, an object with `logits`, or a tuple whose first item goes into the loss.
        loss: Called as `loss(output, target)`. If it is a module, its parameters are trained too. With
            None the model gets the whole batch, targets included, and its own `loss` is used.
        optimizer: A callable from parameters to an optimizer. The default is AdamW at a rate of 5e-5.
        scheduler: A callable from the optimizer to a scheduler, which steps with the optimizer.
            `ReduceLROnPlateau` steps after each epoch with a validation, on `val/loss`.
        metrics: torchmetrics metrics by name, logged as `val/NAME` and `test/NAME`.
        learning_rates: Rates by name pattern. Where patterns overlap, the one with the fewest matches wins.
        decay_biases_and_norms: Whether the optimizer's weight decay also applies to biases and norm layers.
        manage_modes: While fitting, keep what learns in train mode and what is wholly frozen in eval mode.

    Attributes:
        learning_rate: If set, as by `Tuner.lr_find`, it replaces the rate that `optimizer` gives.
    """

    learning_rate: float | None = None

    def __init__(
        self,
        model: nn.Module = _NOT_GIVEN,
        loss: Callable[[Any, Any], Tensor] | None = None,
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
        self.make_optimizer = optimizer or default_optimizer
        self.make_scheduler = scheduler
        self.learning_rates = dict(learning_rates or {})
        self.decay_biases_and_norms = decay_biases_and_norms
        self.manage_modes = manage_modes
        self.val_metrics = _collection(metrics or {}, "val/")
        self.test_metrics = _collection(metrics or {}, "test/")
        self._metrics_of_other_loaders: dict[tuple[str, int], MetricCollection] = {}
        self._trainable_when_modes_were_set: list[bool] | None = None
        self._calls = ModelCalls()
        self._mean = RunningMean()
        self._count: Tensor | None = None
        self._is_weighed = self._lacks_its_loss = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def output_and_target(self, batch: Any) -> tuple[Any, Any]:
        """Call the model on a batch, and return the two arguments of the loss."""
        if self.loss is None:
            return primary_output(without_loss(self._calls.whole(self.model, batch))), target_of(batch)
        return self._calls.for_a_loss(self.model, batch)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        self._is_weighed, self._count = False, None
        if self.loss is None and self._step_has_parts():
            self._require_the_first_loss()
            loss, self._count = self._calls.counted_loss(self.model, batch)
            self._is_weighed = self._count is not None or self.trainer.accumulate_grad_batches > 1
        else:
            loss = self._loss_output_and_target(batch)[0]
        self._log_training_loss(_one_number(loss))
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._is_weighed:
            loss = self._mean.weigh(self.trainer, loss, self._count)
        super().backward(loss, *args, **kwargs)

    def _step_has_parts(self) -> bool:
        trainer = attached_trainer(self)
        if trainer is None or not self.automatic_optimization:
            return False
        return trainer.accumulate_grad_batches > 1 or trainer.world_size > 1

    def _loss_output_and_target(self, batch: Any) -> tuple[Tensor, Any, Any]:
        if self.loss is not None:
            output, target = self.output_and_target(batch)
            return self.loss(output, target), output, target
        self._require_the_first_loss()
        output = self._calls.whole(self.model, batch)
        return require_loss(self.model, batch, output), primary_output(without_loss(output)), target_of(batch)

    def _require_the_first_loss(self) -> None:
        if self._lacks_its_loss:
            raise ConfigError(f"FineTuneModule was trained with a loss, but was loaded with none.\n{_HOW_TO_LOAD}")

    def _log_training_loss(self, loss: Tensor) -> None:
        """The progress bar and each logger would wait for an accelerator to read the loss, so they get a host copy."""
        collector = None if self.device.type == "cpu" else self._callback(GradientCollector)
        if collector is None or self.trainer.barebones:
            self.log("train/loss", loss, prog_bar=True)
        else:
            self.log("train/loss", loss, logger=False)
            collector.log_after_read("train/loss", loss)

    def _callback(self, kind: type[Callback]) -> Any:
        callbacks = getattr(attached_trainer(self), "callbacks", [])
        return next((callback for callback in callbacks if isinstance(callback, kind)), None)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val/loss", self.val_metrics, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test/loss", self.test_metrics, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Takes a batch as in training, or one without a target: a tensor, a sequence of one, or a mapping."""
        return self._calls.prediction(self.model, batch, has_own_loss=self.loss is None and not self._lacks_its_loss)

    def _evaluate(self, batch: Any, loss_name: str, metrics: MetricCollection, loader: int) -> None:
        if loader:
            if (loss_name, loader) not in self._metrics_of_other_loaders:
                self._metrics_of_other_loaders[loss_name, loader] = fresh = metrics.clone()
                fresh.reset()
            metrics = self._metrics_of_other_loaders[loss_name, loader].to(self.device)
        loss, output, target = self._loss_output_and_target(batch)
        rows = len(output) if isinstance(output, Tensor) and output.dim() else rows_of(batch)
        self.log(loss_name, _one_number(loss), prog_bar=True, batch_size=rows, sync_dist=True)
        if len(metrics) and target is None:
            raise DataError(f'FineTuneModule: metrics need a target, but the batch has no "{TARGET_KEY}".')
        for name, metric in metrics.items():
            metric.update(output, target)
            self.log(name, metric, prog_bar=True, batch_size=rows, metric_attribute=name)

    def configure_callbacks(self) -> list[Callback]:
        self._hide_validation_step(self.trainer.state.fn == "fit" and not _has_validation_data(self.trainer))
        # Before any callback copies the model, and before a checkpoint or a strategy takes its weights.
        if self.trainer.state.fn == "fit":
            self._calls.is_widened |= widen_for_fitting(self.trainer)
            self._mean = RunningMean()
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
        parameters = gather_parameters(self)
        if not parameters:
            raise ConfigError("The model has no trainable parameter.\nSet requires_grad on those that should learn.")
        optimizer = self.make_optimizer(parameters)
        if self.learning_rate is not None:
            for group in (optimizer.defaults, *optimizer.param_groups):
                group["lr"] = self.learning_rate
        undecayed = set() if self.decay_biases_and_norms else biases_and_norms(self)
        regroup(optimizer, self.model, self.learning_rates, undecayed)
        if self.make_scheduler is None:
            return optimizer
        scheduler = self.make_scheduler(optimizer)
        timing: dict[str, Any] = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            timing = {"monitor": "val/loss", "frequency": self.trainer.check_val_every_n_epoch or 1}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.make_optimizer is default_optimizer:
            make_gradients_dense(optimizer)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if self.global_step > 1:
            super().lr_scheduler_step(scheduler, metric)
            return
        with warnings.catch_warnings():
            # The fp16 scaler usually leaves out the first step, which torch takes for calls in the wrong order.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            super().lr_scheduler_step(scheduler, metric)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = {
            "version": 1,
            "has_loss": self.loss is not None or self._lacks_its_loss,
            "is_widened": self._calls.widens_for(self.model),
            "layout": self._calls.layout,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(_CHECKPOINT_KEY, {})
        self._calls.layout = self._calls.layout or saved.get("layout")
        if saved.get("is_widened"):  # loading into half precision would round the training away
            self._calls.is_widened = True
            widen_model(self)
        if self.loss is None and attached_trainer(self) is None:
            self._lacks_its_loss = saved.get("has_loss", True)
            if any(name.startswith("loss.") for name in checkpoint["state_dict"]):
                self._require_the_first_loss()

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


def _one_number(loss: Tensor) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ConfigError(
            f"FineTuneModule: loss must return one number, but it returned a tensor of shape {list(loss.shape)}.\n"
            'End it with .mean(), or leave out reduction="none".'
        )
    return loss


def _collection(metrics: Mapping[str, Metric], prefix: str) -> MetricCollection:
    copies: dict[str, Any] = {name: metric.clone() for name, metric in metrics.items()}
    return MetricCollection(copies, prefix=prefix, compute_groups=False)


def _check_arguments(model: Any, loss: Any, optimizer: Any, scheduler: Any, metrics: Any, rates: Any) -> None:
    """Names all mistakes at once."""
    problems = []
    if model is None:
        problems.append(f"model is missing.\n{_HOW_TO_LOAD}")
    elif not isinstance(model, nn.Module):
        problems.append(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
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
