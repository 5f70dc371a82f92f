"""The ways to a TorchScript archive, the most faithful first."""

import dataclasses
import io
from collections import namedtuple
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_origin

from torch import Tensor, nn

from lightning_finetune.export.model.calls import Arguments, FileSignature, output_tensors, with_signature
from lightning_finetune.export.model.reference import Probe
from lightning_finetune.export.routes.archive_writing import save_archive
from lightning_finetune.export.routes.workbench import FileFormat, NotApplicableError, Route, Workbench
from lightning_finetune.export.tracing.capture import script_afresh, script_under_hooks, script_with_forward
from lightning_finetune.export.tracing.dependence import SIZES
from lightning_finetune.export.tracing.patches import names_replaced
from lightning_finetune.export.tracing.reads import Read, ReadRecorder, without_trace_aware
from lightning_finetune.introspect.signatures import is_scripted
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.graphs import follow_weights, insert_code

Captured = tuple[Any, Sequence[Read]]


def _is_declared_a_pair(model: nn.Module) -> bool:
    declared = getattr(model.forward, "__annotations__", {}).get("return")
    return get_origin(declared) is tuple and len(get_args(declared)) == 2


def scripted(bench: Workbench, model: nn.Module, probe: Probe) -> Captured:
    """Compile the source, with all of its branches and loops."""
    if not is_scripted(model) and (model._forward_hooks or model._forward_pre_hooks):
        recorder = ReadRecorder(model, bench.guards.guard)
        module = script_under_hooks(model, with_signature(model, bench.signature), probe.inputs, recorder)
        return module, recorder.reads()
    output = bench.reference.call(bench.copies.fresh(), probe.inputs)
    paths = list(output_tensors(output))
    if isinstance(output, list) and _is_declared_a_pair(model):
        paths = [f"[1]{path}" for path in paths]  # Compiled, torchvision's detectors return (losses, detections).
    is_flat_tuple = type(output) is tuple and len(paths) > 1 and paths == [f"[{i}]" for i in range(len(output))]
    if (paths == [""] or is_flat_tuple) and bench.signature.is_flat:
        return script_afresh(model), ()
    if is_scripted(model):
        raise NotApplicableError
    stand_ins = {}
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        # The compiler cannot build a dataclass, but a named tuple is written in the same way.
        kind = type(output).__name__
        stand_ins[kind] = namedtuple(kind, [field.name for field in dataclasses.fields(output)])  # type: ignore[misc]
    with names_replaced([(getattr(model.forward, "__globals__", {}), stand_ins)]):
        return script_with_forward(model, bench.signature.names, bench.signature.call_source(), paths), ()


def traced(bench: Workbench, model: nn.Module, probe: Probe, *, keep_numbers: bool = False) -> Captured:
    """Record the operations of one call."""
    recorder = ReadRecorder(model, bench.guards.guard)
    module = bench.trace(with_signature(model, bench.signature), probe.inputs, recorder, keep_numbers=keep_numbers)
    return module, [read for read in recorder.reads() if not (keep_numbers and read.conversion == "item")]


def _script_part(model: nn.Module, name: str) -> bool:
    part = model.get_submodule(name)
    try:
        compiled = script_afresh(part)
        access.save(compiled, io.BytesIO())  # This refuses a call into Python.
    except Exception:
        return False
    for parent in list(model.modules()):
        if not is_scripted(parent):
            parent._modules.update({key: compiled for key, child in parent._modules.items() if child is part})
    return True


def _with_scripted_parts(bench: Workbench, model: nn.Module, probe: Probe, *, keep_numbers: bool = False) -> Captured:
    """Compile the smallest modules and functions that read their tensors, and trace the rest."""
    functions, parts = [], dict[str, bool]()
    reads = {(read.site, read.modules): read for read in without_trace_aware(bench.reads)}
    for read in reads.values():
        if read.function is not None:
            with suppress(Exception):
                functions.append((read.namespace, {read.function.__name__: access.script(read.function)}))
                continue
        for name in filter(None, read.modules):
            if name not in parts:
                parts[name] = _script_part(model, name)
            if parts[name]:
                break
    if not (functions or any(parts.values())):
        raise NotApplicableError
    with names_replaced(functions):
        return traced(bench, model, probe, keep_numbers=keep_numbers)


