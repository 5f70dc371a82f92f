"""What `model.name` stands for: a checkpoint of transformers or a run of ours, and any head that comes with it."""

import unicodedata
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_finetune.data.text.hub import from_config, load_pretrained
from lightning_finetune.data.text.recipes import Recipe, read_recipe
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import FILE_OF_FORMAT, is_model_folder
from lightning_finetune.models.classifiers import NativeClassifier, TextClassifier, has_sequence_head, has_token_head
from lightning_finetune.models.image_classifier import ImageClassifier
from lightning_finetune.models.saved import find_run, open_run
from lightning_finetune.reading.cells import normalize_label
from lightning_finetune.tasks import Task


class StartingPoint(ABC):
    name: str
    config: Any
    # "mean" or "native", and the labels of its outputs.
    head: str | None
    labels: list[str]
    # Only a run on pictures has it.
    preprocess: Any = None

    @abstractmethod
    def load(self, auto_class: str) -> tuple[Any, set[str]]:
        """transformers' model in fp32, and the names of the weights that start from random values."""

    @abstractmethod
    def serves(self, task: Task, per_token: bool) -> bool:
        """Whether the head was trained for this kind of task."""

    @abstractmethod
    def last_layer(self, loaded: nn.Linear) -> "Layer":
        """The head's weights, as they give a number in the file's own unit. `loaded` is the head that `load` gave."""

    def recipe(self) -> Recipe | None:
        """That of sentence-transformers. A model of ours has it in its config and its tokenizer already."""
        return None

    def places_of(self, task: Task, per_token: bool) -> list[int] | None:
        """For each of the task's labels, its output in the head. None unless the head has just these labels."""
        if self.head is None or not self.serves(task, per_token) or len(self.labels) != len(task.labels):
            return None
        for form in (str, _loosely):
            theirs, ours = list(map(form, self.labels)), list(map(form, task.labels))
            if set(theirs) == set(ours) and len(set(ours)) == len(ours):
                return [theirs.index(label) for label in ours]
        return None


class Layer(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None

    def scaled(self, factor: float, offset: float) -> "Layer":
        """The layer that gives `outputs * factor + offset`."""
        bias = None if self.bias is None else (self.bias.detach().double() * factor + offset).float()
        return Layer(self.weight.detach() * factor, bias)

    def write_to(self, head: nn.Linear, places: list[int] | slice = slice(None)) -> None:
        with torch.no_grad():
            head.weight.copy_(self.weight[places])
            if self.bias is not None:
                head.bias.copy_(self.bias[places])


def find_starting_point(name: str | None, revision: str | None) -> StartingPoint:
    if not name:
        raise ConfigError("model.name is empty. Set it to a hub name or a local folder.")
    path = Path(name)
    if revision is None and (root := find_run(path)):
        return _Run(name, root)
    for folder in (path, path / "model"):
        if is_model_folder(folder):
            if not (folder / FILE_OF_FORMAT["huggingface"]).is_dir():
                raise ConfigError(
                    f"{folder} has neither its run's checkpoints/ beside it nor hf/ within, so it cannot start this "
                    "experiment.\nName the whole folder of the run, or use +experiment=torchscript_reviews."
                )
            return _Pretrained(str(folder / FILE_OF_FORMAT["huggingface"]), revision)
    return _Pretrained(name, revision)


class _Pretrained(StartingPoint):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self.config = load_pretrained("AutoConfig", name, revision)
        self.head = "native" if has_token_head(self.config) or has_sequence_head(self.config) else None
        self.labels = [str(label) for _, label in sorted(self.config.id2label.items())]

    def load(self, auto_class: str) -> tuple[Any, set[str]]:
        # On a GPU, transformers would download kernels and run them, whatever `trust_remote_code` says.
        options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
        network, loading = load_pretrained(auto_class, self.name, self._revision, config=self.config, **options)
        return network, set(loading["missing_keys"])

    def recipe(self) -> Recipe | None:
        return read_recipe(self.name, self._revision)

    def serves(self, task: Task, per_token: bool) -> bool:
        if per_token or has_token_head(self.config):
            return per_token and has_token_head(self.config)
        return self.config.problem_type in (None, task.pipeline and task.pipeline.problem_type)

    def places_of(self, task: Task, per_token: bool) -> list[int] | None:
        # Where it says what it was trained for, a single output needs no name.
        if self.labels == ["LABEL_0"] and len(task.labels) == 1 and self.config.problem_type:
            return [0] if self.head and self.serves(task, per_token) else None
        return super().places_of(task, per_token)

    def last_layer(self, loaded: nn.Linear) -> Layer:
        return Layer(loaded.weight, loaded.bias)


class _Run(StartingPoint):
    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self._model, self._blueprint, _ = open_run(root)
        if not isinstance(self._model, TextClassifier | NativeClassifier | ImageClassifier):
            raise ConfigError(
                f"The run in {root} has no encoder of transformers to start from.\n"
                "For its model/model.pt, use +experiment=torchscript_reviews."
            )
        self.head = "native" if isinstance(self._model, NativeClassifier) else "mean"
        self.preprocess = getattr(self._model, "preprocess", None)
        self.config, self.labels = self._model.encoder.config, self._blueprint["labels"]

    def load(self, auto_class: str) -> tuple[Any, set[str]]:
        network = from_config(auto_class, self.config)
        if self.head == "native" and network is not network.base_model:
            return network, set(network.load_state_dict(self._model.network.state_dict(), strict=False).missing_keys)
        prefix = "" if auto_class == "AutoModel" else f"{network.base_model_prefix}."
        weights = self._model.encoder.state_dict(prefix=prefix)
        return network, set(network.load_state_dict(weights, strict=False).missing_keys)

    def serves(self, task: Task, per_token: bool) -> bool:
        return bool(self._blueprint["task"] == task.name)

    def last_layer(self, loaded: nn.Linear) -> Layer:
        return Layer(self._model.head.weight, self._model.head.bias).scaled(*self._blueprint["output_scale"])


def _loosely(label: str) -> str:
    """transformers calls the class 0 `LABEL_0` where it was given no name."""
    return unicodedata.normalize("NFKC", normalize_label(label.removeprefix("LABEL_"))).casefold()
