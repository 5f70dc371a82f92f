"""The ways to a .pt2 file, which holds a program of torch.export. The ways to ONNX start with the same programs.

torch.export records what it has assumed of the sizes. Each assumption is tried, or else the file checks it.
"""

import io
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode

from lightning_finetune.export.failures import RouteError, failure_from
from lightning_finetune.export.model.calls import Inputs, with_signature
from lightning_finetune.export.model.reference import Probe
from lightning_finetune.export.probes.probe_set import NO_BOUND
from lightning_finetune.export.probes.sizes import Axis
from lightning_finetune.export.routes.padded_rnns import packing_replaced
from lightning_finetune.export.routes.workbench import FileFormat, NotApplicableError, Route, Workbench
from lightning_finetune.export.tracing.dependence import SIZES
from lightning_finetune.export.tracing.patches import builtins_following_tensors
from lightning_finetune.export.tracing.reads import Limit, Read
from lightning_finetune.introspect.nested import tensors_in

_MOST_TERMS = 150
_NEARBY = 700
_ENOUGH_EXCEPTIONS = 3
_REWRITTEN = ("__len__", "__int__", "__float__")
Save = Callable[[Workbench, Any, Path], None]


class _FormulaTooLongError(Exception):
    """The same model would give the same on any route through torch.export."""


@lru_cache(maxsize=4096)
def _terms(formula: Any) -> int:
    return 1 + sum(map(_terms, formula.args))


class _FormulaWatch(TorchFunctionMode):
    """Stops a capture at the first tensor whose size takes too long a formula.

    torch.export simplifies the formula of each size, which can take hours for padded windows.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            sizes: Any = () if tensor.is_nested else tensor.shape
            if sum(_terms(size.node._expr) for size in sizes if isinstance(size, torch.SymInt)) > _MOST_TERMS:
                raise _FormulaTooLongError("the sizes inside the model follow its input in too involved a way")
        return result


def _dense(shape: Sequence[int]) -> SimpleNamespace:
    """Stands for a contiguous tensor in torch's guards."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return SimpleNamespace(size=lambda: shape, stride=lambda: strides, storage_offset=lambda: 0)


class _Assumption:
    def __init__(self, source: str, names: Sequence[str]) -> None:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        self._source, self._code, self._names = source, compile(source, "<guard>", "eval"), names
        self._namespace = {**SYMPY_INTERP, "inf": math.inf}

    def holds(self, shapes: Iterable[Sequence[int]]) -> bool:
        inputs = dict(zip(self._names, map(_dense, shapes), strict=True))
        try:
            return bool(eval(self._code, self._namespace, {"L": inputs}))
        except (ArithmeticError, ValueError):  # Such as a division by a size of 0.
            return False
        except Exception as error:
            raise RouteError(f"torch.export has assumed {self._source}, which cannot be checked: {error!r}") from error


def _probe_beyond_assumptions(bench: Workbench, program: Any, captured_on: Probe, *, file_checks_all: bool) -> None:
    """Add a probe for each assumption that few break, and leave the bench those that none does.

    Refuse a program that has made an axis a constant.
    """
    _require_open_axes(bench, program, captured_on)
    for source in dict.fromkeys(program._guards_code):
        assumption = _Assumption(source, bench.signature.names)
        # The model's own limits show by their number, also in a test for one size, which no search would come upon.
        limits: list[Limit | None] = [each for each in bench.probes.untried if re.search(rf"\b{each.number}\b", source)]
        for axis in bench.probes.sizes.axes:
            limits += _cross(bench, assumption, axis, file_checks_all)
        if limits and all(assumption.holds(each.shape for each in probe.inputs) for probe in bench.probes.all):
            bench.untried_assumptions[source] = next(filter(None, limits), None)


def _cross(bench: Workbench, assumption: _Assumption, axis: Axis, file_checks_all: bool) -> list[Limit | None]:
    """Try the sizes at which an assumption ends along an axis. Returns its limit if they are too large to try."""

    def holds(size: int) -> bool:
        return assumption.holds(bench.probes.sizes.shapes_at(axis, size))

    if sum(not holds(size) for size in {axis.size_in(probe) for probe in bench.probes.all}) >= _ENOUGH_EXCEPTIONS:
        return []
    if (size := _nearest_exception(holds, axis.size_in(bench.probes.typical))) is None:
        return []
    is_reached = bench.probes.sizes.reach(axis, [size, size + 1])
    # Operators set single sizes apart, such as the one at which a slice is its whole tensor, and work alike at them.
    if holds(2 * size) and not file_checks_all:
        return []
    return [None if is_reached else Limit(size - 1)]


