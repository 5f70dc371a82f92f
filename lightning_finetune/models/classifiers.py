"""An encoder under a head: a linear one on its pooled token vectors, or the one that transformers gives it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_finetune.data.text.recipes import POOLING_KEY
from lightning_finetune.errors import ConfigError
from lightning_finetune.models.padding import padded_on_the_left, reads_last_column
from lightning_finetune.tasks import Task
from lightning_finetune.unpadding.heads import reading_first_token, reads_first_token

HEAD_DROPOUT = 0.1
# About that of a plain mean of token vectors, so that one learning rate suits the head on both.
_VECTOR_LENGTH = 5


def mean_of_tokens(hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """The mean over real tokens. It learns faster than the first token's vector, and padding has no say in it."""
    mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)


@dataclass(frozen=True)
class Pooling:
    """`modes` have their names in sentence-transformers. The first `skipped` tokens are a prompt that has no say."""

    modes: tuple[str, ...] = ("mean",)
    skipped: int = 0
    # Whether all vectors get one length, for an encoder that was trained on their directions alone.
    normalizes: bool = False

    @classmethod
    def of(cls, encoder: Any) -> "Pooling":
        stored = getattr(getattr(encoder, "config", None), POOLING_KEY, None)
        return cls(tuple(stored["modes"]), stored["skipped"], stored.get("normalizes", False)) if stored else cls()

    def __call__(self, hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        vectors = self._pooled(hidden, attention_mask)
        if not self.normalizes:
            return vectors
        vectors = vectors.float()
        return vectors * (_VECTOR_LENGTH / (vectors.square().sum(1, keepdim=True) + 1e-12).sqrt())

    def _pooled(self, hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        if self.modes == ("mean",) and not self.skipped:
            return mean_of_tokens(hidden, attention_mask)
        places, mask, is_last = self._tokens(attention_mask)
        modes = {
            "cls": lambda: mean_of_tokens(hidden, _first_of(mask)),
            "max": lambda: hidden.masked_fill(mask.unsqueeze(-1) == 0, torch.finfo(hidden.dtype).min).amax(1),
            "mean": lambda: mean_of_tokens(hidden, mask),
            "mean_sqrt_len_tokens": lambda: mean_of_tokens(hidden, mask) * mask.sum(1, keepdim=True).float().sqrt(),
            "weightedmean": lambda: mean_of_tokens(hidden.float(), mask * places),
            "lasttoken": lambda: mean_of_tokens(hidden, is_last),
        }
        return torch.cat([modes[mode]() for mode in self.modes], dim=1)

    @property
    def reads_one_token(self) -> bool:
        return self.modes in (("cls",), ("lasttoken",))

    def one_token(self, attention_mask: torch.Tensor) -> torch.Tensor:
        """A mask of that token."""
        _, mask, is_last = self._tokens(attention_mask)
        return _first_of(mask) if self.modes == ("cls",) else is_last

    def _tokens(self, attention_mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The place of each real token from 1 on, a mask of those that have a say, and one of the last."""
        places = attention_mask.cumsum(1) * attention_mask
        is_last = (places == attention_mask.sum(1, keepdim=True)).long() * attention_mask
        return places, torch.maximum((places > self.skipped).long(), is_last), is_last


def _first_of(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) == 1).long() * mask


def real_tokens(hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """Zeros at the padding, so that the outputs there are the same however the encoder treats it."""
    return hidden * attention_mask.unsqueeze(-1).to(hidden.dtype)


class TextClassifier(nn.Module):
    """An encoder, and a linear head on its pooled token vectors or, with `per_token`, on each of them."""

    def __init__(self, encoder: Any, vector_size: int, classes: int, dropout: float, per_token: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.pooling = Pooling.of(encoder)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(vector_size, classes)
        self.per_token = per_token

    def vectors(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """What the head gets."""
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        with reading_first_token(self.pooling.modes == ("cls",) and not (self.pooling.skipped or self.per_token)):
            hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **segments).last_hidden_state
        return real_tokens(hidden, attention_mask) if self.per_token else self.pooling(hidden, attention_mask)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(self.vectors(input_ids, attention_mask)))


class PairClassifier(TextClassifier):
    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.head(self.dropout(self.vectors(input_ids, attention_mask, token_type_ids)))


class NativeClassifier(nn.Module):
    """transformers' model computes. Its layers have the same names in every architecture, for the patterns of a run.

    They are `encoder`, `head`, which is the last linear layer, and `neck`, which holds any between the two.
    """

    def __init__(self, network: Any, per_token: bool) -> None:
        super().__init__()
        within = set(network.base_model.modules())
        layers = [part for part in network.modules() if part not in within and not any(part.children())]
        linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
        self.encoder = network.base_model
        self.neck = nn.ModuleList(layer for layer in layers if layer not in linear[-1:])
        self.head = linear[-1] if linear else nn.Linear(1, 1)
        if set(self.parameters()) != set(network.parameters()):
            raise ConfigError(f"The head of {type(network).__name__} is no stack of layers. Set model.head=mean.")
        self.per_token = per_token
        # In a tuple it is no submodule, which would give each weight a second name.
        self._network = (network,)

    @property
    def network(self) -> Any:
        return self._network[0]

    def logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **segments: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **segments}
        with reading_first_token(not torch.compiler.is_compiling() and reads_first_token(self.network)):
            logits = self.network(**(padded_on_the_left(inputs) if reads_last_column(self.network) else inputs)).logits
        return real_tokens(logits, attention_mask) if self.per_token else logits

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.logits(input_ids, attention_mask)

    def vectors(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """What the head gets. A decoder picks a row's token after its head, so the vectors take the logits' way."""
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        with self.head.register_forward_hook(lambda head, inputs, outputs: inputs[0]):
            return self.logits(input_ids, attention_mask, **segments)

    def start_neck(self) -> None:
        """Under a new head, have the layers before it pass the first token's vector on as it is.

        They are random, or trained for something else. MiniLM's pooler shrinks what tells rows apart to a sixth.
        """
        pooler = getattr(self.encoder, "pooler", None) or nn.Identity()
        for layer in (*pooler.modules(), *self.neck):
            if isinstance(layer, nn.Linear) and layer.in_features == layer.out_features:
                nn.init.eye_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def take_labels(self, task: Task) -> None:
        """Give the head an output for each of the task's labels, with new weights."""
        fresh = nn.Linear(self.head.in_features, len(task.labels), bias=self.head.bias is not None)
        self.head.weight, self.head.bias, self.head.out_features = fresh.weight, fresh.bias, fresh.out_features
        config = self.network.config
        config.id2label = dict(enumerate(task.labels))
        config.label2id = {label: index for index, label in enumerate(task.labels)}
        config.problem_type = task.pipeline and task.pipeline.problem_type
        self.network.num_labels = len(task.labels)


class NativePairClassifier(NativeClassifier):
    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.logits(input_ids, attention_mask, token_type_ids=token_type_ids)


def auto_class(per_token: bool) -> str:
    return "AutoModelForTokenClassification" if per_token else "AutoModelForSequenceClassification"


def has_token_head(config: Any) -> bool:
    return any(name.endswith("ForTokenClassification") for name in config.architectures or ())


def has_sequence_head(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
