"""Trainable weights that shape the loss but cannot learn from it."""
