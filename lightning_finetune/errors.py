"""The errors and the warning of this package. A message says what is wrong, where, and how to fix it."""


class FineTuneError(Exception):
    """Base of every error that names its cause."""


class GradientError(FineTuneError):
    """Training would go on with a wrong or missing gradient."""


class ExportError(FineTuneError):
    """No file could be written that computes what the model does."""


class DataError(FineTuneError):
    """A file cannot be read, or its rows cannot be trained on."""


class ConfigError(FineTuneError):
    """A setting is wrong, or needs something that is not installed."""


class FineTuneWarning(UserWarning):
    """Category of every warning of this package."""
