"""Adapters to Lightning: the callbacks, and what they need of a Trainer."""

# First of all, so that it sees which of Lightning's two packages the program itself has imported.
from lightning_finetune.callbacks import packages  # noqa: F401
