"""An encoder that exists only as a TorchScript archive, under a new head."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.errors import ConfigError
from lightning_finetune.export.exporter import export_model
from lightning_finetune.introspect.signatures import argument_names, forward_parameters
from lightning_finetune.model_folder import read_model_config
from lightning_finetune.models.classifiers import HEAD_DROPOUT, Pooling, real_tokens
from lightning_finetune.models.encoder import load_encoder
from lightning_finetune.models.heads import start_head
from lightning_finetune.old_runs import old_run
from lightning_finetune.torchscript.archive_modes import set_dropout
from lightning_finetune.torchscript.loading import load_torchscript

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# Embedding tables are often rounded up to a multiple of 64 or 128 rows.
_MOST_SPARE_ROWS = 128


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
    data: TextData, *, name: str | None, default_encoder: str, revision: str | None = None, dropout: float | None = None
) -> nn.Module:
    """The model of `torchscript_reviews`. `name` is an archive, or the model folder of an earlier run."""
    if name is None:
        encoder, _ = load_encoder(default_encoder, data, revision)
        model = _under_new_head(_archive_of(encoder, _example(data)), data, Pooling.of(encoder))
    else:
        model = _classifier_on(Path(name) / "model.pt" if Path(name).is_dir() else Path(name), data)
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


def _classifier_on(path: Path, data: TextData) -> nn.Module:
    archive: Any = load_torchscript(path, map_location="cpu")
    # What was frozen when the archive was saved says nothing about this run, which has `unfreeze` for that.
    for weight in archive.parameters():
        weight.requires_grad_(weight.is_floating_point())
    tokens = data.tokenizer.vocabulary_size
    most = tokens + _MOST_SPARE_ROWS if data.tokenizer.assumed else float("inf")
    if not any(weight.dim() == 2 and tokens <= len(weight) < most for weight in archive.parameters()):
        raise ConfigError(
            f"The tokenizer has {tokens:,} tokens, and {path} has no embedding table of that size.\n"
            "Put the archive's own tokenizer.json beside it, or set data.tokenizer to its hub name."
        )
    # A model of ours that predicts a number has the one that trains inside it.
    inner = getattr(archive, "model", archive)
    if path.name == "model.pt" and (path.parent / "serving.properties").is_file() and hasattr(inner, "head"):
        _require_same_order(archive, inner, path)
        model = _our_own_again(inner, path.parent, data)
    else:
        model = _checked(lambda: _under_new_head(archive, data, Pooling()), path)
    _checked(lambda: _require_any_shape(model, data), path)
    return model


def _require_same_order(archive: nn.Module, inner: nn.Module, path: Path) -> None:
    """A trace orders the arguments of an inner module by their first use."""
    outer_names, names = argument_names(archive), argument_names(inner)
    if names != outer_names and set(names) == set(outer_names) and not old_run():
        raise ConfigError(
            f"The model within {path} takes its inputs in another order, so it cannot be trained on.\n"
            "Start from the folder of its run, with +experiment=bert_reviews."
        )


def _our_own_again(archive: Any, folder: Path, data: TextData) -> nn.Module:
    """It keeps its head for the same task and labels, and gets a new one in its place for others."""
    config, task = read_model_config(folder), data.learning_task
    if not config.get("token_type_ids"):
        data.drop_segments()
    fits = (config["inputs"] == WordsEncoder.name) == data.per_token
    if not fits or bool(config.get("token_type_ids")) != data.row_encoder.with_segments:
        raise ConfigError(
            f"The model in {folder} was exported for {config['inputs']} inputs, and these are {data.row_encoder.name} "
            "inputs.\nStart from the encoder that it was made from, with +experiment=bert_reviews."
        )
    if (config["task"], config["labels"]) != (task.name, task.labels):
        head = nn.Linear(archive.head.weight.size(1), len(task.labels))
        start_head(head, data)
        archive.head.weight, archive.head.bias = head.weight, head.bias
    return archive


def _checked(action: Any, path: Path) -> Any:
    try:
        return action()
    except (RuntimeError, IndexError, TypeError, torch.jit.Error) as error:
        cause = str(error).strip().splitlines()[-1]
        raise ConfigError(
            f"{path} cannot serve as a text encoder: {cause}\nIt must take input_ids and attention_mask of any batch "
            "size and of any length up to data.max_length, and give a vector per token or per row. "
            "Lower data.max_length if it is past the archive's limit, or write the archive with export_model."
        ) from error


def _require_any_shape(model: nn.Module, data: TextData) -> None:
    """A plain trace may have baked in its example's size or padding, and would then train on wrong vectors."""
    assert data.lengths is not None
    rows = data.lengths.argsort(kind="stable")[[0, len(data.lengths) // 2, -1]]
    with torch.no_grad():
        together = model.eval()(*data.inputs(rows))
        alone = [model(*data.inputs(rows[at : at + 1]))[0] for at in range(len(rows))]
    # An answer per token is longer in the batch, by the padding.
    agree = (
        torch.allclose(row[: len(own)], own, atol=1e-3, rtol=1e-3) for row, own in zip(together, alone, strict=False)
    )
    if len(together) != len(alone) or not all(agree):
        raise RuntimeError("its answer for a row depends on the other rows of the batch, or on the padding.")


def _input_order(archive: nn.Module) -> list[int]:
    """For each argument of the archive, its place in `_INPUTS`: by name if the names are those, else by position."""
    arguments = forward_parameters(archive)
    names = [
        each.name for at, each in enumerate(arguments) if at < 2 or each.default is each.empty or each.name in _INPUTS
    ]
    if not 2 <= len(names) <= len(_INPUTS):
        raise TypeError(f"it takes ({', '.join(names)}).")
    return [_INPUTS.index(name) for name in names] if set(names) <= set(_INPUTS) else list(range(len(names)))
