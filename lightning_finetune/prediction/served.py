"""A model folder, opened and checked: from parsed rows to the task's estimates."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.data.encoder import Encoded
from lightning_finetune.data.kinds import KIND_AND_ENCODER
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.model_folder import COPY_AGAIN, FILE_OF_FORMAT, formats_in, read_model_config, require_intact
from lightning_finetune.prediction.runtime import Forward, open_file, wanted_threads
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import tasks_by_name

# So many rows are encoded at a time.
ROWS_PER_WINDOW = 4096
# In config.json, the formats whose files the run has seen to ignore padding. Earlier releases did not look.
PADDING_KEY = "ignores_padding"
_LENGTHS_TO_PAD = 6
_ROUNDING = 2e-5


@dataclass
class Cuts:
    """Of the rows of one request, how many the model did not see to their end."""

    rows: int = 0
    truncated: int = 0


class ServedModel:
    def __init__(self, folder: Path, format_name: str | None) -> None:
        self.folder, self.config = folder, read_model_config(folder)
        if self.config["inputs"] not in KIND_AND_ENCODER:
            raise ConfigError(
                f"{folder} holds a model whose inputs only its own DataModule can make. Load its model.pt in your own "
                "code. Prediction serves models of texts, of tables and of pictures."
            )
        self.task = _task_of(folder, self.config)
        self.format = _choose_format(folder, self.config, format_name)
        self.path = folder / FILE_OF_FORMAT[self.format]
        self.kind, encoder = KIND_AND_ENCODER[self.config["inputs"]]
        for name in (encoder.file, self.path.name):
            require_intact(folder, self.config, name)
        self.encoder = encoder.open(folder, self.config)
        self._forward = open_file(self.path)
        listed = self.config.get(PADDING_KEY)
        self._pads = isinstance(listed, list) and self.format in listed

    def estimates(
        self, parsed: Sequence[Any], on_progress: Callable[[int], Any] = lambda count: None, cuts: Cuts | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """For each row its estimate, and the row as the task's `answer` takes it."""
        for start in range(0, len(parsed), ROWS_PER_WINDOW):
            window = [parsed[at] for at in range(start, min(start + ROWS_PER_WINDOW, len(parsed)))]
            encoded, batches, begun = self.encoder.encode(window), [], set[int]()
            if cuts:
                cuts.rows += len(window)
                cuts.truncated += encoded.truncated
            grouped = encoded.padded_batches if self._pads else encoded.batches
            groups = list(grouped(np.arange(len(window))))
            for examples, outputs in zip(groups, self._outputs_of_each(encoded, groups), strict=True):
                batches.append((examples, outputs))
                new_rows = set(encoded.rows_of(examples).tolist()) - begun
                begun |= new_rows
                on_progress(len(new_rows))
            for row, estimate in enumerate(self.task.estimates(encoded.by_row(batches)[1])):
                yield estimate, encoded.understood(row)

    def ignores_padding(self, parsed: Sequence[Any]) -> bool:
        """Whether these rows show that an example gets the same outputs alone as beside a longer one."""
        encoded = self.encoder.encode(parsed)
        if (lengths := encoded.lengths) is None:
            return False
        firsts = np.unique(lengths, return_index=True)[1]
        tried = firsts[np.unique(np.linspace(0, len(firsts) - 1, _LENGTHS_TO_PAD).round().astype(np.int64))]
        for pair in zip(tried[::2], tried[1::2], strict=False):
            try:
                padded, alone = (
                    self._outputs(self._forward, encoded.inputs(np.array(each)))[0] for each in (pair, pair[:1])
                )
            except ConfigError:
                return False
            # Outputs for each token go on over the padding.
            padded = padded[: len(alone)] if alone.ndim > 1 else padded
            if not np.allclose(padded, alone, rtol=_ROUNDING, atol=_ROUNDING):
                return False
        return len(tried) > 1

    def warn_of(self, cuts: Cuts) -> None:
        if cuts.truncated:
            warnings.warn(
                f"{cuts.truncated:,} of {cuts.rows:,} texts are truncated to {self.config['max_length']} tokens, as in "
                "training, so the model never saw their ends. A new run with data.max_length=null reads them whole.",
                FineTuneWarning,
                stacklevel=3,
            )

    def _outputs_of_each(self, encoded: Encoded, groups: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        threads = wanted_threads() or os.cpu_count() or 1
        if self.format != "onnx_int8" or not 1 < threads <= len(groups):
            yield from (self._outputs(self._forward, encoded.inputs(examples)) for examples in groups)
            return
        # This file takes a row at a time, which is too little work to share well. So each thread gets rows of its own.
        forward, pool = self._forward_on_one_thread, ThreadPoolExecutor(threads)
        try:
            yield from pool.map(lambda examples: self._outputs(forward, encoded.inputs(examples)), groups)
        finally:
            pool.shutdown(cancel_futures=True)

    @cached_property
    def _forward_on_one_thread(self) -> Forward:
        return open_file(self.path, onnx_threads=1)

    def _outputs(self, forward: Forward, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
        misfit = f"config.json does not fit {self.path}"
        try:
            outputs = forward(*inputs)
        except Exception as error:  # Each runtime has error classes of its own.
            cause = str(error).strip().rpartition("\n")[2]
            shape = list(inputs[0].shape)
            raise ConfigError(f"{misfit}, which fails on inputs of shape {shape}: {cause}\n{COPY_AGAIN}") from error
        width, labels = outputs.shape[-1] if outputs.ndim > 1 else 1, len(self.task.labels)
        if width != labels:
            raise ConfigError(f"{misfit}: it has {labels} labels, and the model {width} outputs.\n{COPY_AGAIN}")
        return outputs.astype(np.float64)


def _task_of(folder: Path, config: Mapping[str, Any]) -> Task:
    if config["task"] not in tasks_by_name():
        raise ConfigError(
            f"{folder} holds a model of the task {config['task']!r}, which is not built in.\n"
            "Use Predictor in a program that has imported the task's class."
        )
    return tasks_by_name()[config["task"]].from_config(config)


def _choose_format(folder: Path, config: Mapping[str, Any], wanted: str | None) -> str:
    if wanted is not None and wanted not in FILE_OF_FORMAT:
        raise ConfigError(f"There is no format {wanted!r}. The formats are {', '.join(FILE_OF_FORMAT)}.")
    present = formats_in(folder, config)
    if not present:
        raise ConfigError(
            f"{folder} holds none of {', '.join(FILE_OF_FORMAT.values())} from its run. Copy the whole model folder."
        )
    if wanted is not None and wanted not in present:
        advice = f"To add it, repeat the run's command with: 'export.formats=[{wanted}]' resume=true"
        if wanted == "huggingface":
            advice = (
                "It needs the native head. Start a new run on the same data with: 'export.formats=[huggingface]'\n"
                "A run that has the native head already can add the format with resume=true."
            )
        raise ConfigError(
            f"{folder} has no {FILE_OF_FORMAT[wanted]} from its run. Its formats are {', '.join(present)}.\n{advice}"
        )
    return wanted or present[0]
