"""Checks of gradients on their way into the weights."""
