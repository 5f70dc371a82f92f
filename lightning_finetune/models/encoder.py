"""A pretrained Hugging Face encoder under a head: a new one, or the one that it has for these labels."""

import warnings
from typing import Any

import numpy as np

from lightning_finetune import unpadding
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.recipes import adopt_pooling
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.extras import import_extra
from lightning_finetune.models import encoder_trial, padding
from lightning_finetune.models.adapters import with_adapters
from lightning_finetune.models.classifiers import (
    HEAD_DROPOUT,
    NativeClassifier,
    NativePairClassifier,
    PairClassifier,
    Pooling,
    TextClassifier,
    auto_class,
)
from lightning_finetune.models.heads import start_head
from lightning_finetune.models.own_archive import has_our_head, open_archive, our_own_again
from lightning_finetune.models.starting_points import OnlyAnArchive, Places, StartingPoint, find_starting_point
from lightning_finetune.old_runs import old_run
from lightning_finetune.tasks import Task
from lightning_finetune.torchscript.archive_modes import set_dropout
from lightning_finetune.unpadding.hardware import forget_old_shapes
from lightning_finetune.wording import listing

# Of an encoder's tensors, and of their values. One layer of twelve is more.
_MOST_LACKING = 0.05


def pretrained_classifier(
    data: TextData,
    *,
    name: str,
    revision: str | None = None,
    head: str | None = None,
    dropout: float | None = None,
    unpad: bool = True,
    lora_rank: int | None = None,
    forget_labels: bool = False,
) -> Any:
    """The model of `bert_reviews` and, with a rank, of `bert_reviews_lora`."""
    forget_old_shapes()
    start, task = find_starting_point(name, revision), data.learning_task
    if isinstance(start, OnlyAnArchive):
        return _as_an_archive(start, data, dropout, forget_labels, is_as_it_was=head != "native" and lora_rank is None)
    if not forget_labels:
        start.require_its_labels(data, data.per_token)
    places = start.places_of(task, data.per_token)
    head = head or (start.head if places else "mean")
    of_recipe = _follow_recipe(start, data, is_native=head == "native")
    if head == "native":
        model, has_weights = _native_classifier(start, data, dropout)
        places = places if has_weights else None
        if not (places and start.head == head):
            model.start_neck()
        model.encoder = _prepared(model.encoder, unpad, lora_rank)
    else:
        model = _mean_classifier(start, data, dropout, unpad, lora_rank)
    is_kept = places is not None and head == start.head
    earlier = start.last_layer(model.head) if is_kept else None
    if isinstance(model, NativeClassifier):
        model.take_labels(task)
    if earlier and places:
        earlier.for_task(task, places).write_to(model.head)
    elif model.head.bias is not None:
        start_head(model.head, data)
    model.takes_no_padding = data.is_scored_unpadded
    model.head_origin = start.origin(places if is_kept else None, _remark(start, str(head), places, task) + of_recipe)
    return model


def _as_an_archive(
    start: OnlyAnArchive, data: TextData, dropout: float | None, forget_labels: bool, *, is_as_it_was: bool
) -> Any:
    if not (is_as_it_was and has_our_head(archive := open_archive(start.path, data))):
        raise start.refusal()
    model = our_own_again(archive, start, data, forget_labels)
    if dropout is not None:
        set_dropout(model, dropout)
    return model


def load_encoder(
    name: str | None, data: TextData, revision: str | None = None, dropout: float | None = None
) -> tuple[Any, int]:
    """The encoder in fp32, tried on the data's shortest and longest text, and the size of its token vectors."""
    start = find_starting_point(name, revision)
    _follow_recipe(start, data, is_native=False)
    return _bare_encoder(start, data, dropout)


def _follow_recipe(start: StartingPoint, data: TextData, *, is_native: bool) -> str:
    """Returns what that adds to the remark on the head."""
    if data.per_token or not (recipe := start.recipe()):
        return ""
    if is_native:
        remark = "It pools as transformers does, whatever the checkpoint's modules.json says."
    else:
        remark = adopt_pooling(start.config, recipe, data.tokenizer.prompt)
    prompt = data.tokenizer.prompt and f"Each text gets the prompt {data.tokenizer.prompt!r}."
    return "".join(f" {each}" for each in (remark, prompt) if each)


def _mean_classifier(
    start: StartingPoint, data: TextData, dropout: float | None, unpad: bool, lora_rank: int | None
) -> Any:
    encoder, vector_size = _bare_encoder(start, data, dropout)
    kind = PairClassifier if data.row_encoder.with_segments else TextClassifier
    dropout = HEAD_DROPOUT if dropout is None else dropout
    vector_size *= 1 if data.per_token else len(Pooling.of(encoder).modes)
    return kind(_prepared(encoder, unpad, lora_rank), vector_size, len(data.labels), dropout, data.per_token)


