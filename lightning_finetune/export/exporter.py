"""`export_model`: tries routes in turn, and keeps the first file that is proven to compute what the model does."""

import io
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.atomic import atomic_path
from lightning_finetune.errors import ExportError, FineTuneWarning
from lightning_finetune.export import graph_routes, torchscript_routes
from lightning_finetune.export.copying import copy_model, plain_tensor, unwrapped
from lightning_finetune.export.diagnosis import RouteError, export_error, first_changed_read, summarize
from lightning_finetune.export.job import Job, NotApplicableError, Route
from lightning_finetune.export.signature import Inputs, Signature
from lightning_finetune.export.verification import Verifier
from lightning_finetune.extras import import_extra, import_onnxruntime
from lightning_finetune.torchscript.reads import SIZES, Read
from lightning_finetune.unpadding import remove_unpadding

_ROUTES = {".pt": torchscript_routes.ROUTES, ".onnx": graph_routes.ONNX_ROUTES, ".pt2": graph_routes.PT2_ROUTES}
_INPUT_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


@dataclass(frozen=True)
class ExportReport:
    """How a file was made, and on what it was compared with its model."""

    route: str
    max_difference: float
    varied: tuple[str, ...]
    not_varied: tuple[str, ...]


def export_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Sequence[Tensor],
    *,
    check_inputs: Iterable[Sequence[Tensor]] = (),
) -> ExportReport:
    """Write a verified `.pt` (TorchScript), `.onnx` or `.pt2` (torch.export) file, by the suffix of `path`.

    `example_inputs` is a tuple of positional tensors, and `check_inputs` holds more such tuples. The file is reloaded
    in another process and compared with the model on these, and on other sizes, padding and values. If no route gives
    a file that agrees, ExportError says why and nothing is written. The model is never changed.
    """
    example = as_inputs(example_inputs, "example_inputs")
    return export_gathered(model, checked_path(path), example, as_checks(check_inputs))


def checked_path(path: str | os.PathLike[str]) -> Path:
    """The path, if it names a format that can be written here."""
    target = Path(path)
    if target.suffix not in _ROUTES:
        raise ExportError(f"{target} names no format. End it in .pt (TorchScript), .onnx or .pt2 (torch.export).")
    if target.is_dir():
        raise ExportError(f"{target} is a folder. Give the path of the file to write.")
    if target.suffix == ".onnx":
        import_onnxruntime("Exporting to ONNX")
        for module in ("onnx", "onnxscript"):
            import_extra(module, "onnx", "Exporting to ONNX")
    return target


def as_inputs(value: Any, what: str) -> Inputs:
    """Plain copies of a tuple of tensors."""
    items = (value,) if isinstance(value, Tensor) else value
    if isinstance(items, tuple | list) and items and all(isinstance(item, Tensor) for item in items):
        for index, item in enumerate(items):
            if item.layout != torch.strided or item.is_nested or item.is_meta or item.dtype not in _INPUT_TYPES:
                raise ExportError(
                    f"Tensor {index} of {what} is sparse, nested, on the meta device or of a type with few operators "
                    f"({item.dtype}), so no other inputs can be made from it to verify a file.\n"
                    "Pass a dense tensor of a usual type, and convert it in forward."
                )
        with torch.inference_mode(False):
            return tuple(plain_tensor(item) for item in items)
    found = type(value).__name__
    if isinstance(value, tuple | list):
        found += f" of ({', '.join(type(item).__name__ for item in value)})"
    raise ExportError(
        f"{what} must be a tuple of tensors, in the order of forward's arguments, but is a {found}.\n"
        "If forward takes anything else, wrap the model in a module whose forward takes only tensors."
    )


def as_checks(check_inputs: Iterable[Any]) -> list[Inputs]:
    """Plain copies of several tuples of tensors."""
    return [as_inputs(inputs, f"check_inputs[{index}]") for index, inputs in enumerate(check_inputs)]


def export_gathered(
    model: nn.Module,
    path: Path,
    example: Inputs,
    checks: Sequence[Inputs],
    *,
    names: Sequence[str] | None = None,
    whole_tensors: Mapping[int, Tensor] | None = None,
) -> ExportReport:
    """`export_model` on checked arguments, for inputs that have `names` and for a model that is sharded."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
    for index, inputs in enumerate(checks):
        if len(inputs) != len(example):
            raise ExportError(
                f"check_inputs[{index}] has {len(inputs)} tensors, but the example has {len(example)}.\n"
                "Give a list of tuples like the example: check_inputs=[(first, second), ...]."
            )
    with Verifier() as verifier, _undisturbed():
        stock = copy_model(model, whole_tensors)
        remove_unpadding(stock)
        signature = Signature.named(stock, names) if names else Signature.positional(stock, len(example))
        job = Job(stock, signature, example, checks)
        failures: dict[str, RouteError] = {}
        for route in _ROUTES[path.suffix]:
            try:
                gap, fixes_sizes = _follow(route, job, path, verifier)
            except NotApplicableError:
                continue
            except RouteError as failure:
                failures[route.name] = failure
                continue
            except OSError as error:
                raise ExportError(f"{path} cannot be written: {error}") from error
            break
        else:
            raise export_error(type(unwrapped(model)).__name__, path, failures, _line_to_blame(job, failures.values()))
    if (fixes_sizes or path.suffix != ".pt") and (limit := job.probes.untried_limit()):
        warnings.warn(
            f"{path.name} is not verified for sizes above {limit}, a number that the model's code uses with its sizes. "
            "The file keeps the course that the model takes below it.\n"
            "If you will serve such inputs, put one in check_inputs.",
            FineTuneWarning,
            stacklevel=3,
        )
    given = [f"check_inputs: {len(checks)}"] if checks else []
    return ExportReport(route.name, gap, (*job.probes.varied, *given), tuple(job.probes.not_varied))


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Shut out the caller's autocast and inference mode, keep its random state, and hush the attempts that fail."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            redirect_stderr(io.StringIO()),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _follow(route: Route, job: Job, path: Path, verifier: Verifier) -> tuple[float, bool]:
    """Write and verify the file of one route. Return its largest difference, and whether it fixed a read of sizes."""
    captured_on, failures = [job.probes.typical], list[RouteError]()
    while True:
        try:
            with atomic_path(path) as scratch:
                try:
                    constants = route.write(job, captured_on[-1], scratch)
                except (RouteError, NotApplicableError):
                    raise
                except Exception as error:
                    raise RouteError(summarize(error)) from error
                # What failed before is the likeliest to fail again, so it goes first.
                probes = list(dict.fromkeys([*captured_on, *job.probes.all]))
                gap = verifier.verify(scratch, probes, job.reference)
                fixes_sizes = any(read.depends_on == SIZES for read in constants)
                if fixes_sizes and (largest := job.probes.stretch()):
                    gap = max(gap, verifier.verify(scratch, largest, job.reference))
                job.require_tested(constants)
            return gap, fixes_sizes
        except RouteError as failure:
            failures.append(failure)
            if len(failures) == route.attempts or failure.probe is None or failure.probe in captured_on:
                raise failures[0] from None
            captured_on.append(failure.probe)


def _line_to_blame(job: Job, failures: Iterable[RouteError]) -> Read | None:
    for failure in failures:
        if failure.read is not None:
            return failure.read
        if failure.probe is not None and (
            read := first_changed_read(job.users_reads, job.scout(failure.probe).suspects())
        ):
            return read
    return next(iter(job.users_reads), None)
