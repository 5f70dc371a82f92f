"""A pretrained Hugging Face encoder under a new head."""

import warnings
from typing import Any

import torch
from torch import nn

from lightning_finetune import unpadding
from lightning_finetune.data.hub import load_pretrained
from lightning_finetune.data.text import TextData
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.models import encoder_trial
from lightning_finetune.models.adapters import with_adapters
from lightning_finetune.models.heads import start_head
from lightning_finetune.models.pooling import mean_of_tokens, real_tokens
from lightning_finetune.unpadding.hardware import forget_old_shapes
from lightning_finetune.wording import listing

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


def pretrained_classifier(
    data: TextData,
    *,
    name: str,
    revision: str | None = None,
    dropout: float | None = None,
    unpad: bool = True,
    lora_rank: int | None = None,
) -> TextClassifier:
    """The model of `bert_reviews` and, with a rank, of `bert_reviews_lora`."""
    forget_old_shapes()
    encoder, vector_size = load_encoder(name, data, revision, dropout)
    if unpad:
        unpadding.unpad(encoder)
    if lora_rank is not None:
        encoder = with_adapters(encoder, lora_rank)
    kind = PairClassifier if data.row_encoder.with_segments else TextClassifier
    dropout = HEAD_DROPOUT if dropout is None else dropout
    model = kind(encoder, vector_size, len(data.labels), dropout, data.learning_task.tags_words)
    start_head(model.head, data)
    return model


def load_encoder(
    name: str | None, data: TextData, revision: str | None = None, dropout: float | None = None
) -> tuple[Any, int]:
    """The encoder in fp32, tried on the data's shortest and longest text, and the size of its token vectors."""
    if not name:
        raise ConfigError("model.name is empty. Set it to a hub name or a local folder.")
    encoder = _pretrained_encoder(name, revision, dropout)
    known_tokens = getattr(encoder.config.get_text_config(), "vocab_size", None)
    if known_tokens and data.tokenizer.vocabulary_size > known_tokens:
        raise ConfigError(
            f"The tokenizer has {data.tokenizer.vocabulary_size:,} tokens, but {name} knows only {known_tokens:,}.\n"
            "Set data.tokenizer to the tokenizer that the model was trained with."
        )
    if (getattr(encoder.config.get_text_config(), "type_vocab_size", None) or 0) < 2:
        data.drop_segments()
    assert data.lengths is not None
    by_length = data.lengths.argsort(kind="stable")
    shortest, middling, longest = (data.inputs(by_length[[at]])[:2] for at in (0, len(by_length) // 2, -1))
    encoder_trial.drop_pooler(encoder, middling)
    vector_size = encoder_trial.vector_size(encoder, name, middling)
    encoder_trial.require_lengths(encoder, name, [shortest, longest])
    if shortest[0].size(1) < longest[0].size(1):
        encoder_trial.warn_if_padding_counts(encoder, name, shortest, data.tokenizer.pad_token_id)
    return encoder, vector_size


def _pretrained_encoder(name: str, revision: str | None, dropout: float | None) -> Any:
    config = load_pretrained("AutoConfig", name, revision)
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(f"{name} is an encoder-decoder model. Set model.name to an encoder of the BERT family.")
    if config.model_type == "mra":
        raise ConfigError(f"{name} needs a kernel from the hub, or its attention is all zeros. Set another model.name.")
    if dropout is not None:
        for key, value in config.to_dict().items():
            if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):
                setattr(config, key, float(dropout))
    # On a GPU, transformers would download kernels and run them, whatever `trust_remote_code` says.
    encoder, loading = load_pretrained(
        "AutoModel", name, revision, config=config, dtype=torch.float32, use_kernels=False, output_loading_info=True
    )
    if encoder.main_input_name != "input_ids":
        raise ConfigError(f"{name} does not take text. Set model.name to an encoder of the BERT family.")
    missing = sorted(key for key in loading["missing_keys"] if not key.startswith("pooler."))
    if missing:
        warnings.warn(
            f"{name} holds no weights for {listing(missing, 3)}, so they start from random values. "
            "Check that its config.json belongs to its weights.",
            FineTuneWarning,
            stacklevel=2,
        )
    return encoder
