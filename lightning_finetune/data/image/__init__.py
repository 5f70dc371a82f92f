"""Pictures as a kind of input.

Configs and checkpoints name `ImageData` here. It resolves on first use, since prediction must not load Lightning.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_finetune.data.image.datamodule import ImageData as ImageData


def __getattr__(name: str) -> Any:
    if name != "ImageData":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_finetune.data.image.datamodule import ImageData

    return ImageData
