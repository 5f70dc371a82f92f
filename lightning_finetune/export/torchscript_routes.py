"""The ways to a TorchScript archive, the most faithful first."""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.export.diagnosis import RouteError
from lightning_finetune.export.job import Job, NotApplicableError, Route
from lightning_finetune.export.reference import Probe
from lightning_finetune.export.signature import Signature, output_tensors, with_signature
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.capture import (
    can_be_saved,
    is_compiled,
    script_afresh,
    script_under_hooks,
    script_with_forward,
    trace_mended,
)
from lightning_finetune.torchscript.devices import follow_weights
from lightning_finetune.torchscript.mends import names_replaced
from lightning_finetune.torchscript.reads import VALUES, Read, ReadRecorder

Captured = tuple[Any, Sequence[Read]]


def _script_root(job: Job, model: nn.Module, probe: Probe) -> Captured:
    if not is_compiled(model) and (model._forward_hooks or model._forward_pre_hooks):
        recorder = ReadRecorder(model)
        module = script_under_hooks(model, with_signature(model, job.signature), probe.inputs, recorder)
        return module, recorder.suspects()
    output = job.reference.output(probe.inputs)
    paths = list(output_tensors(output))
    is_flat_tuple = type(output) is tuple and len(paths) > 1 and paths == [f"[{i}]" for i in range(len(output))]
    if (paths == [""] or is_flat_tuple) and not job.signature.keywords:
        return script_afresh(model), ()
    if is_compiled(model):
        raise NotApplicableError
    stand_ins = {}
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        # The compiler cannot build a dataclass, but a named tuple is written in the same way.
        kind = type(output).__name__
        stand_ins[kind] = namedtuple(kind, [field.name for field in dataclasses.fields(output)])  # type: ignore[misc]
    with names_replaced([(getattr(model.forward, "__globals__", {}), stand_ins)]):
        return script_with_forward(model, job.signature.names, job.signature.call_source(), paths), ()


def scripted(job: Job, probe: Probe) -> Captured:
    """Compile the source, with all of its branches and loops."""
    return _script_root(job, job.fresh_model(), probe)


def _trace(job: Job, model: nn.Module, probe: Probe, *, keep_numbers: bool = False) -> Captured:
    recorder = ReadRecorder(model)
    module = job.trace(model, probe, recorder, keep_numbers=keep_numbers)
    reads = recorder.suspects()
    if keep_numbers:
        return module, [read for read in reads if read.conversion != "item"]
    for read in reads:
        # Python may branch on such a number where we cannot watch. The route that keeps numbers can.
        if read.depends_on == VALUES and read.conversion in ("item", "__int__", "__float__"):
            raise RouteError(f"line {read.line} of {Path(read.file).name} turns a value into a constant")
    return module, reads


def traced(job: Job, probe: Probe) -> Captured:
    """Record the operations of one call."""
    return _trace(job, job.fresh_model(), probe)


def _script_part(model: nn.Module, name: str) -> bool:
    part = model.get_submodule(name)
    try:
        compiled = script_afresh(part)
    except Exception:
        return False
    if not can_be_saved(compiled):
        return False
    for parent in list(model.modules()):
        if not is_compiled(parent):
            parent._modules.update({key: compiled for key, child in parent._modules.items() if child is part})
    return True


def _with_scripted_parts(job: Job, probe: Probe, *, keep_numbers: bool) -> Captured:
    model = job.fresh_model()
    functions, parts = [], dict[str, bool]()
    reads = {(read.site, read.modules): read for read in job.users_reads}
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
    if not (reads if keep_numbers else functions or any(parts.values())):
        raise NotApplicableError
    with names_replaced(functions):
        return _trace(job, model, probe, keep_numbers=keep_numbers)


def traced_with_scripted_parts(job: Job, probe: Probe) -> Captured:
    """Compile the smallest modules and functions that read their tensors, and trace the rest."""
    return _with_scripted_parts(job, probe, keep_numbers=False)


def traced_with_numbers(job: Job, probe: Probe) -> Captured:
    """The same, with `len`, `int`, `float`, `min`, `max` and `item` giving tensors in the code that is left."""
    return _with_scripted_parts(job, probe, keep_numbers=True)


def scripted_with_traced_parts(job: Job, probe: Probe) -> Captured:
    """Trace the children that do not compile, and compile the root around them."""
    model = job.fresh_model()
    if is_compiled(model) or not job.users_reads:
        raise NotApplicableError
    calls, reads, replaced = _first_calls(job, probe), list[Read](), False
    for name, (args, kwargs) in calls.items():
        if any(name.startswith(f"{outer}.") for outer in calls) or _script_part(model, name):
            continue
        part, inputs = model.get_submodule(name), (*args, *kwargs.values())
        if not all(isinstance(value, Tensor) for value in inputs):
            raise NotApplicableError
        signature = Signature((*Signature.positional(part, len(args)).names, *kwargs), len(kwargs))
        recorder = ReadRecorder(part)
        model.set_submodule(name, trace_mended(with_signature(part, signature, flatten=False), inputs, recorder))
        reads, replaced = reads + recorder.suspects(), True
    if not replaced:
        raise NotApplicableError
    module, root_reads = _script_root(job, model, probe)
    return module, [*reads, *root_reads]


def _first_calls(job: Job, probe: Probe) -> dict[str, tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments with which each submodule is first called."""
    model, calls = job.fresh_model(), dict[str, Any]()

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(name, (args, kwargs))

    for name, module in model.named_modules():
        if name and not is_compiled(module):
            module.register_forward_pre_hook(partial(record, name), with_kwargs=True)
    with torch.no_grad():
        job.signature.call(model, [tensor.clone() for tensor in probe.inputs])
    return calls


def _write(capture: Any, job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    module, reads = capture(job, probe)
    follow_weights(module)
    with path.open("wb") as file:
        access.save(module, file)
    return reads


ROUTES = (
    Route("script", partial(_write, scripted)),
    Route("trace with scripted parts", partial(_write, traced_with_scripted_parts), attempts=2),
    Route("trace", partial(_write, traced), attempts=3),
    Route("trace with dynamic numbers", partial(_write, traced_with_numbers), attempts=2),
    Route("script with traced parts", partial(_write, scripted_with_traced_parts)),
)
