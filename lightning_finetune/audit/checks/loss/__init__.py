"""Checks of what goes into a loss function."""