def _require_open_axes(bench: Workbench, program: Any, captured_on: Probe) -> None:
    """Converting and loading such a program would only show the same."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    inputs = [values[name] for name in program.graph_signature.user_inputs]
    for axis in bench.probes.axes:
        sizes = [inputs[position].shape[dim] for position, dim in axis.dimensions]
        other = next((probe for probe in bench.probes.all if _differs_only_in(axis, probe, captured_on, bench)), None)
        if other is not None and any(isinstance(size, int) or size.node.expr.is_number for size in sizes):
            reason = f"the file takes no {bench.probes.describe(axis)} but {axis.size_in(captured_on)}"
            raise RouteError(reason, other)


def _differs_only_in(axis: Axis, probe: Probe, usual: Probe, bench: Workbench) -> bool:
    changed = [each for each in bench.probes.axes if each.size_in(probe) != each.size_in(usual)]
    return axis in changed and all(each == axis or each.is_batch for each in changed)


def _nearest_exception(holds: Callable[[int], bool], start: int) -> int | None:
    """A size above the usual one at which the assumption fails. Those below have probes enough."""
    step, last = 1, start
    while (size := last + step) < NO_BOUND:
        if not holds(size):
            return bisect_left(range(size), True, lo=last + 1, key=lambda each: not holds(each))
        # Each size nearby, and then by steps that still meet each frame of a long input.
        last, step = size, 1 if size < start + _NEARBY else max(1, size // 200)
    return None


@contextmanager
def recurrent_lengths_left_open() -> Iterator[None]:
    """Keep torch.export from unrolling an LSTM or a GRU, which would fix its length."""
    from torch.export import _patches

    def forget_kernels() -> None:
        # An operator remembers the decomposition of its first export, whatever is registered later.
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    forget_kernels()
    try:
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            yield
    finally:
        forget_kernels()


def _watched(bench: Workbench, inputs: Inputs) -> _FormulaWatch:
    """Declare the bounds, which a .pt2 file then checks."""
    for (position, dim), (lowest, highest) in bench.probes.bounds_of_dimensions.items():
        torch._check(inputs[position].size(dim) >= lowest)
        if highest != NO_BOUND:
            torch._check(inputs[position].size(dim) <= highest)
    return _FormulaWatch()


@cache
def _start_autograd() -> None:
    """torch.export registers a made-up GPU where there is none.

    If autograd first ran after that, it would start a thread for it, and no process forked later could train.
    """
    if not torch.accelerator.is_available():
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):  # This may be such a fork.
            number = torch.zeros((), device="cpu", requires_grad=True)
            torch.autograd.grad(number + 1, number)


def _program(bench: Workbench, probe: Probe, *, rewrite: bool) -> Any:
    _start_autograd()
    model = bench.copies.fresh()
    with ExitStack() as stack:
        stack.enter_context(recurrent_lengths_left_open())
        if rewrite:
            stack.enter_context(packing_replaced(model))
            stack.enter_context(builtins_following_tensors(bench.namespaces()))
        shapes = tuple(dict.fromkeys(names, torch.export.Dim.AUTO) for names in bench.probes.axis_names)
        inputs = tuple(tensor.clone() for tensor in probe.inputs)
        entry = with_signature(model, bench.signature, around=partial(_watched, bench))
        try:
            return torch.export.export(entry, inputs, dynamic_shapes=shapes, strict=False)
        except _FormulaTooLongError as error:
            bench.obstacle_to_torch_export = str(error)
            raise RouteError(str(error), line=failure_from(error).line) from None


def _write(
    save: Save, bench: Workbench, probe: Probe, path: Path, *, rewrite: bool = False, from_size_one: bool = False
) -> Sequence[Read]:
    """`from_size_one` keeps torch.export from assuming that each size is at least 2, and no slice reaches its end."""
    from torch.fx.experimental import _config

    if bench.holds_torchscript:
        raise RouteError("it cannot take TorchScript code, such as an archive from load_torchscript")
    if bench.obstacle_to_torch_export:
        raise RouteError(bench.obstacle_to_torch_export)
    can_rewrite = bench.typical.packs or any(read.conversion in _REWRITTEN for read in bench.reads)
    if rewrite and not can_rewrite:
        raise NotApplicableError
    rewrite = rewrite or (from_size_one and can_rewrite)
    with _config.patch(backed_size_oblivious=True) if from_size_one else nullcontext():  # type: ignore[attr-defined]
        program = _program(bench, probe, rewrite=rewrite)
        _probe_beyond_assumptions(bench, program, probe, file_checks_all=save is _save_pt2)
        save(bench, program, path)
    # torch.export may have baked in a read of sizes. One of values it keeps open, or refuses.
    return [read for read in bench.scout(probe, keep_numbers=rewrite).reads if read.depends_on == SIZES]


def routes_through_torch_export(save: Save) -> list[Route]:
    return [
        Route("torch.export", partial(_write, save)),
        Route("torch.export with rewrites", partial(_write, save, rewrite=True)),
        Route("torch.export from size 1", partial(_write, save, from_size_one=True)),
    ]


def _keep_only_the_model(program: Any) -> None:
    """Take out the paths of this machine, the example's values, and the buffers that are never read."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    # With no example at all, the loaded file would not check the sizes of its inputs.
    program.example_inputs = tuple(map(torch.zeros_like, program.example_inputs[0])), {}
    specs = program.graph_signature.input_specs
    for node, spec in list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR) and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            for stored in (program.state_dict, program.constants):
                stored.pop(spec.target, None)
    program.graph_module.recompile()


class _PatientFile(io.FileIO):
    """Keeps a failure to write until torch's writer has finished, which would else abort the process."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        try:
            while rest and self.failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return length


def _save_pt2(bench: Workbench, program: Any, path: Path) -> None:
    _keep_only_the_model(program)
    bench.note_operators(lambda: program.graph)
    with _PatientFile(path, "w") as file:
        torch.export.save(program, file)  # type: ignore[arg-type]
    if file.failure is not None:
        raise file.failure


FORMAT = FileFormat("torch.export", routes_through_torch_export(_save_pt2))
