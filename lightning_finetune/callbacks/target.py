"""The module that the callbacks work on, and to which patterns and names in messages refer."""

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_finetune.callbacks.packages import lightning_class


class ModelWrapper(LightningModule):
    """A LightningModule that only wraps `.model`. It lets callbacks know FineTuneModule without importing it."""

    model: nn.Module


def target_model(pl_module: nn.Module) -> nn.Module:
    """`.model` of a FineTuneModule, else the LightningModule itself."""
    return pl_module.model if isinstance(pl_module, ModelWrapper) else pl_module


def attached_trainer(pl_module: LightningModule) -> Trainer | None:
    try:
        return pl_module.trainer
    except RuntimeError:
        return None


def has_forward(model: nn.Module) -> bool:
    """Whether a LightningModule defines `forward`. Other modules are taken to."""
    stock = getattr(lightning_class(model, "LightningModule"), "forward", None)
    return stock is None or getattr(model.forward, "__func__", None) is not stock


def name_prefix(pl_module: nn.Module) -> str:
    """The level to drop from the LightningModule's names to get those of `target_model`."""
    return "model" if isinstance(pl_module, ModelWrapper) else ""