def _native_classifier(start: StartingPoint, data: TextData, dropout: float | None) -> tuple[Any, bool]:
    """Also returns whether the start had every weight of the head."""
    per_token, config = data.per_token, start.config
    transformers = import_extra("transformers", "text", "A pretrained text model")
    known = (
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
        if per_token
        else transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    )
    if type(config) not in known:
        raise ConfigError(
            f"transformers has no head of this task for {start.name} ({config.model_type}).\n"
            "Set model.head=mean and leave huggingface out of export.formats, or choose another model.name."
        )
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = data.tokenizer.pad_token_id
    network, missing = _load(start, auto_class(per_token), dropout)
    _try_on_data(network.base_model, start.name, data, keep_pooler=True)
    model = (NativePairClassifier if data.row_encoder.with_segments else NativeClassifier)(network, per_token)
    if model.head.bias is None and data.learning_task.output_scale[1]:
        raise ConfigError(
            f"The head of {type(network).__name__} has no bias, so it cannot give numbers in the file's unit.\n"
            "Set model.head=mean and leave huggingface out of export.formats, or choose another model.name."
        )
    if not per_token:
        _try_head_on_padding(model, data)
    return model, not missing


def _try_head_on_padding(model: NativeClassifier, data: TextData) -> None:
    assert data.lengths is not None
    trial = model.logits, data.inputs(np.array([data.lengths.argmax()]))[0], data.tokenizer.pad_token_id
    if not data.is_scored_unpadded and encoder_trial.head_reads_padding(*trial):
        # A decoder finds a row's last token by this id. Others count positions from it, so they keep theirs.
        model.network.config.pad_token_id = data.tokenizer.pad_token_id
        data.is_scored_unpadded = encoder_trial.head_reads_padding(*trial)


def _prepared(encoder: Any, unpad: bool, lora_rank: int | None) -> Any:
    if unpad:
        unpadding.unpad(encoder)
    return encoder if lora_rank is None else with_adapters(encoder, lora_rank)


def _remark(start: StartingPoint, head: str, places: Places | None, task: Task) -> str:
    if places and head != start.head:
        return f"The {head} head is new. {start.name} has a {start.head} one, which model.head={start.head} keeps."
    return start.remark(f"{head} head", places, task)


def _bare_encoder(start: StartingPoint, data: TextData, dropout: float | None) -> tuple[Any, int]:
    encoder, _ = _load(start, "AutoModel", dropout)
    return encoder, _try_on_data(encoder, start.name, data, keep_pooler=False)


def _try_on_data(encoder: Any, name: str, data: TextData, *, keep_pooler: bool) -> int:
    """Returns the size of the encoder's token vectors."""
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
    if not keep_pooler:
        encoder_trial.drop_pooler(encoder, middling)
    vector_size = encoder_trial.vector_size(encoder, name, middling)
    encoder_trial.require_lengths(encoder, name, [shortest, longest])
    data.is_scored_unpadded = encoder_trial.encoder_reads_padding(encoder, longest[0], data.tokenizer.pad_token_id)
    return vector_size


def _load(start: StartingPoint, kind: str, dropout: float | None) -> tuple[Any, set[str]]:
    """Also returns the names of the weights that the start lacks."""
    if isinstance(start, OnlyAnArchive):
        raise start.refusal()
    name, config = start.name, start.config
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(f"{name} is an encoder-decoder model. Set model.name to an encoder of the BERT family.")
    if config.model_type == "mra":
        raise ConfigError(f"{name} needs a kernel from the hub, or its attention is all zeros. Set another model.name.")
    if dropout is not None:
        for key, value in config.to_dict().items():
            if ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float):
                setattr(config, key, float(dropout))
    network, missing = start.load(kind)
    if network.main_input_name != "input_ids":
        raise ConfigError(f"{name} does not take text. Set model.name to an encoder of the BERT family.")
    _require_weights(network, missing, name)
    padding.seal(network.base_model)
    return network, missing


def _require_weights(network: Any, missing: set[str], name: str) -> None:
    prefix = "" if network is network.base_model else f"{network.base_model_prefix}."
    weights = network.base_model.named_parameters()
    sizes = {prefix + key: weight.numel() for key, weight in weights if not key.startswith("pooler.")}
    lacking = sorted(missing & sizes.keys())
    if not lacking:
        return
    finding = f"{name} lacks {len(lacking):,} of its encoder's {len(sizes):,} weights ({listing(lacking, 3)})"
    share = max(len(lacking) / len(sizes), sum(sizes[key] for key in lacking) / sum(sizes.values()))
    if share > _MOST_LACKING and not old_run():
        raise ConfigError(
            f"{finding}, so it would not be the pretrained model.\nIts config.json may belong to other weights, or "
            "they were saved from a wrapper, which puts a prefix such as 'module.' or '_orig_mod.' before each name. "
            "Save the model inside the wrapper with save_pretrained."
        )
    warnings.warn(f"{finding}. They start from random values.", FineTuneWarning, stacklevel=2)
