"""Lightning adapters, one file per callback."""

# First of all, so that it sees which of Lightning's two packages the program itself has imported.
from lightning_finetune.callbacks import packages  # noqa: F401
