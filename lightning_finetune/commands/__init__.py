"""The commands: the only code that reads a command line."""
