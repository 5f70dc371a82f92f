"""Trial calls that tell, before training, whether an encoder of any architecture can serve and what it gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.data.text.hub import suggest_encoders
from lightning_finetune.errors import ConfigError

_TOKENS_TO_PAD = 16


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


def encoder_reads_padding(encoder: Any, row: Tensor, pad_token_id: int) -> bool:
    return _reads_padding(partial(_token_vectors, encoder), row, pad_token_id, tolerance=1e-4)


def head_reads_padding(logits: Callable[..., Tensor], row: Tensor, pad_token_id: int) -> bool:
    """A few logits can all be near 0, so they have more leeway than an encoder's vectors."""
    return _reads_padding(logits, row, pad_token_id, tolerance=1e-2)


def _reads_padding(forward: Callable[..., Tensor], row: Tensor, pad_token_id: int, tolerance: float) -> bool:
    """Whether the start of a row gives other outputs alone than with padding after it."""
    row = row[:, :_TOKENS_TO_PAD]
    length = row.size(1) - row.size(1) // 3
    mask = (torch.arange(row.size(1)) < length)[None]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        alone = forward(row[:, :length], mask[:, :length].long())
        padded = forward(row.where(mask, pad_token_id), mask.long())
    return bool((padded[:, : alone.size(1)] - alone).norm() > tolerance * alone.norm())


def _token_vectors(encoder: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        vectors: Tensor = encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    if vectors.dim() != 3 or vectors.shape[:2] != input_ids.shape:
        raise ValueError(f"for input of shape {list(input_ids.shape)} its output has shape {list(vectors.shape)}")
    return vectors


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
