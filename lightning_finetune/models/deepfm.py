"""DeepFM (Guo et al., 2017): a linear part, a factorization machine and a network, on shared embeddings."""

from collections.abc import Sequence

import torch
from torch import nn

from lightning_finetune.data.table import TableData


class DeepFM(nn.Module):
    """Takes an id per sparse column, counted from 0 in each, and the dense columns.

    It gives the logits of two classes or, with `outputs`, that many numbers.
    """

    offsets: torch.Tensor

    def __init__(
        self,
        vocabulary_sizes: Sequence[int],
        dense_columns: int,
        embedding_size: int,
        hidden_sizes: Sequence[int],
        dropout: float,
        outputs: int | None = None,
    ) -> None:
        super().__init__()
        self.has_two_classes, outputs = outputs is None, outputs or 1
        # All columns share one table, so that a batch needs one lookup.
        sizes = torch.tensor(vocabulary_sizes)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes)
        self.embeddings = nn.Embedding(sum(vocabulary_sizes), embedding_size)
        nn.init.normal_(self.embeddings.weight, std=0.05)
        self.linear_sparse = nn.Embedding(sum(vocabulary_sizes), outputs)
        nn.init.zeros_(self.linear_sparse.weight)
        self.linear_dense = nn.Linear(dense_columns, outputs, bias=False) if dense_columns else None
        layers: list[nn.Module] = []
        width = len(vocabulary_sizes) * embedding_size + dense_columns
        for size in hidden_sizes:
            layers += [nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout)]
            width = size
        self.network = nn.Sequential(*layers, nn.Linear(width, outputs))
        # One sum of pairs could not tell several outputs apart.
        self.pair_weights = nn.Linear(embedding_size, outputs, bias=False) if outputs > 1 else None

    def forward(self, sparse_ids: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        ids = sparse_ids + self.offsets
        vectors = self.embeddings(ids)
        # The sum of the dot products of all pairs, in linear time.
        products = vectors.sum(dim=1).square() - vectors.square().sum(dim=1)
        pairs = 0.5 * (products.sum(dim=1, keepdim=True) if self.pair_weights is None else self.pair_weights(products))
        logit = self.linear_sparse(ids).sum(dim=1) + pairs + self.network(torch.cat([vectors.flatten(1), dense], dim=1))
        if self.linear_dense is not None:
            logit = logit + self.linear_dense(dense)
        # Beside a zero, softmax gives the sigmoid, so clients treat every model of ours alike.
        return torch.cat([torch.zeros_like(logit), logit], dim=1) if self.has_two_classes else logit


def deepfm(data: TableData, *, embedding_size: int, hidden_sizes: Sequence[int], dropout: float | None) -> DeepFM:
    """The model of `deepfm_movielens` and `deepfm_criteo`."""
    features, outputs = data.features, None if data.learning_task.is_binary else len(data.labels)
    return DeepFM(features.vocabulary_sizes, len(features.dense), embedding_size, hidden_sizes, dropout or 0.0, outputs)
