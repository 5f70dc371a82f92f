"""An encoder under a linear head on the mean of its token vectors."""

from typing import Any

import torch
from torch import nn

from lightning_finetune.models.pooling import mean_of_tokens, real_tokens

HEAD_DROPOUT = 0.1


class TextClassifier(nn.Module):
    """An encoder, and a linear head on the mean of its token vectors or, with `per_token`, on each of them."""

    def __init__(self, encoder: Any, vector_size: int, classes: int, dropout: float, per_token: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(vector_size, classes)
        self.per_token = per_token

    def vectors(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """What the head gets."""
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **segments).last_hidden_state
        return real_tokens(hidden, attention_mask) if self.per_token else mean_of_tokens(hidden, attention_mask)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(self.vectors(input_ids, attention_mask)))


class PairClassifier(TextClassifier):
    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.head(self.dropout(self.vectors(input_ids, attention_mask, token_type_ids)))
