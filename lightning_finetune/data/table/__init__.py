"""Rows of sparse and dense columns as a kind of input.

Configs and checkpoints name `TableData` here. It resolves on first use, since prediction must not load Lightning.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_finetune.data.table.datamodule import TableData as TableData


def __getattr__(name: str) -> Any:
    if name != "TableData":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_finetune.data.table.datamodule import TableData

    return TableData