def _traced_with_numbers(bench: Workbench, model: nn.Module, probe: Probe) -> Captured:
    """The same, with `len`, `int`, `float`, `min`, `max` and `item` giving tensors in the code that is left."""
    if not bench.namespaces():
        raise NotApplicableError
    with suppress(Exception):
        return _with_scripted_parts(bench, model, probe, keep_numbers=True)
    return traced(bench, bench.copies.fresh(), probe, keep_numbers=True)


def _with_traced_parts(bench: Workbench, model: nn.Module, probe: Probe) -> Captured:
    """Trace the children that do not compile, and compile the root around them."""
    if is_scripted(model) or not without_trace_aware(bench.reads):
        raise NotApplicableError
    calls, reads, replaced = _first_calls(bench, probe), list[Read](), False
    for name, call in calls.items():
        if any(name.startswith(f"{outer}.") for outer in calls) or _script_part(model, name):
            continue
        if not all(isinstance(value, Tensor) for value in (*call.args, *call.kwargs.values())):
            raise NotApplicableError
        part = model.get_submodule(name)
        signature, recorder = FileSignature.of(part, call), ReadRecorder(part, bench.guards.guard)
        entry = with_signature(part, signature, flatten=False)
        model.set_submodule(name, bench.trace(entry, signature.example_inputs(), recorder))
        reads, replaced = reads + recorder.reads(), True
    if not replaced:
        raise NotApplicableError
    module, root_reads = scripted(bench, model, probe)
    return module, [*reads, *root_reads]


def _first_calls(bench: Workbench, probe: Probe) -> dict[str, Arguments]:
    """The arguments with which each submodule is first called."""
    model, calls = bench.copies.fresh(), dict[str, Any]()

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(name, Arguments(args, kwargs))

    for name, module in model.named_modules():
        if name and not is_scripted(module):
            module.register_forward_pre_hook(partial(record, name), with_kwargs=True)
    bench.reference.call(model, probe.inputs)
    return calls


def _require_sizes(module: Any, names: Sequence[str], bounds: Mapping[tuple[int, int], tuple[int, int]]) -> None:
    """Make `forward` raise unless its arguments have sizes within the bounds, given by position and dimension."""
    lines = [f"def check({', '.join(f'input_{position}: Tensor' for position in range(len(names)))}) -> None:"]
    for (position, dim), (lowest, highest) in bounds.items():
        sizes = f"size {lowest}" if lowest == highest else f"sizes from {lowest} to {highest}"
        rule = f"This file takes only {sizes} in dim {dim} of {names[position]}, but got "
        actual = f"input_{position}.size({dim})"
        lines += [
            f"    if {actual} < {lowest} or {actual} > {highest}:",
            f"        raise ValueError({rule!r} + str({actual}))",
        ]
    graph = module.forward.graph
    graph.setInsertPoint(next(iter(graph.nodes()), graph.return_node()))
    insert_code(graph, "\n".join([*lines, "    return None\n"]), list(graph.inputs())[1 : len(names) + 1])
    graph.setInsertPoint(graph.return_node())


def _write(capture: Any, bench: Workbench, probe: Probe, path: Path) -> Sequence[Read]:
    module, reads = capture(bench, bench.copies.fresh(), probe)
    follow_weights(module)
    # A size that was not varied may be baked in, so the file rejects any other.
    is_doubtful = any(read.depends_on == SIZES for read in reads)
    held = [each for each in bench.probes.fixed if is_doubtful or each not in bench.probes.allowed]
    bounds = {each: (bench.probes.fixed[each],) * 2 for each in held} | bench.probes.bounds_of_dimensions
    if bounds:
        _require_sizes(module, bench.signature.names, bounds)
    bench.note_operators(lambda: module.inlined_graph)
    save_archive(module, path, bench.copies.untouched)
    return reads


_ROUTES = (
    Route("script", partial(_write, scripted)),
    Route("trace with scripted parts", partial(_write, _with_scripted_parts), attempts=2),
    Route("trace", partial(_write, traced), attempts=3),
    Route("trace with dynamic numbers", partial(_write, _traced_with_numbers), attempts=2),
    Route("script with traced parts", partial(_write, _with_traced_parts)),
)
_ADVICE = "Write forward with tensor operations, or in the part of Python that TorchScript compiles."
FORMAT = FileFormat("TorchScript", _ROUTES, _ADVICE, is_optimized_in_use=True)
