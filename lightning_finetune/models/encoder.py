"""A pretrained Hugging Face encoder under a new head."""

import warnings
from typing import Any

import torch
from torch import nn

from lightning_finetune import unpadding
from lightning_finetune.data.hub import load_pretrained
from lightning_finetune.data.labels import listing
from lightning_finetune.data.text import TextData
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.models.adapters import with_adapters
from lightning_finetune.models.pooling import mean_of_tokens
from lightning_finetune.unpadding.hardware import forget_old_shapes

HEAD_DROPOUT = 0.1


class TextClassifier(nn.Module):
    """An encoder, the mean of its token vectors, and a linear head."""

    def __init__(self, encoder: Any, classes: int, dropout: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head(self.dropout(mean_of_tokens(hidden, attention_mask)))


def pretrained_classifier(
    data: TextData, *, name: str, dropout: float | None = None, unpad: bool = True, lora_rank: int | None = None
) -> TextClassifier:
    """The model of `bert_reviews` and, with a rank, of `bert_reviews_lora`."""
    forget_old_shapes()
    encoder = load_encoder(name, dropout)
    known_tokens = encoder.get_input_embeddings().num_embeddings
    if data.tokenizer.vocabulary_size > known_tokens:
        raise ConfigError(
            f"The tokenizer has {data.tokenizer.vocabulary_size:,} tokens, but {name} knows only {known_tokens:,}.\n"
            "Set data.tokenizer to the tokenizer that the model was trained with."
        )
    if unpad:
        unpadding.unpad(encoder)
    if lora_rank is not None:
        encoder = with_adapters(encoder, lora_rank)
    return TextClassifier(encoder, len(data.labels), HEAD_DROPOUT if dropout is None else dropout)


def load_encoder(name: str | None, dropout: float | None = None) -> Any:
    """The encoder in fp32, with no pooler: nothing here uses one."""
    if not name:
        raise ConfigError("model.name is empty. Set it to a hub name or a local folder.")
    config = load_pretrained("AutoConfig", name)
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(f"{name} is an encoder-decoder model. Set model.name to an encoder of the BERT family.")
    if dropout is not None:
        for key, value in config.to_dict().items():
            if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):
                setattr(config, key, float(dropout))
    encoder, loading = load_pretrained("AutoModel", name, config=config, dtype=torch.float32, output_loading_info=True)
    if encoder.main_input_name != "input_ids":
        raise ConfigError(f"{name} does not take text. Set model.name to an encoder of the BERT family.")
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    missing = sorted(key for key in loading["missing_keys"] if not key.startswith("pooler."))
    if missing:
        warnings.warn(
            f"{name} holds no weights for {listing(missing, 3)}, so they start from random values. "
            "Check that its config.json belongs to its weights.",
            FineTuneWarning,
            stacklevel=2,
        )
    return encoder
