"""A bidirectional LSTM over packed sequences, trained from nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_finetune.data.text import TextData
from lightning_finetune.models.classifiers import mean_of_tokens
from lightning_finetune.models.heads import start_head


class LSTMClassifier(nn.Module):
    """Takes rows padded on the right. Packing keeps the padding out of both directions."""

    ends_in_its_head = True

    def __init__(
        self, tokens: int, classes: int, embedding_size: int, hidden_size: int, dropout: float, per_token: bool = False
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, embedding_size)
        # The default spread of 1 drowns what a few epochs can learn about a word.
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.lstm = nn.LSTM(embedding_size, hidden_size, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(2 * hidden_size, classes)
        self.per_token = per_token

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self._from_embeddings(self.embedding(input_ids), attention_mask)

    def _from_embeddings(self, embeddings: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        lengths = attention_mask.sum(dim=1).cpu()
        words = self.dropout(embeddings)
        with _without_unscaled_fp16(words.device.type):
            packed, _ = self.lstm(pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False))
        hidden, _ = pad_packed_sequence(packed, batch_first=True, total_length=attention_mask.size(1))
        return self.head(self.dropout(hidden if self.per_token else mean_of_tokens(hidden, attention_mask)))


class PairLSTMClassifier(LSTMClassifier):
    def __init__(self, *sizes: Any) -> None:
        super().__init__(*sizes)
        self.second_text = nn.Parameter(0.1 * torch.randn(self.embedding.embedding_dim))

    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        marks = token_type_ids.unsqueeze(-1) * self.second_text
        return self._from_embeddings(self.embedding(input_ids) + marks, attention_mask)


def _without_unscaled_fp16(device_type: str) -> AbstractContextManager[Any]:
    """Under bf16, autocast would run cuDNN's LSTM in fp16, with no loss scaling to keep gradients from vanishing."""
    if device_type != "cpu" and torch.get_autocast_dtype(device_type) == torch.bfloat16:
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def lstm_classifier(data: TextData, *, embedding_size: int, hidden_size: int, dropout: float | None) -> LSTMClassifier:
    """The model of `lstm_reviews`."""
    kind = PairLSTMClassifier if data.row_encoder.with_segments else LSTMClassifier
    sizes = data.tokenizer.vocabulary_size, len(data.labels), embedding_size, hidden_size
    model = kind(*sizes, dropout or 0.0, data.per_token)
    start_head(model.head, data)
    return model
