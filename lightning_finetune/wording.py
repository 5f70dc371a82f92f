"""Pieces of messages."""

from collections.abc import Sequence


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
