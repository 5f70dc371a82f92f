"""The checks of a training loop, on torch alone. A `Session` sees the loop through `Loop`, and is told its events."""
