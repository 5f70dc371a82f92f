"""The formats that a run exports to."""
