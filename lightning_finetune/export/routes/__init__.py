"""The ways to write a file, in a `to_*.py` for each format, and the code that loads one."""
