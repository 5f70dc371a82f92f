"""What `model.name` stands for: a checkpoint of transformers or a run of ours, and any head that comes with it."""

import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_finetune.data.task import TaskData
from lightning_finetune.data.text.hub import from_config, load_pretrained
from lightning_finetune.data.text.recipes import Recipe, read_recipe
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import FILE_OF_FORMAT, is_model_folder, read_model_config
from lightning_finetune.models.classifiers import NativeClassifier, TextClassifier, has_sequence_head, has_token_head
from lightning_finetune.models.image_classifier import ImageClassifier
from lightning_finetune.models.lineage import FINE_TUNED_KEY
from lightning_finetune.models.saved import SavedModel, find_run, open_export, open_run
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import normalize_label
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import task_named
from lightning_finetune.wording import listing

# For each of a task's labels, its output in an earlier head, or None for a label that is new.
Places = Sequence[int | None]
_MOST_NAMED = 30


class HeadOrigin(NamedTuple):
    """A model that may have an earlier head has this as `head_origin`."""

    is_kept: bool
    remark: str
    # The outputs of a kept head that it has gained.
    new_labels: tuple[int, ...] = ()
    # Those by which the earlier model answered, for each output.
    thresholds: tuple[float, ...] | None = None
    # Whether class weights are still in its outputs.
    is_weighted: bool = False


class StartingPoint(ABC):
    name: str
    config: Any
    # "mean" or "native", and the labels of its outputs.
    head: str | None
    labels: list[str]
    # Whether a run of ours trained it, and the config.json of its model folder if that is at hand.
    is_ours = True
    stored: Mapping[str, Any] = {}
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

    def places_of(self, task: Task, per_token: bool) -> Places | None:
        """None unless the head is of use. That of another's model must have just these labels."""
        if self.head is None or not self.serves(task, per_token):
            return None
        places = _matched(task.labels, self.labels)
        is_whole = None not in places and len(places) == len(self.labels)
        may_differ = self.is_ours and not old_run()
        return places if is_whole or (may_differ and any(place is not None for place in places)) else None

    def require_its_labels(self, data: TaskData, per_token: bool) -> None:
        """The new model would never give a label again that no training row has, and no score would show that."""
        task, source = data.learning_task, data.sources["train"]
        if not (self.is_ours and self.head and self.serves(task, per_token)) or old_run():
            return
        known = replace(task, labels=self.labels).stored_style({}).names or []
        given = task.names_of(set(data.settled_labels[: len(source.labels)])) or []
        if lost := [name for name, place in zip(known, _matched(known, given), strict=True) if place is None]:
            raise ConfigError(
                f"{self.name} knows {len(known):,} labels, and {source.name} has no row for {len(lost):,} of them, so "
                f"the new model would never give these: {listing(lost, _MOST_NAMED)}.\nAdd the earlier rows: "
                "'data.path=[EARLIER_FILE,NEW_FILE]'. If the labels are meant to go, set model.forget_labels=true."
            )

    def origin(self, places: Places | None, remark: str) -> HeadOrigin:
        if places is None:
            return HeadOrigin(False, remark)
        theirs = self.stored.get("thresholds") if self.stored.get("labels") == self.labels else None
        thresholds = tuple(1.0 if place is None else theirs[place] for place in places) if theirs else None
        new_labels = tuple(at for at, place in enumerate(places) if place is None)
        return HeadOrigin(True, remark, new_labels, thresholds, self.is_weighted())

    def is_weighted(self) -> bool:
        """The releases 004faee and c256e4d left class weights in a head. The first did not store which."""
        weights = self.stored.get("class_weights")
        return len(set(weights)) > 1 if weights else bool(self.stored)

    def remark(self, head: str, places: Places | None, task: Task) -> str:
        """`head` is how to call it, and `places` are None unless it is kept."""
        if places is None:
            theirs = f" That of {self.name} has another task or labels: {listing(self.labels)}."
            return f"The {head} is new.{theirs if self.head and self.labels else ''}"
        changes = {
            "gains": [label for label, place in zip(task.labels, places, strict=True) if place is None],
            "loses": [label for at, label in enumerate(self.labels) if at not in places],
        }
        said = " and ".join(f"{verb} {listing(labels)}" for verb, labels in changes.items() if labels)
        return f"The {head} of {self.name} " + (f"is kept. It {said}." if said else "has these labels, and is kept.")


