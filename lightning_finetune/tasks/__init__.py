"""What comes out of a model. Only a task's loss needs torch, and importing this package does not load it."""

from lightning_finetune.tasks.base import Prediction, Task
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.multi_label import MultiLabel
from lightning_finetune.tasks.regression import Regression
from lightning_finetune.tasks.scores import Score
from lightning_finetune.tasks.tagging import Tagging

__all__ = ["Classification", "MultiLabel", "Prediction", "Regression", "Score", "Tagging", "Task"]
