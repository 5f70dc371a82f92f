"""A run's model from its checkpoint alone. The checkpoint's blueprint says what the training data told its maker."""

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_finetune.data.text.hub import from_config, load_pretrained
from lightning_finetune.errors import ConfigError
from lightning_finetune.extras import import_extra
from lightning_finetune.model_folder import is_model_folder, read_model_config, require_intact
from lightning_finetune.models.adapters import merge_adapters, with_adapters
from lightning_finetune.models.classifiers import (
    NativeClassifier,
    NativePairClassifier,
    PairClassifier,
    TextClassifier,
    auto_class,
)
from lightning_finetune.models.deepfm import DeepFM
from lightning_finetune.models.heads import as_served, calibrate_head, takes_no_padding
from lightning_finetune.models.image_classifier import ImageClassifier
from lightning_finetune.models.lstm import LSTMClassifier, PairLSTMClassifier
from lightning_finetune.models.padding import seal
from lightning_finetune.models.preprocessing import Preprocess
from lightning_finetune.own_files import user_path
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration
from lightning_finetune.torchscript.loading import load_torchscript

BLUEPRINT_KEY = "lightning_finetune_blueprint"
_KEY_IN_MODEL_FOLDER = "blueprint"
_FORMAT_VERSION = 1
# Checkpoints hold these names.
_CLASS_OF_KIND: dict[str, Any] = {
    "mean": TextClassifier,
    "mean_pair": PairClassifier,
    "native": NativeClassifier,
    "native_pair": NativePairClassifier,
    "lstm": LSTMClassifier,
    "lstm_pair": PairLSTMClassifier,
    "deepfm": DeepFM,
    "image": ImageClassifier,
}
_KIND_IN_FIRST_RELEASE = {
    "lightning_finetune.models.encoder.pretrained_classifier": "mean",
    "lightning_finetune.models.lstm.lstm_classifier": "lstm",
    "lightning_finetune.models.deepfm.deepfm": "deepfm",
}

Blueprint = Mapping[str, Any]
Weights = Mapping[str, torch.Tensor]


class SavedModel(NamedTuple):
    """`model` has any adapters merged, and its calibration in its head if it has one.

    It is None for an archive and for a user's own class.
    """

    model: Any
    blueprint: Blueprint
    # What is left to apply.
    calibration: Calibration = NO_CALIBRATION


def load_model(run_folder: str | os.PathLike[str]) -> nn.Module:
    """The run's best model as a plain torch module, on the CPU and in eval mode, with the exported file's outputs.

    It needs neither the training data nor the pretrained model. LoRA adapters are merged. For a TorchScript archive
    and for a model of your own class, it is the run's model.pt, as `load_torchscript` opens it.
    """
    root = find_run(user_path(run_folder))
    if root is None:
        raise ConfigError(f"'{run_folder}' holds no checkpoints/best.ckpt. Name the output_dir of a run.")
    model, blueprint, calibration = open_run(root)
    if model is not None:
        return as_served(model, tuple(blueprint["output_scale"]), calibration).eval()
    folder = root / "model"
    if not (folder / "model.pt").is_file():
        raise ConfigError(
            f"The model of {root} is an archive or of your own class, so load_model needs model/model.pt.\n"
            "Repeat the run's command with: 'export.formats=[torchscript]' resume=true"
        )
    if is_model_folder(folder):
        require_intact(folder, read_model_config(folder), "model.pt")
    return load_torchscript(folder / "model.pt", map_location="cpu").eval()


def find_run(path: Path) -> Path | None:
    """The folder of a run, given that or its model/ folder."""
    roots = [path, path.absolute().parent] if path.absolute().name == "model" else [path]
    # With a config.json it is a folder of transformers, whatever else it holds.
    return next((root for root in roots if not (root / "config.json").is_file() and weights_file(root)), None)


