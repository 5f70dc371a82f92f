"""The formats that a run exports to. A new one is a file here with its entry below, named in `FILE_OF_FORMAT`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from lightning_finetune.data.task import TaskData
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.report.result import RunResult, Written
from lightning_finetune.run.formats import huggingface, int8, traced
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.task_module import TaskModule


@dataclass(frozen=True)
class Format:
    # Refuses, before training, a model that the format cannot hold.
    require: Callable[[nn.Module, TaskData], None] = lambda model, data: None
    # For a format that needs the test's scores. With None, the Export callback writes it from the model in memory.
    write: Callable[[OutputFolder, TaskData, TaskModule, RunResult], Written] | None = None
    made_from: str | None = None
    needs_native_head: bool = False
    # A file that cannot equal the model has scores of its own.
    equals_the_model: bool = True


FORMATS = {
    "torchscript": Format(),
    "onnx": Format(traced.require_onnx),
    "pt2": Format(traced.require_pt2),
    "huggingface": Format(huggingface.require_native, huggingface.export_huggingface, needs_native_head=True),
    "onnx_int8": Format(write=int8.export_int8, made_from="onnx", equals_the_model=False),
}


def with_sources(formats: Sequence[str]) -> list[str]:
    """These formats, and those that they are made from."""
    return [*dict.fromkeys(each for name in formats for each in (FORMATS[name].made_from, name) if each)]


def exports_of(
    formats: Sequence[str], model: nn.Module, data: TaskData, folder: OutputFolder
) -> dict[str, traced.RunExport]:
    """A callback for each format that is made from the model in memory."""
    for name in with_sources(formats):
        FORMATS[name].require(model, data)
    names = [name for name in with_sources(formats) if FORMATS[name].write is None]
    return {name: traced.export_to(folder.model / FILE_OF_FORMAT[name], model, data) for name in names}
