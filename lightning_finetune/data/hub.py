"""Hugging Face's `from_pretrained`, with its failures turned into messages."""

import sys
from pathlib import Path
from typing import Any

from lightning_finetune.errors import ConfigError
from lightning_finetune.extras import import_extra

_SOME_ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)


def load_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name)`, for a hub name or a local folder."""
    transformers = import_extra("transformers", "text", "A pretrained text model")
    verbosity = transformers.logging.get_verbosity()
    # Its report on unused and new weights is noise here: the caller checks them itself.
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub client, safetensors and tokenizers each have error classes of their own.
        cause = str(error).strip().partition("\n")[0]
        if Path(name).exists():
            problem = f"The model {name!r} cannot be loaded: {cause}"
        else:
            problem = f"The model {name!r} is not a local folder, and the Hugging Face hub did not give it: {cause}"
        raise ConfigError(
            f"{problem}\nSet model.name to a folder written by save_pretrained, or to a hub name such as:\n  "
            + "\n  ".join(_SOME_ENCODERS)
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