def blueprint_of(model: Any, task: Task) -> dict[str, Any]:
    kind = next((name for name, each in _CLASS_OF_KIND.items() if type(model) is each), None)
    blueprint = {
        "format_version": _FORMAT_VERSION,
        "kind": kind,
        "task": task.name,
        "labels": list(map(str, task.labels)),
        "per_token": kind is not None and getattr(model, "per_token", False),
        "takes_no_padding": takes_no_padding(model),
        "output_scale": list(map(float, task.output_scale)),
        "dropout": next((part.p for part in reversed(list(model.modules())) if isinstance(part, nn.Dropout)), 0.0),
    }
    if kind and isinstance(model, TextClassifier | NativeClassifier | ImageClassifier):
        config = getattr(getattr(model, "network", model.encoder), "config", None)
        # A user may have put any module under our head.
        is_stock = type(config).__module__.startswith("transformers.models.")
        blueprint |= {"encoder": config.to_json_string(use_diff=False)} if config and is_stock else {"kind": None}
    if kind == "image":
        blueprint["preprocess"] = model.preprocess.arguments()
    if kind == "deepfm":
        blueprint["has_two_classes"] = model.has_two_classes
    return blueprint


def for_a_model_folder(blueprint: Blueprint) -> dict[str, str]:
    """The key of config.json by which `open_export` works. It is one text, which no client takes for its own keys."""
    if "encoder" not in blueprint:
        return {}

    def without_paths(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key != "_name_or_path"}

    encoder = json.dumps(json.loads(blueprint["encoder"], object_hook=without_paths))
    # The exported head has the calibration in it.
    stored = {key: value for key, value in blueprint.items() if key != "calibration"} | {"encoder": encoder}
    return {_KEY_IN_MODEL_FOLDER: json.dumps(stored)}


def open_export(folder: Path) -> SavedModel | None:
    """The model with the weights of model.pt. None with no blueprint, or where the export has not kept their names."""
    config = read_model_config(folder)
    if _KEY_IN_MODEL_FOLDER not in config:
        return None
    require_intact(folder, config, "model.pt")
    archive = load_torchscript(folder / "model.pt", map_location="cpu")
    weights = getattr(archive, "model", archive).state_dict()
    try:
        blueprint = json.loads(config[_KEY_IN_MODEL_FOLDER])
        if blueprint["format_version"] > _FORMAT_VERSION:
            return None
        with torch.random.fork_rng(devices=[]):
            model = _BUILDERS[blueprint["kind"].removesuffix("_pair")](blueprint, weights)
        model.load_state_dict({key: weights[key] for key in model.state_dict()})
    except (KeyError, TypeError, ValueError, RuntimeError):
        return None
    return SavedModel(model.eval(), blueprint)


def read_checkpoint(
    path: Path, needed_key: str = "state_dict", way_on: str = "Restore it from a copy.", *, mapped: bool = True
) -> dict[str, Any]:
    """Tensors that are `mapped` from the file cost no memory until they are used. Windows cannot replace it then."""
    try:
        file = path.open("rb")
    except FileNotFoundError as error:
        raise ConfigError(f"{path} is missing.\n{way_on}") from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        # torch stores checksums, but does not look at them.
        with file, zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        contents[needed_key]
    except Exception as error:  # A damaged file can fail in the zip reader, the unpickler or the lookup.
        raise ConfigError(f"{path} is damaged, or is no checkpoint of this command.\n{way_on}") from error
    return contents


def open_run(root: Path) -> SavedModel:
    path = weights_file(root)
    assert path is not None
    checkpoint = read_checkpoint(path)
    blueprint = checkpoint.get(BLUEPRINT_KEY) or _blueprint_of_first_release(root)
    if blueprint["format_version"] > _FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a newer lightning-finetune. Upgrade the package.")
    if blueprint["kind"] is None:
        return SavedModel(None, blueprint)
    weights = {key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()}
    try:
        with torch.random.fork_rng(devices=[]):
            model = _BUILDERS[blueprint["kind"].removesuffix("_pair")](blueprint, weights)
        model.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        raise ConfigError(f"The weights in {path} do not fit the run's model: {error}") from error
    model.takes_no_padding = blueprint.get("takes_no_padding", False)  # type: ignore[assignment]
    calibration = calibrate_head(model, calibration_in(blueprint))
    return SavedModel(merge_adapters(model).eval(), blueprint, calibration)


def calibration_in(blueprint: Blueprint) -> Calibration:
    return Calibration(**blueprint.get("calibration", {}))


