"""An encoder that exists only as a TorchScript archive, under a new head."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from lightning_finetune.data.text import TextData
from lightning_finetune.export.exporter import export_model
from lightning_finetune.introspect.signatures import forward_parameters
from lightning_finetune.models.classifiers import HEAD_DROPOUT, Pooling, real_tokens
from lightning_finetune.models.encoder import load_encoder
from lightning_finetune.models.heads import start_head
from lightning_finetune.models.own_archive import checked, has_our_head, open_archive, our_own_again, require_any_shape
from lightning_finetune.models.starting_points import OnlyAnArchive
from lightning_finetune.torchscript.archive_modes import set_dropout
from lightning_finetune.torchscript.loading import load_torchscript

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class ArchiveClassifier(nn.Module):
    """The archive may give a vector per token or per row, alone or as the first of several outputs."""

    def __init__(
        self, encoder: nn.Module, example: tuple[torch.Tensor, ...], classes: int, per_token: bool, pooling: Pooling
    ) -> None:
        super().__init__()
        self.pooling = pooling
        self.encoder = encoder
        self._input_order = _input_order(encoder)
        self._per_token = per_token
        with torch.no_grad():
            width = self.eval().vectors(*example).size(-1)
        self.dropout = nn.Dropout(HEAD_DROPOUT)
        self.head = nn.Linear(width, classes)

    def vectors(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        inputs = (input_ids, attention_mask, torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids)
        output = self.encoder(*(inputs[index] for index in self._input_order))
        if isinstance(output, Mapping):
            output = output.get("last_hidden_state", next(iter(output.values())))
        first: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        if first.dim() == 3:
            return real_tokens(first, attention_mask) if self._per_token else self.pooling(first, attention_mask)
        if self._per_token:
            raise TypeError("it gives one vector per row, and tagging needs one per token.")
        return first

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(self.vectors(input_ids, attention_mask)))


class PairArchiveClassifier(ArchiveClassifier):
    def forward(  # type: ignore[override]
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
    ) -> torch.Tensor:
        return self.head(self.dropout(self.vectors(input_ids, attention_mask, token_type_ids)))


class _TokenVectors(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.transformer(input_ids=input_ids, attention_mask=attention_mask, **segments).last_hidden_state


def archive_classifier(
    data: TextData,
    *,
    name: str | None,
    default_encoder: str,
    revision: str | None = None,
    dropout: float | None = None,
    forget_labels: bool = False,
) -> nn.Module:
    """The model of `torchscript_reviews`. `name` is an archive, or the model folder of an earlier run."""
    if name is None:
        encoder, _ = load_encoder(default_encoder, data, revision)
        model = _under_new_head(_archive_of(encoder, _example(data)), data, Pooling.of(encoder))
    else:
        model = _classifier_on(Path(name) / "model.pt" if Path(name).is_dir() else Path(name), data, forget_labels)
    if dropout is not None:
        set_dropout(model, dropout)
    return model


def _example(data: TextData) -> tuple[torch.Tensor, ...]:
    assert data.lengths is not None
    by_length = data.lengths.argsort(kind="stable")
    return data.inputs(by_length[[len(by_length) // 2, 0]])


def _under_new_head(archive: nn.Module, data: TextData, pooling: Pooling) -> nn.Module:
    if len(_input_order(archive)) < len(_INPUTS):
        data.drop_segments()
    kind = PairArchiveClassifier if data.row_encoder.with_segments else ArchiveClassifier
    model = kind(archive, _example(data), len(data.labels), data.per_token, pooling)
    start_head(model.head, data)
    return model


def _archive_of(encoder: nn.Module, example: tuple[torch.Tensor, ...]) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        export_model(_TokenVectors(encoder), Path(folder) / "encoder.pt", example)
        return load_torchscript(Path(folder) / "encoder.pt", map_location="cpu")


def _classifier_on(path: Path, data: TextData, forget_labels: bool) -> nn.Module:
    archive = open_archive(path, data)
    if path.name == "model.pt" and (path.parent / "serving.properties").is_file() and has_our_head(archive):
        return our_own_again(archive, OnlyAnArchive(str(path.parent), path.parent), data, forget_labels)
    model = checked(lambda: _under_new_head(archive, data, Pooling()), path)
    checked(lambda: require_any_shape(model, data), path)
    return model


def _input_order(archive: nn.Module) -> list[int]:
    """For each argument of the archive, its place in `_INPUTS`: by name if the names are those, else by position."""
    arguments = forward_parameters(archive)
    names = [
        each.name for at, each in enumerate(arguments) if at < 2 or each.default is each.empty or each.name in _INPUTS
    ]
    if not 2 <= len(names) <= len(_INPUTS):
        raise TypeError(f"it takes ({', '.join(names)}).")
    return [_INPUTS.index(name) for name in names] if set(names) <= set(_INPUTS) else list(range(len(names)))
