"""Texts as a kind of input: single ones, pairs, and sentences whose words each get an answer.

Configs and checkpoints name `TextData` here. It resolves on first use, since prediction must not load Lightning.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_finetune.data.text.datamodule import TextData as TextData


def __getattr__(name: str) -> Any:
    if name != "TextData":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_finetune.data.text.datamodule import TextData

    return TextData
