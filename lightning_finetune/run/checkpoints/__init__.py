"""Saving a run as it goes, and resuming it."""
