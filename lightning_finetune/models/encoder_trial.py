"""Trial calls that tell, before training, whether an encoder of any architecture can serve and what it gives."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.data.hub import suggest_encoders
from lightning_finetune.errors import ConfigError, FineTuneWarning


def drop_pooler(encoder: Any, example: tuple[Tensor, ...]) -> None:
    """Nothing here uses a pooler. An architecture that cannot run without its own keeps it, frozen."""
    pooler = getattr(encoder, "pooler", None)
    if pooler is None:
        return
    encoder.pooler = None
    try:
        _token_vectors(encoder, *example)
    except Exception:
        encoder.pooler = pooler.requires_grad_(False)


def vector_size(encoder: Any, name: str, example: tuple[Tensor, ...]) -> int:
    """The width of a token's vector, which is not `hidden_size` in every architecture."""
    try:
        return _token_vectors(encoder, *example).size(2)
    except Exception as error:  # Each architecture fails in a way of its own.
        raise ConfigError(
            f"{name} ({encoder.config.model_type}) does not give a vector per token for input_ids and attention_mask: "
            f"{_cause(error)}\n{suggest_encoders('Set model.name to an encoder such as')}"
        ) from error


def require_lengths(encoder: Any, name: str, rows: list[tuple[Tensor, ...]]) -> None:
    """Each of `rows` is a batch of one."""
    for row in rows:
        try:
            _token_vectors(encoder, *row)
        except Exception as error:
            raise ConfigError(
                f"{name} ({encoder.config.model_type}) fails on a text of {row[0].size(1)} tokens: {_cause(error)}\n"
                "If that is past the model's limit, lower data.max_length. Otherwise choose another model.name."
            ) from error


def warn_if_padding_counts(encoder: Any, name: str, row: tuple[Tensor, ...], pad_token_id: int) -> None:
    input_ids, attention_mask = row
    length = input_ids.size(1)
    pad = torch.nn.functional.pad
    alone = _token_vectors(encoder, input_ids, attention_mask)
    padded = _token_vectors(encoder, pad(input_ids, (0, 1), value=pad_token_id), pad(attention_mask, (0, 1)))
    if (padded[:, :length] - alone).norm() > 1e-3 * alone.norm():
        warnings.warn(
            f"{name} ({encoder.config.model_type}) reads the padding, so its answer for a text depends on the longest "
            "text of the batch. Predictions can differ from the test scores. Encoders of the BERT family do not.",
            FineTuneWarning,
            stacklevel=2,
        )


def _token_vectors(encoder: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        vectors: Tensor = encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    if vectors.dim() != 3 or vectors.shape[:2] != input_ids.shape:
        raise ValueError(f"for input of shape {list(input_ids.shape)} its output has shape {list(vectors.shape)}")
    return vectors


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
