"""The baseline of few labels: the pretrained encoder as it is, under a linear model."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_finetune.data.baselines import Baseline, linear_baseline
from lightning_finetune.data.encoder import Encoded
from lightning_finetune.data.task import TaskData
from lightning_finetune.models.classifiers import NativeClassifier, TextClassifier

# With more rows, fine-tuning wins anyway.
_MOST_TRAINING_ROWS = 2000
# Weights times tokens. This much takes a CPU core about a minute.
_MOST_WORK = 4e12


def frozen_encoder_baseline(model: nn.Module, data: TaskData) -> Callable[[], Baseline] | None:
    """Call this before training, and what it returns at any time. None where the baseline would not be cheap."""
    if isinstance(model, NativeClassifier):
        with torch.random.fork_rng(devices=[]):
            model = TextClassifier(model.encoder, 1, 1, 0, model.per_token)
    if not isinstance(model, TextClassifier) or data.lengths is None or not data.learning_task.has_linear_models():
        return None
    work = sum(weight.numel() for weight in model.parameters()) * int(data.lengths.sum())
    if len(data.splits["train"]) > _MOST_TRAINING_ROWS or work > _MOST_WORK:
        return None
    # Where the validation rows cannot choose, the first is taken.
    settings = [{"C": c} for c in ((1, 0.1, 10) if data.has_rows_to_choose_on() else (1,))]
    features = partial(_vectors, copy.deepcopy(model).eval(), data)
    return partial(linear_baseline, data.rows_for_baselines(), features, settings)


def _vectors(model: TextClassifier, data: TaskData, rows: np.ndarray) -> Any:
    layout = data.row_layout
    assert isinstance(layout, Encoded)
    with torch.no_grad():
        batches = [(examples, model.vectors(*data.inputs(examples)).numpy()) for examples in layout.batches(rows)]
    vectors = layout.by_row(batches)[1]
    return (np.concatenate(list(vectors)), list(map(len, vectors))) if model.per_token else vectors
