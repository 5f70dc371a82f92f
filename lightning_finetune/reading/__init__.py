"""Tables as people save them: any usual format, compression, encoding and layout, read as rows of strings."""

from lightning_finetune.cells import normalize_label
from lightning_finetune.reading.columns import find_column, find_label_column, find_text_column
from lightning_finetune.reading.formats import open_table
from lightning_finetune.reading.table import Row, Table

__all__ = ["Row", "Table", "find_column", "find_label_column", "find_text_column", "normalize_label", "open_table"]
