"""Answers from a model folder, with no Lightning and no Hydra."""
