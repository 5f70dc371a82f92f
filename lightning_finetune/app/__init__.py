"""The commands, the run and the report: the only code that knows Hydra."""
