"""From files to batches, with a folder for each kind of input. Importing this package does not load torch."""

from lightning_finetune.data.text.labelled_text import read_labelled_text

__all__ = ["read_labelled_text"]
