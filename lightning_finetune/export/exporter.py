"""`export_model`, what it tells its caller, and the trial that shows early whether it will work."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_finetune.errors import ExportError, FineTuneWarning
from lightning_finetune.export.isolation import undisturbed
from lightning_finetune.export.model.calls import Arguments, as_call, plain_call
from lightning_finetune.export.probes.sizes import checked_dynamic_axes
from lightning_finetune.export.routes.workbench import Workbench
from lightning_finetune.export.search import FORMAT_OF_SUFFIX, KeptFile, Request, Search
from lightning_finetune.export.verify.comparison import Comparison, Verifier
from lightning_finetune.export.verify.evidence import idle_outputs
from lightning_finetune.own_files import require_replaceable, user_path

DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]


@dataclass(frozen=True)
class ExportReport:
    """How a file was made, how it is called, and on what it was compared with its model."""

    route: str
    max_difference: float
    varied: tuple[str, ...]
    not_varied: tuple[str, ...]
    inputs: tuple[str, ...]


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
    example = plain_call(as_call(example_inputs), "example_inputs")
    request = checked_request(path, check_inputs, dynamic_axes)
    require_replaceable(request.path)
    return export_checked(model, example, request)


def checked_request(path: str | os.PathLike[str], check_inputs: Iterable[Any], axes: DynamicAxes | None) -> Request:
    """The user's arguments in one form, if they name a format that can be written here."""
    target = user_path(path)
    if target.suffix not in FORMAT_OF_SUFFIX:
        *others, last = (f"{suffix} ({each.name})" for suffix, each in FORMAT_OF_SUFFIX.items())
        raise ExportError(f"{target} names no format. End it in {', '.join(others)} or {last}.")
    if target.is_dir():
        raise ExportError(f"{target} is a folder. Give the path of the file to write.")
    FORMAT_OF_SUFFIX[target.suffix].require_packages()
    if isinstance(check_inputs, Mapping):
        raise ExportError("check_inputs is a list of inputs like the example: check_inputs=[first, second].")
    checks = [plain_call(as_call(inputs), f"check_inputs[{index}]") for index, inputs in enumerate(check_inputs)]
    return Request(target, checks, checked_dynamic_axes(axes))


def export_checked(model: nn.Module, example: Arguments, request: Request) -> ExportReport:
    """`export_model` on checked arguments."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
    with undisturbed() as check_signals, Verifier() as verifier:
        file = Search(request, verifier, check_signals).run(model, example)
    for caution in _cautions(file, request):
        warnings.warn(caution, FineTuneWarning, stacklevel=3)
    return _report(file)


def try_export(model: nn.Module, example: Arguments, request: Request) -> None:
    """Raise what `export_checked` would, as far as cheap probes in this process show. It leaves no file."""
    with undisturbed() as check_signals:
        Search(request, Comparison(), check_signals, is_trial=True).run(model, example)


def _report(file: KeptFile) -> ExportReport:
    bench = file.bench
    idle = [f"output {index}: {state} on every input" for index, state in idle_outputs(bench).items()]
    constants = [f"{constant}: fixed in the file" for constant in bench.signature.constants]
    lines = dict.fromkeys(read.line for read in bench.guards.guarded)
    guards = [f"sizes at which {line} takes another course: the file rejects them" for line in lines]
    not_varied = (*bench.probes.not_varied, *guards, *idle, *constants)
    return ExportReport(file.route, file.difference, tuple(bench.probes.varied), not_varied, _inputs(bench))


def _inputs(bench: Workbench) -> tuple[str, ...]:
    lines = []
    for position, tensor in enumerate(bench.reference.example.inputs):
        names = bench.probes.axis_names[position]
        shape = ", ".join(str(names.get(dim, size)) for dim, size in enumerate(tensor.shape))
        name, place, kind = bench.signature.names[position], bench.signature.places[position], str(tensor.dtype)
        lines.append(f"{name}: {kind.removeprefix('torch.')} [{shape}], passed to forward as {place}")
    return tuple(lines)


def _cautions(file: KeptFile, request: Request) -> list[str]:
    probes, name, found = file.bench.probes, request.path.name, []
    if file.pinned:
        found.append(
            f"{name} takes only the example's size, {' and '.join(file.pinned)}, and rejects any other. "
            f"No file was right at all sizes: {file.why_narrow}\n"
            "Give an example of the size that you will serve. With dynamic_axes this warning goes."
        )
    if probes.bounds:
        sizes = " and ".join(f"a {probes.describe(axis)} {probes.describe_bounds(axis)}" for axis in probes.bounds)
        found.append(
            f"{name} takes only {sizes}, and rejects any other. No file was right at all sizes: {file.why_narrow}\n"
            "Pad or cut other inputs, or give an example of their size."
        )
    for package in file.bench.needed_packages:
        found.append(
            f"{name} calls operators of {package}. Before loading it, import {package}, or load its library in C++ "
            "and Java."
        )
    if request.dynamic_axes is not None and (stuck := [each for each in probes.fixed if each in probes.allowed]):
        found.append(
            f"dynamic_axes lets {', '.join(map(probes.name_of, stuck))} vary, but the model took no other size there, "
            f"so {name} is verified at the example's alone.\nList every input that has to change with it."
        )
    limits = [*file.bench.guards.limits, *filter(None, file.bench.untried_assumptions.values())]
    if limit := min(limits, key=lambda limit: limit.number, default=None):
        place = f" at {limit.line}" if limit.line else ""
        found.append(
            f"{name} takes only sizes within the model's limit of {limit.number}{place}, and rejects those beyond, "
            "which were too large to try.\nIf you will serve such inputs, put one in check_inputs."
        )
    idle = idle_outputs(file.bench)
    if "empty" in idle.values() or len(idle) == len(probes.typical.expected):
        states = ", ".join(f"output {index} {state}" for index, state in idle.items())
        found.append(
            f"The model gave the same on every input tried ({states}), so comparing {name} with it proves little.\n"
            "Put inputs that give real results in check_inputs."
        )
    return found