class Layer(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None

    def scaled(self, factor: float, offset: float) -> "Layer":
        """The layer that gives `outputs * factor + offset`."""
        bias = None if self.bias is None else (self.bias.detach().double() * factor + offset).float()
        return Layer(self.weight.detach() * factor, bias)

    def write_to(self, head: nn.Linear) -> None:
        with torch.no_grad():
            head.weight.copy_(self.weight)
            if self.bias is not None:
                head.bias.copy_(self.bias)

    def for_task(self, task: Task, places: Places) -> "Layer":
        """In the unit that the task trains in. A new label starts at the mean of the others, so it displaces none."""

        def rearranged(rows: torch.Tensor) -> torch.Tensor:
            usual = rows[[place for place in places if place is not None]].mean(0)
            return torch.stack([usual if place is None else rows[place] for place in places])

        factor, offset = task.output_scale
        weight, bias = self.scaled(1 / factor, -offset / factor)
        return Layer(rearranged(weight), None if bias is None else rearranged(bias))


def find_starting_point(name: str | None, revision: str | None) -> StartingPoint:
    """Of a run, the first that it has: its checkpoint, hf/, model.pt with a blueprint, or model.pt as it is."""
    if not name:
        raise ConfigError("model.name is empty. Set it to a hub name or a local folder.")
    path = Path(name)
    root = find_run(path) if revision is None else None
    folder = next(filter(is_model_folder, [root / "model"] if root else [path, path / "model"]), None)
    has_archive = folder is not None and (folder / FILE_OF_FORMAT["torchscript"]).is_file()
    start: StartingPoint
    if root and ((saved := open_run(root)).model is not None or not has_archive):
        start = _Run(name, saved)
    elif folder is None:
        return _Pretrained(name, revision)
    elif (folder / FILE_OF_FORMAT["huggingface"]).is_dir():
        start = _Pretrained(str(folder / FILE_OF_FORMAT["huggingface"]), revision)
        start.is_ours = True
    elif has_archive:
        start = _Run(name, exported) if (exported := open_export(folder)) else OnlyAnArchive(name, folder)
    else:
        raise ConfigError(
            f"{folder} has neither model.pt nor hf/, and its run's checkpoints/ are not beside it. Its other formats "
            "cannot be trained on.\nName the whole folder of the run."
        )
    start.stored = read_model_config(folder) if folder else {}
    return start


class _Pretrained(StartingPoint):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self.config = load_pretrained("AutoConfig", name, revision)
        self.head = "native" if has_token_head(self.config) or has_sequence_head(self.config) else None
        self.labels = [str(label) for _, label in sorted(self.config.id2label.items())]
        self.is_ours = hasattr(self.config, FINE_TUNED_KEY)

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

    def places_of(self, task: Task, per_token: bool) -> Places | None:
        # Where it says what it was trained for, a single output needs no name.
        if self.labels == ["LABEL_0"] and len(task.labels) == 1 and self.config.problem_type:
            return [0] if self.head and self.serves(task, per_token) else None
        return super().places_of(task, per_token)

    def last_layer(self, loaded: nn.Linear) -> Layer:
        return Layer(loaded.weight, loaded.bias)


class _Run(StartingPoint):
    def __init__(self, name: str, saved: SavedModel) -> None:
        self.name = name
        self._model, self._blueprint = saved.model, saved.blueprint
        if not isinstance(self._model, TextClassifier | NativeClassifier | ImageClassifier):
            raise ConfigError(
                f"The run in {name} has no encoder of transformers to start from.\n"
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

    def is_weighted(self) -> bool:
        return super().is_weighted() if self.stored else "calibration" not in self._blueprint

    def last_layer(self, loaded: nn.Linear) -> Layer:
        return Layer(self._model.head.weight, self._model.head.bias).scaled(*self._blueprint["output_scale"])


class OnlyAnArchive(StartingPoint):
    """A model.pt that no model of transformers can be made of: an earlier release's, or one of another encoder."""

    config, head = None, "archive"

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.path, self.stored = name, folder / FILE_OF_FORMAT["torchscript"], read_model_config(folder)
        self.labels = self.stored["labels"]

    def load(self, auto_class: str) -> tuple[Any, set[str]]:
        raise self.refusal()

    def refusal(self) -> ConfigError:
        return ConfigError(
            f"{self.path} has no encoder of transformers to start from, so it can train only as the archive that it "
            "is: on texts, with no LoRA, no other model.head and no huggingface format.\nLeave those out, or name the "
            "whole folder of the run that trained the encoder."
        )

    def serves(self, task: Task, per_token: bool) -> bool:
        return bool(self.stored["task"] == task.name)

    def last_layer(self, loaded: nn.Linear) -> Layer:
        scale = task_named(self.stored["task"]).from_config(self.stored).output_scale
        return Layer(loaded.weight, getattr(loaded, "bias", None)).scaled(*scale)


def _matched(labels: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """The place of each label among the others: as it is spelled, or else loosely where that leaves no doubt."""
    places: dict[str, int] = {}
    for form in (str, _loosely):
        taken = set(places.values())
        theirs = [(form(label), at) for at, label in enumerate(others) if at not in taken]
        ours = {label: form(label) for label in labels if label not in places}
        counts, place_of = Counter([*(name for name, _ in theirs), *ours.values()]), dict(theirs)
        places |= {label: place_of[name] for label, name in ours.items() if name in place_of and counts[name] == 2}
    return [places.get(label) for label in labels]


def _loosely(label: str) -> str:
    """transformers calls the class 0 `LABEL_0` where it was given no name."""
    return unicodedata.normalize("NFKC", normalize_label(label.removeprefix("LABEL_"))).casefold()
