"""The module that the callbacks work on, and to which patterns and names in messages refer."""

from lightning.pytorch import LightningModule
from torch import nn

from lightning_finetune.errors import ConfigError


class ModelWrapper(LightningModule):
    """A LightningModule that only wraps `.model`. It lets callbacks know FineTuneModule without importing it."""

    model: nn.Module


def target_model(pl_module: nn.Module) -> nn.Module:
    """`.model` of a FineTuneModule, else the LightningModule itself."""
    return pl_module.model if isinstance(pl_module, ModelWrapper) else pl_module


def require_lightning(*objects: object) -> None:
    """Refuse a Trainer or a module of the `pytorch_lightning` package, whose classes are not those of `lightning`."""
    for value in objects:
        if any(base.__module__.startswith("pytorch_lightning.") for base in type(value).__mro__):
            raise ConfigError(
                f"This {type(value).__name__} comes from pytorch_lightning, but lightning-finetune is built on "
                "lightning.pytorch, and the two cannot be mixed.\n"
                "Replace `import pytorch_lightning as pl` by `import lightning.pytorch as pl`. The API is the same."
            )


def name_prefix(pl_module: nn.Module) -> str:
    """The level to drop from the LightningModule's names to get those of `target_model`."""
    return "model" if isinstance(pl_module, ModelWrapper) else ""