def weights_file(root: Path) -> Path | None:
    """A run of the first release that did not validate has only its last weights."""
    best, last = root / "checkpoints" / "best.ckpt", root / "checkpoints" / "last.ckpt"
    if best.is_file():
        return best
    checkpoint = read_checkpoint(last) if last.is_file() else {}
    return last if checkpoint.get("callbacks", {}).get("BestWeights", {}).get("step", 0) is None else None


def _blueprint_of_first_release(root: Path) -> Blueprint:
    """Its checkpoints have none. Its models all classify, and the encoder's config is where the run took it from."""
    result, last = root / "result.json", root / "checkpoints" / "last.ckpt"
    try:
        if result.is_file():
            stored = json.loads(result.read_text(encoding="utf-8"))
            settings, labels = stored["config"]["model"], list(stored["data"]["classes"])
        else:
            recorded = read_checkpoint(last)["lightning_finetune"]["settings"]
            settings, labels = {key.removeprefix("model."): value for key, value in recorded.items()}, []
        kind = _KIND_IN_FIRST_RELEASE.get(settings["_target_"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"Neither {result} nor {last} says which model the run trained.") from error
    blueprint = {"format_version": 1, "kind": kind, "task": "classification", "labels": labels, "per_token": False}
    if kind == "mean":
        blueprint["encoder"] = load_pretrained("AutoConfig", settings["name"]).to_json_string(use_diff=False)
    dropout = 0.1 if settings.get("dropout") is None else settings["dropout"]
    return blueprint | {"output_scale": [1.0, 0.0], "dropout": dropout, "has_two_classes": True}


def _config(blueprint: Blueprint) -> Any:
    values = json.loads(blueprint["encoder"])
    transformers = import_extra("transformers", "text", "A pretrained text model")
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)


def _as_trained(encoder: Any, weights: Weights) -> Any:
    seal(encoder)
    if getattr(encoder, "pooler", None) is not None and not any(".pooler." in key for key in weights):
        encoder.pooler = None
    ranks = {len(value) for key, value in weights.items() if ".lora_A." in key}
    return with_adapters(encoder, ranks.pop()) if ranks else encoder


def _mean(blueprint: Blueprint, weights: Weights) -> nn.Module:
    encoder = _as_trained(from_config("AutoModel", _config(blueprint)), weights)
    labels, width = weights["head.weight"].shape
    return _CLASS_OF_KIND[blueprint["kind"]](encoder, width, labels, blueprint["dropout"], blueprint["per_token"])


def _native(blueprint: Blueprint, weights: Weights) -> nn.Module:
    network = from_config(auto_class(blueprint["per_token"]), _config(blueprint))
    model = _CLASS_OF_KIND[blueprint["kind"]](network, blueprint["per_token"])
    model.encoder = _as_trained(model.encoder, weights)
    return model


def _lstm(blueprint: Blueprint, weights: Weights) -> nn.Module:
    (tokens, embedding_size), (labels, width) = weights["embedding.weight"].shape, weights["head.weight"].shape
    sizes = tokens, labels, embedding_size, width // 2
    return _CLASS_OF_KIND[blueprint["kind"]](*sizes, blueprint["dropout"], blueprint["per_token"])


def _deepfm(blueprint: Blueprint, weights: Weights) -> nn.Module:
    values, embedding_size = weights["embeddings.weight"].shape
    vocabulary_sizes = weights["offsets"].diff(append=torch.tensor([values])).tolist()
    dense_columns = weights["linear_dense.weight"].size(1) if "linear_dense.weight" in weights else 0
    *hidden_sizes, outputs = (
        len(value) for key, value in weights.items() if key.startswith("network.") and key.endswith(".bias")
    )
    sizes = vocabulary_sizes, dense_columns, embedding_size, hidden_sizes
    return DeepFM(*sizes, blueprint["dropout"], None if blueprint["has_two_classes"] else outputs)


def _image(blueprint: Blueprint, weights: Weights) -> nn.Module:
    labels, width = weights["head.weight"].shape
    encoder = from_config("AutoModel", _config(blueprint))
    return ImageClassifier(Preprocess(**blueprint["preprocess"]), encoder, width, labels, blueprint["dropout"])


_BUILDERS: dict[str, Callable[[Blueprint, Weights], nn.Module]] = {
    "mean": _mean,
    "native": _native,
    "lstm": _lstm,
    "deepfm": _deepfm,
    "image": _image,
}
