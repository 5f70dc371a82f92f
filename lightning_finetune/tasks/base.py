"""What every task does: from a file's cells to targets, and from a model's outputs to answers and scores."""

import json
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from lightning_finetune.errors import ConfigError
from lightning_finetune.reading.cells import is_missing
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration, Learned
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle
from lightning_finetune.tasks.linear_heads import Fitting, LinearHead
from lightning_finetune.tasks.scores import Score, Scores
from lightning_finetune.tasks.sections import Pipeline, Sections, Tested

if TYPE_CHECKING:
    from torch import Tensor

AnyTask = TypeVar("AnyTask", bound="Task")
# Gives the reason why a cell is no label, or None if it is one.
Objection = Callable[[str], str | None]
# From a matrix of features to estimates.
Estimator = Callable[[Any], np.ndarray]


class Prediction(NamedTuple):
    """An answer, in the labels or the unit of the training file, and the probability of its least sure part."""

    label: Any
    confidence: float | None


@dataclass(frozen=True)
class Task(ABC):
    """A task holds plain values, which the model folder stores. `labels` has a name for each output of the model.

    Targets and estimates are arrays with an item for each row. An estimate is what the outputs mean: the
    probabilities of the labels, or a number.
    """

    labels: list[str]
    # The first one picks the best weights.
    score_names: Sequence[str] = ("loss",)

    name: ClassVar[str]
    # What `data.task=NAME` stands for, in a message that leaves the choice to the user.
    meaning: ClassVar[str]
    # What gets an answer. A kind of input serves the task if one of its encoders has the same unit.
    unit: ClassVar[str] = "row"
    # Whether any word can be a label, so that neither a wrong column nor a header shows by cells that fail to parse.
    takes_any_label: ClassVar[bool] = False
    # Whether an answer says how sure it is.
    has_confidence: ClassVar[bool] = True
    # None where transformers has none.
    pipeline: ClassVar[Pipeline | None] = None
    # With no length given, a run goes through its rows until it has taken this many steps.
    enough_steps: ClassVar[int] = 100
    # The most that a starting head may add to an output, for a vector that lies along its weights.
    largest_reach: ClassVar[float] = 10
    # The names of the baseline that gives every row the same answer, and of the linear one.
    constant_baseline: ClassVar[str] = "majority"
    linear_baseline: ClassVar[str] = "logistic_regression"

    @classmethod
    def screen(cls, sample: Sequence[str]) -> Objection:
        """Tells which cells of a file are no labels, given the file's first ones."""
        return objection_to_missing

    @classmethod
    def style_of(cls, column: LabelColumn) -> LabelStyle:
        """The column's style, with what its cells settle of the rest."""
        return column.style

    @classmethod
    def parts(cls, cell: str, style: LabelStyle) -> Iterable[str]:
        """What in a cell could mark its row as unlabelled."""
        return [cell]

    @classmethod
    def settle(cls, column: LabelColumn) -> Mapping[str, str]:
        """The label for each cell of a file, read in the column's style."""
        return {cell: cell.strip() for cell in column.counts}

    @classmethod
    def names_of(cls, labels: Iterable[str]) -> list[str] | None:
        """The classes, labels or kinds of spans in these rows' labels, in order. None where a label is no name."""
        return None

    @classmethod
    @abstractmethod
    def from_labels(cls: type[AnyTask], column: LabelColumn) -> AnyTask: ...

    def stored_style(self, config: Mapping[str, Any]) -> LabelStyle:
        """How the run that wrote this config.json read its labels."""
        return LabelStyle.from_config(config)

    def with_names(self: AnyTask, names: Sequence[str]) -> AnyTask:
        """The task with more `labels`, for names that the model does not know. Their probability is 0."""
        return self

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> np.ndarray: ...

    def require_learnable(self, targets: np.ndarray, column: LabelColumn) -> None:
        """Refuse the training file's targets if nothing can be learned from them."""
        return

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A number per row. A split gives each part its share of each number."""
        return np.zeros(len(targets), dtype=np.int64)

    def check_splits(self, targets: Mapping[str, np.ndarray]) -> None:
        """Warn of what the splits keep from being learned or scored."""
        return

    def fitted(self: AnyTask, training_targets: np.ndarray) -> AnyTask:
        """The task with its statistics of the training rows."""
        return self

    def row_weights(self, targets: np.ndarray, training_rows: np.ndarray, weighting: str) -> np.ndarray:
        if weighting not in ("auto", "none"):
            raise ConfigError(f"data.class_weights={weighting} weighs classes, and {self.name} has none. Leave it out.")
        return np.ones(len(targets))

    def weights_of_labels(self, targets: np.ndarray, row_weights: np.ndarray) -> list[float] | None:
        """Each label's weight in the training loss, where a row's weight is that of its label."""
        return None

    def first_outputs(self, training_targets: np.ndarray) -> np.ndarray | None:
        """What a new head should give before it has learned anything, where outputs around 0 are a poor start."""
        return None

    def loss_targets(self, targets: np.ndarray) -> np.ndarray:
        """The targets as `row_losses` takes them."""
        return targets

    @abstractmethod
    def row_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """A loss per row. On an accelerator it must read no value, and make no shape that depends on one."""

    @property
    def output_scale(self) -> tuple[float, float]:
        """The exported model gives `outputs * first + second`, for the outputs of the model that trains."""
        return 1.0, 0.0

    @property
    def is_binary(self) -> bool:
        """Whether one logit says all about a row, and so ranks the rows."""
        return False

    @abstractmethod
    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        """The meaning of the exported model's outputs."""

    def stacked(self, estimates: Sequence[Any]) -> np.ndarray:
        """The estimates of single rows, as one array."""
        return np.array(estimates)

    def probabilities(self, estimates: Iterable[Any]) -> np.ndarray:
        """The estimates of single rows, as Predictor gives them."""
        return np.array(list(estimates)).reshape(-1, len(self.labels))

    def calibrated(
        self: AnyTask, targets: np.ndarray, outputs: np.ndarray, learned: Learned
    ) -> tuple[AnyTask, Calibration]:
        """What turns a model's outputs into those of true rates, and the task that answers from the latter.

        The rows are some that the model has not trained on. There may be none.
        """
        return self, NO_CALIBRATION

    def without_choices(self: AnyTask) -> AnyTask:
        """The task for the estimates of another model."""
        return self

    def choices(self, targets: np.ndarray, estimates: np.ndarray) -> dict[str, Any]:
        """New values for the fields that the validation rows decide."""
        return {}

    @classmethod
    def makes_choices(cls) -> bool:
        return cls.choices is not Task.choices

    def with_choices(self: AnyTask, choices: Mapping[str, Any]) -> AnyTask:
        return replace(self, **choices)

    @abstractmethod
    def answer(self, estimate: Any, row: Any) -> Prediction:
        """`row` is the input, as its encoder understood it."""

    def confidences(self, estimates: np.ndarray, understood: Callable[[int], Any]) -> np.ndarray:
        """That of each answer, or NaN. `understood` takes a row's place among the estimates."""
        return np.array([self.answer(each, understood(at)).confidence for at, each in enumerate(estimates)], float)

    def sureness(self, estimates: np.ndarray, understood: Callable[[int], Any]) -> np.ndarray:
        """From 0 to 1. The rows with the least are the first to get no answer."""
        return self.confidences(estimates, understood)

    def agree(self, estimate: Any, other: Any, row: Any) -> bool:
        """Whether two estimates for a row come to the same answer."""
        return bool(self.answer(estimate, row).label == self.answer(other, row).label)

    def as_cell(self, label: Any) -> str:
        """An answer as a prediction file holds it."""
        return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)

    def label_cell(self, label: str, target: Any, row: Any) -> str:
        """A row's settled label, in the form of `as_cell`."""
        return label

    def doubts(self, targets: np.ndarray, estimates: np.ndarray) -> np.ndarray | None:
        """For each row, from 0 to 1, how strongly a model that has not seen it speaks against its label.

        It is 0 where the answer agrees. None if the task cannot tell.
        """
        return None

    def probability_columns(self) -> list[str]:
        """The titles of `probability_cells` in a prediction file."""
        return [f"probability_{label}" for label in self.labels]

    def probability_cells(self, estimate: Any, row: Any) -> list[str]:
        return [f"{probability:.6f}" for probability in estimate]

    @abstractmethod
    def known_scores(self) -> Mapping[str, Score]:
        """By name. "loss" is one of them."""

    @property
    def scores(self) -> dict[str, Score]:
        known = self.known_scores()
        if unknown := [name for name in self.score_names if name not in known]:
            raise ConfigError(f"There is no score {unknown[0]!r}. The scores of {self.name} are {', '.join(known)}.")
        return {name: known[name] for name in self.score_names}

    def score(self, targets: np.ndarray, estimates: np.ndarray) -> Scores:
        """Every score is None for no rows, and if an estimate is not finite."""
        if len(targets) == 0 or not are_finite(estimates):
            return dict.fromkeys(self.score_names)
        return {name: score.measure(targets, estimates) for name, score in self.scores.items()}

    def complaint(self, estimates: np.ndarray) -> str | None:
        """What is plainly wrong with a model that gave these estimates for the test rows."""
        return None

    @abstractmethod
    def constant_estimates(self, training_targets: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """For rows shaped like `targets`, the best guess that ignores the inputs."""

    def constant_estimate(self, training_targets: np.ndarray) -> np.ndarray:
        """That guess for one unit, which the model folder stores."""
        return np.asarray(self.constant_estimates(training_targets, training_targets[:1])[0])

    def repeated(self, estimate: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """One unit's estimate, for rows shaped like `targets`."""
        return estimate[None].repeat(len(targets), 0)

    def linear_head(self, vectors: np.ndarray, targets: np.ndarray, how: Fitting) -> LinearHead:
        """The best last layer for the vectors of a frozen encoder."""
        raise NotImplementedError

    @classmethod
    def has_linear_heads(cls) -> bool:
        """A subclass with another loss, or other estimates, has none unless it brings its own."""
        owner = next(each for each in cls.__mro__ if "linear_head" in vars(each))
        return owner is not Task and all(
            getattr(cls, name) is getattr(owner, name) for name in ("row_losses", "estimates")
        )

    def softening(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        """The factor for a head with these outputs for its training rows, so that the encoder can learn from them."""
        return 1.0

    def shrunk(self, head: LinearHead, factor: float, usual: np.ndarray) -> LinearHead:
        """The head with smaller weights, and answers that change least. `usual` are its outputs for the mean vector."""
        return head.calibrated(Calibration(factor, ((1 - factor) * usual).tolist()))

    def levels(self, outputs: np.ndarray) -> np.ndarray:
        """For each row, what could be taken from all of its outputs with no change to their meaning."""
        return np.zeros(len(outputs))

    def linear_models(self, features: Any, targets: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
        """A baseline fitted with each of the settings, which are arguments of a logistic regression."""
        raise NotImplementedError

    @classmethod
    def has_linear_models(cls) -> bool:
        return cls.linear_models is not Task.linear_models

    def facts(self, targets: np.ndarray) -> dict[str, Any]:
        """The task's keys of "data" in result.json."""
        return {}

    def describe(self, targets: np.ndarray) -> str:
        """What the run prints after the task's name."""
        return ""

    def sections(self, tested: Tested) -> Sections:
        """The task's part of the report."""
        return {}

    def pipeline_config(self) -> dict[str, Any]:
        """What the code in the model card looks up in the config.json of transformers."""
        return {}

    def config(self) -> dict[str, Any]:
        """The task's keys of the model folder's config.json."""
        return {name: value for name, value in asdict(self).items() if name != "labels"}

    @classmethod
    def from_config(cls: type[AnyTask], config: Mapping[str, Any]) -> AnyTask:
        return cls(**{field.name: config[field.name] for field in fields(cls) if field.name in config})


def objection_to_missing(cell: str) -> str | None:
    if not cell.strip():
        return "the label is blank"
    return f"the label {cell.strip()!r} marks a missing value" if is_missing(cell) else None


def are_finite(estimates: np.ndarray) -> bool:
    parts = estimates if estimates.dtype == object else [estimates]
    return all(np.isfinite(part).all() for part in parts)


def ragged(items: Sequence[np.ndarray]) -> np.ndarray:
    """An array of arrays, even where all happen to be equally long."""
    return np.fromiter(items, dtype=object, count=len(items))


def tasks_by_name(base: type[Task] = Task) -> dict[str, type[Task]]:
    """The built-in tasks, and those of the user's own that have been imported."""
    tasks: dict[str, type[Task]] = {}
    for kind in base.__subclasses__():
        tasks |= tasks_by_name(kind)
        if "name" in vars(kind):
            tasks[kind.name] = kind
    return tasks


def task_named(name: str) -> type[Task]:
    """The value of data.task: a task's name, or the path of a class."""
    if kind := tasks_by_name().get(name):
        return kind
    choices = f"Set it to one of {', '.join(sorted(tasks_by_name()))}, or to a class of your own as MODULE.CLASS."
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"data.task={name} cannot be loaded: {error}\n{choices}") from error
    if not (isinstance(found, type) and issubclass(found, Task) and "name" in vars(found)):
        raise ConfigError(f"data.task={name} must derive from {__package__}.Task, and have a name.\n{choices}")
    return found
