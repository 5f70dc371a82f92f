"""A model.pt of ours that trains on as it is, and what any archive must pass before it trains."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.errors import ConfigError
from lightning_finetune.introspect.signatures import argument_names
from lightning_finetune.model_folder import require_intact
from lightning_finetune.models.heads import start_head
from lightning_finetune.models.starting_points import OnlyAnArchive
from lightning_finetune.old_runs import old_run
from lightning_finetune.torchscript.loading import load_torchscript

# Embedding tables are often rounded up to a multiple of 64 or 128 rows.
_MOST_SPARE_ROWS = 128


def open_archive(path: Path, data: TextData) -> Any:
    archive = load_torchscript(path, map_location="cpu")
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
    return archive


def has_our_head(archive: Any) -> bool:
    return hasattr(_trained_part(archive), "head")


def _trained_part(archive: Any) -> Any:
    """A model of ours that predicts a number has the one that trains inside it."""
    return getattr(archive, "model", archive)


def our_own_again(archive: Any, start: OnlyAnArchive, data: TextData, forget_labels: bool) -> Any:
    """Its head keeps its rows for the labels that it knows."""
    model, task = _trained_part(archive), data.learning_task
    require_intact(start.path.parent, start.stored, start.path.name)
    _require_same_order(archive, model, start.path)
    _require_same_inputs(start, data)
    if not forget_labels:
        start.require_its_labels(data, data.per_token)
    head = nn.Linear(model.head.weight.size(1), len(task.labels), bias=getattr(model.head, "bias", None) is not None)
    if places := start.places_of(task, data.per_token):
        start.last_layer(model.head).for_task(task, places).write_to(head)
    elif head.bias is not None:
        start_head(head, data)
    model.head.weight = head.weight
    if head.bias is not None:
        model.head.bias = head.bias
    checked(lambda: require_any_shape(model, data), start.path)
    remark = f"{start.path} trains as the archive that it is. {start.remark('head', places, task)}"
    model.head_origin = start.origin(None if old_run() else places, remark)
    return model


def _require_same_order(archive: nn.Module, inner: nn.Module, path: Path) -> None:
    """A trace orders the arguments of an inner module by their first use."""
    outer_names, names = argument_names(archive), argument_names(inner)
    if names != outer_names and set(names) == set(outer_names) and not old_run():
        raise ConfigError(
            f"The model within {path} takes its inputs in another order, so it cannot be trained on.\n"
            "Start from the folder of its run, with +experiment=bert_reviews."
        )


def _require_same_inputs(start: OnlyAnArchive, data: TextData) -> None:
    config = start.stored
    if not config.get("token_type_ids"):
        data.drop_segments()
    fits = (config["inputs"] == WordsEncoder.name) == data.per_token
    if not fits or bool(config.get("token_type_ids")) != data.row_encoder.with_segments:
        raise ConfigError(
            f"The model in {start.path.parent} was exported for {config['inputs']} inputs, and these are "
            f"{data.row_encoder.name} inputs.\nStart from the encoder that it was made from, with "
            "+experiment=bert_reviews."
        )


def checked(action: Callable[[], Any], path: Path) -> Any:
    try:
        return action()
    except (RuntimeError, IndexError, TypeError, torch.jit.Error) as error:
        cause = str(error).strip().splitlines()[-1]
        raise ConfigError(
            f"{path} cannot serve as a text encoder: {cause}\nIt must take input_ids and attention_mask of any batch "
            "size and of any length up to data.max_length, and give a vector per token or per row. "
            "Lower data.max_length if it is past the archive's limit, or write the archive with export_model."
        ) from error


def require_any_shape(model: nn.Module, data: TextData) -> None:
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
