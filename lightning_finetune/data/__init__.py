"""File reading, splits and DataModules. Importing this package does not load torch."""

from lightning_finetune.data.labelled_rows import DroppedRow
from lightning_finetune.data.text.labelled_text import LabelledText, read_labelled_text

__all__ = ["DroppedRow", "LabelledText", "read_labelled_text"]
