"""Scripting and tracing that leave no mark on the process, for one attempt after another."""

import io
import linecache
import types
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.jit import _recursive, _script

from lightning_finetune.export.tracing.patches import TracePatches
from lightning_finetune.export.tracing.reads import ReadRecorder
from lightning_finetune.introspect.signatures import argument_names, is_scripted
from lightning_finetune.torchscript import access


def reloaded(module: nn.Module) -> Any:
    """A copy of a TorchScript module on the CPU, with graphs of its own and leaf parameters."""
    buffer = io.BytesIO()
    access.save(module, buffer)
    buffer.seek(0)
    return access.load(buffer, map_location="cpu")


def script_afresh(module: nn.Module) -> Any:
    """Script a module. `torch.jit.script` would share its graphs, and any failure, with later modules of the class."""
    module = _script.call_prepare_scriptable_func(module)
    if is_scripted(module):
        return module
    return _recursive.create_script_module(module, _recursive.infer_methods_to_compile, share_types=False)


def _move_forward_aside(module: nn.Module, forward: Any) -> Any:
    """Give the module a subclass with a new `forward`, and its own as `inner_forward`, which is returned."""
    original = type(module)
    own: Any = original.forward
    # The compiler names a method after its function, so it takes a renamed twin to get a second one.
    twin = types.FunctionType(own.__code__, own.__globals__, "inner_forward", own.__defaults__, own.__closure__)
    twin.__annotations__ = {name: kind for name, kind in own.__annotations__.items() if name != "return"}
    members = {"forward": forward, twin.__name__: twin, "__module__": original.__module__}
    module.__class__ = type(original.__name__, (original,), members)
    return twin


def script_with_forward(module: nn.Module, names: Sequence[str], arguments: str, results: Sequence[str]) -> Any:
    """Script a module under a `forward(*names)` that calls its own with `arguments` and returns parts of the output.

    Each of `results` leads from the output to a tensor, like `["scores"]`. The module is used up.
    """
    source = (
        f"def forward(self, {', '.join(names)}):\n"
        f"    output = self.inner_forward({arguments})\n"
        f"    return {', '.join(f'output{result}' for result in results)}\n"
    )
    # The compiler reads source through linecache.
    file = f"<forward {uuid.uuid4().hex}>"
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    _move_forward_aside(module, namespace["forward"])
    with mock.patch.dict(linecache.cache, {file: (len(source), None, source.splitlines(keepends=True), file)}):
        return script_afresh(module)


def _require_unbroken_trace(*_: Any) -> None:
    # An operator that raises switches the tracer off, and torch then crashes the process as it ends the trace.
    if not access.is_tracing():
        raise RuntimeError("forward catches the error of a tensor operation, and a trace cannot hold try and except")


@contextmanager
def _recording(module: nn.Module, recorder: ReadRecorder, *, keep_numbers: bool = False) -> Iterator[None]:
    """Put the patches and the recorder around each call of the module, and not the tracer's own work on the weights."""
    modes = ExitStack()

    def enter(*_: Any) -> None:
        modes.enter_context(TracePatches(keep_numbers=keep_numbers))
        modes.enter_context(recorder)

    with (
        module.register_forward_pre_hook(enter),
        module.register_forward_hook(lambda *_: modes.close(), always_call=True),
        module.register_forward_hook(_require_unbroken_trace),
        module.register_forward_hook(lambda _, __, output: recorder.note_outputs(output)),
        torch.no_grad(),
    ):
        yield


def script_under_hooks(module: nn.Module, caller: nn.Module, inputs: Sequence[Tensor], recorder: ReadRecorder) -> Any:
    """Script a module's `forward`, and trace its hooks around it by way of `caller`. The module is used up."""
    torch.jit.export(_move_forward_aside(module, nn.Module.forward))
    with mock.patch.multiple(module, _forward_hooks={}, _forward_pre_hooks={}):
        compiled = script_afresh(module)
    vars(module)["forward"] = compiled.inner_forward
    names = argument_names(caller)
    with _recording(caller, recorder):
        copies = tuple(tensor.clone() for tensor in inputs)
        compiled._c._create_method_from_trace("forward", caller, copies, lambda _: "", False, False, names, False)
    return compiled


def trace_patched(module: nn.Module, inputs: Sequence[Tensor], recorder: ReadRecorder, *, keep_numbers: bool) -> Any:
    """Trace a module with the patches in force. The recorder learns what the trace has turned into constants."""
    with _recording(module, recorder, keep_numbers=keep_numbers):
        copies = tuple(tensor.clone() for tensor in inputs)
        return access.trace(module, copies, check_trace=False, strict=False, _store_inputs=False)
