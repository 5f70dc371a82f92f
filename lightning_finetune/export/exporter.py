"""`export_model`, and the trial that tells early whether it will work."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_finetune.errors import ExportError, FineTuneWarning
from lightning_finetune.export.axes import checked_dynamic_axes
from lightning_finetune.export.calls import Call, as_call, plain_call
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.planning import Request, find_file
from lightning_finetune.export.quiet import undisturbed
from lightning_finetune.export.report import ExportReport, cautions, report_of
from lightning_finetune.export.search import ROUTES, Search
from lightning_finetune.export.verification import Comparison, Verifier
from lightning_finetune.extras import import_extra, import_onnxruntime
from lightning_finetune.own_files import require_replaceable, user_path

DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]


def export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any,
    *,
    check_inputs: Iterable[Any] = (),
    dynamic_axes: DynamicAxes | None = None,
) -> ExportReport:
    """Write a verified `.pt` (TorchScript), `.onnx` or `.pt2` (torch.export) file, by the suffix of `path`.

    `example_inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments, and `check_inputs` holds more
    of the same. `dynamic_axes` maps the names of inputs to the only axes that may vary. The file is reloaded in another
    process and compared with the model on these inputs, and on other sizes, padding and values. If no route gives a
    file that agrees, ExportError says why and nothing is written. The model is never changed.
    """
    example = as_example(example_inputs, "example_inputs")
    request = Request(checked_path(path), example, as_checks(check_inputs), checked_dynamic_axes(dynamic_axes))
    require_replaceable(request.path)
    return export_gathered(model, request)


def checked_path(path: str | os.PathLike[str]) -> Path:
    """The path, if it names a format that can be written here."""
    target = user_path(path)
    if target.suffix not in ROUTES:
        raise ExportError(f"{target} names no format. End it in .pt (TorchScript), .onnx or .pt2 (torch.export).")
    if target.is_dir():
        raise ExportError(f"{target} is a folder. Give the path of the file to write.")
    if target.suffix == ".onnx":
        import_onnxruntime("Exporting to ONNX")
        for module in ("onnx", "onnxscript"):
            import_extra(module, "onnx", "Exporting to ONNX")
    return target


def as_example(value: Any, what: str) -> Call:
    return plain_call(as_call(value), what)


def as_checks(check_inputs: Iterable[Any]) -> list[Call]:
    if isinstance(check_inputs, Mapping):
        raise ExportError("check_inputs is a list of inputs like the example: check_inputs=[first, second].")
    return [as_example(inputs, f"check_inputs[{index}]") for index, inputs in enumerate(check_inputs)]


def export_gathered(
    model: nn.Module, request: Request, whole_tensors: Mapping[int, Tensor] | None = None
) -> ExportReport:
    """`export_model` on checked arguments. `whole_tensors` has the gathered value of each sharded tensor, by its id."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
    with undisturbed() as signals, Verifier() as verifier:
        outcome = find_file(Copies(model, whole_tensors or {}), request, Search(request.path, verifier, signals))
    for caution in cautions(outcome, request):
        warnings.warn(caution, FineTuneWarning, stacklevel=3)
    return report_of(outcome)


def try_export(model: nn.Module, request: Request, whole_tensors: Mapping[int, Tensor]) -> None:
    """Raise what `export_gathered` would, as far as cheap probes in this process show. It leaves no file."""
    with undisturbed() as signals:
        search = Search(request.path, Comparison(), signals)
        find_file(Copies(model, whole_tensors), request, search, is_trial=True)
