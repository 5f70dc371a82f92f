"""A pretrained backbone of timm or transformers, with its checkpoint's preprocessing, under a head."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_finetune.data.image import ImageData
from lightning_finetune.data.text.hub import load_pretrained
from lightning_finetune.errors import ConfigError
from lightning_finetune.extras import import_extra
from lightning_finetune.models.heads import start_head
from lightning_finetune.models.image_classifier import ImageClassifier
from lightning_finetune.models.image_processors import preprocess_like
from lightning_finetune.models.preprocessing import Preprocess
from lightning_finetune.models.starting_points import StartingPoint, find_starting_point
from lightning_finetune.wording import listing

_PURPOSE = "A pretrained model of pictures"
_ADVICE = (
    "Set model.name to a folder with a model and its image processor, or to a hub name such as:\n"
    "  facebook/dinov2-small\n  google/vit-base-patch16-224\n  timm/resnet18.a1_in1k"
)


def pretrained_backbone(
    data: ImageData,
    *,
    name: str,
    revision: str | None = None,
    frozen: bool = True,
    image_size: int | None = None,
    dropout: float | None = None,
    forget_labels: bool = False,
) -> ImageClassifier:
    """The model of `images`."""
    for package in ("transformers", "timm"):
        import_extra(package, "images", _PURPOSE)
    with _with_advice_for_pictures():
        start = find_starting_point(_on_the_hub(name), revision)
        encoder, missing = _load(start, dropout)
        preprocess = start.preprocess or preprocess_like(
            load_pretrained("AutoImageProcessor", start.name, revision), name
        )
    preprocess = _at_size(preprocess, image_size)
    data.frame_for(preprocess)
    vector_size = _try_out(ImageClassifier(preprocess, encoder, 1, 1, 0), name)
    if lacking := sorted(missing & dict(encoder.named_parameters()).keys()):
        raise ConfigError(
            f"{name} lacks {len(lacking):,} weights of its backbone ({listing(lacking, 3)}), so it would not be the "
            "pretrained model.\nIts config.json may belong to other weights, or they were saved from a wrapper."
        )
    model = ImageClassifier(preprocess, encoder.requires_grad_(not frozen), vector_size, len(data.labels), dropout or 0)
    task = data.learning_task
    if start.preprocess and not forget_labels:
        start.require_its_labels(data, False)
    places = start.places_of(task, False) if start.preprocess else None
    if places:
        start.last_layer(model.head).for_task(task, places).write_to(model.head)
    else:
        start_head(model.head, data)
    how = "frozen (model.frozen=false trains it)" if frozen else "trained too"
    size = " x ".join(map(str, preprocess.crop))
    remark = f"{name} sees {size} pixels, and is {how}. "
    remark += start.remark("head", places, task) if places else "The head is new."
    model.head_origin = start.origin(places, remark)  # type: ignore[assignment]
    return model


def _on_the_hub(name: str) -> str:
    """timm's own names, such as `resnet18`, stand for its repositories."""
    timm = import_extra("timm", "images", _PURPOSE)
    if not name or Path(name).exists() or not timm.is_model(name):
        return name and name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    try:
        return str(timm.get_pretrained_cfg(name).hf_hub_id or name)
    except (RuntimeError, AttributeError):  # It has no weights under this tag, as the hub will say.
        return f"timm/{name}"


@contextmanager
def _with_advice_for_pictures() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        finding, is_for_texts, _ = str(error).partition("\nSet model.name to a folder written by")
        if not is_for_texts:
            raise
        raise ConfigError(f"{finding}\n{_ADVICE}") from error.__cause__


def _load(start: StartingPoint, dropout: float | None) -> tuple[Any, set[str]]:
    # Of a model for pictures and texts, such as CLIP, only the half for pictures.
    config = start.config = getattr(start.config, "vision_config", None) or start.config
    for key, value in config.to_dict().items() if dropout is not None else ():
        if ("dropout" in key or "drop_path" in key) and type(value) in (int, float):
            setattr(config, key, float(dropout or 0))
    encoder, missing = start.load("AutoModel")
    if encoder.main_input_name != "pixel_values":
        raise ConfigError(f"{start.name} does not take pictures.\n{_ADVICE}")
    return encoder, missing


def _at_size(preprocess: Preprocess, size: int | None) -> Preprocess:
    """With the checkpoint's share of the picture in the crop."""
    if size is None:
        return preprocess
    factor = size / min(preprocess.crop)
    sizes: dict[str, Any] = {
        key: [round(each * factor) for each in getattr(preprocess, key)] for key in ("crop", "resize")
    }
    return Preprocess(**preprocess.arguments() | sizes)


def _try_out(model: ImageClassifier, name: str) -> int:
    """Returns the size of its vectors. Weights that have no part in them, such as a mask token, become buffers."""
    weights = dict(model.encoder.requires_grad_().named_parameters())
    try:
        vectors = model.eval().vectors(torch.full((1, *model.preprocess.resize, 3), 128, dtype=torch.uint8))
    except Exception as error:  # Each architecture fails in its own way.
        raise ConfigError(
            f"{name} gives no features for a picture of {model.preprocess.crop}: {str(error).strip():.200}\n"
            "Leave out model.image_size, or set another model.name."
        ) from error
    gradients = torch.autograd.grad(vectors.sum(), list(weights.values()), allow_unused=True)
    for key in (key for key, gradient in zip(weights, gradients, strict=True) if gradient is None):
        owner, _, attribute = key.rpartition(".")
        part: nn.Module = model.encoder.get_submodule(owner)
        delattr(part, attribute)
        part.register_buffer(attribute, weights[key].detach())
    return vectors.size(1)
