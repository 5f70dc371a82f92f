"""Hugging Face's `from_pretrained`, with its failures turned into messages, and what a model's config allows."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch

from lightning_finetune.errors import ConfigError
from lightning_finetune.extras import import_extra

_SOME_ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)


def suggest_encoders(advice: str) -> str:
    return "\n  ".join([f"{advice}:", *_SOME_ENCODERS])


def load_pretrained(auto_class: str, name: str, revision: str | None = None, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name)`, for a hub name or a local folder."""
    transformers = import_extra("transformers", "text", "A pretrained text model")
    if revision is not None:
        if Path(name).exists():
            raise ConfigError(f"model.revision={revision} pins a hub model, but {name} is a folder. Leave it out.")
        options["revision"] = revision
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
        elif revision is not None:
            raise ConfigError(
                f"The Hugging Face hub did not give {name!r} at model.revision={revision}: {cause}\n"
                "Check model.name, and set model.revision to one of its commits, tags or branches."
            ) from error
        else:
            problem = f"The model {name!r} is not a local folder, and the Hugging Face hub did not give it: {cause}"
        advice = suggest_encoders("Set model.name to a folder written by save_pretrained, or to a hub name such as")
        raise ConfigError(f"{problem}\n{advice}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def from_config(auto_class: str, config: Any) -> Any:
    """`transformers.<auto_class>.from_config(config)`, in fp32 and in eval mode, as `from_pretrained` leaves it."""
    transformers = import_extra("transformers", "text", "A pretrained text model")
    return getattr(transformers, auto_class).from_config(config, trust_remote_code=False, dtype=torch.float32).eval()


def usable_positions(config: Any) -> int | None:
    """How many tokens the model can place, or None if its config sets no limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return None
    transformers = import_extra("transformers", "text", "A pretrained text model")
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            skeleton = transformers.AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False)
    except Exception:  # Loading the weights will name the cause.
        return positions
    for name, table in skeleton.named_modules():
        # RoBERTa and its kin count positions from after the padding id.
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            positions = min(positions, len(table.weight) - table.padding_idx - 1)
    return positions
