"""Checks of the forward pass, and of the modes that it runs in."""
