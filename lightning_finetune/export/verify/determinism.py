"""Refuses a model whose answer to an input is not always the same, and finds out why."""

import inspect
import random
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.calls import Inputs
from lightning_finetune.export.model.reference import TOLERANCE, Probe, Reference, difference
from lightning_finetune.export.tracing.reads import running_lines
from lightning_finetune.introspect.nested import kept_parts, tensors_in
from lightning_finetune.introspect.sites import Line, line_to_show


def require_steady(reference: Reference, probe: Probe, other_values: Inputs) -> None:
    """Call one copy twice on the probe, then on other values of the same sizes, and on the probe again."""

    def gaps(model: nn.Module) -> list[tuple[float, str]]:
        answers = [reference.tensors(model, probe.inputs) for _ in range(2)]
        with suppress(Exception):
            reference.tensors(model, other_values)
            answers.append(reference.tensors(model, probe.inputs))
        return [difference(answer, probe.expected) for answer in answers]

    try:
        found = reference.copies.run(gaps)
    except Exception:
        found = [(0.0, ""), (float("inf"), "fails")]
    if not (words := next((words for gap, words in found if gap > TOLERANCE), None)):
        return
    is_random = found[0][0] > TOLERANCE
    cause = _randomness(reference, probe) if is_random else _state(reference, probe)
    raise ExportError(f"Called twice on the same input in eval mode, the model {words}. {cause}")


class _DrawWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] | None = None
        """Those that led to the first draw."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if self.lines is None and not torch.equal(before, torch.get_rng_state()):
            self.lines = running_lines()
        return result


def _other_streams() -> str:
    return repr((random.getstate(), np.random.get_state()))


def _randomness(reference: Reference, probe: Probe) -> str:
    model, before = reference.copies.fresh(), _other_streams()
    with _DrawWatch() as watch:
        reference.call(model, probe.inputs)
    if watch.lines is None and before == _other_streams():
        return "It draws random numbers or keeps state outside its modules, and a file can do neither."
    line = line_to_show(watch.lines or [])
    return "\n".join(
        [
            "It draws random numbers, so no file can be verified.",
            *([line.quoted()] if line else []),
            "Draw them only while training: pass training=self.training to F.dropout, and return a sample's mean.",
        ]
    )


def _is_same(before: Any, after: Any) -> bool:
    tensors = tensors_in(before), tensors_in(after)
    if tensors[0] or tensors[1]:
        return difference(tensors[0], tensors[1])[0] == 0
    return before == after if isinstance(before, int | float | str | list | None) else True


def _lines_that_write(module: nn.Module, name: str) -> Iterator[Line]:
    writing = re.compile(rf"self\.{name}\b(\[.*\]|\.data)?\s*([-+*/]?=(?!=)|,.*[^=]=(?!=)|\.(append|update|\w+_)\()")
    for kind in type(module).__mro__:
        for function in vars(kind).values():
            if inspect.isfunction(function) and not re.match("_*(init|reset)", function.__name__):
                with suppress(OSError):
                    source, first = inspect.getsourcelines(function)
                    file = inspect.unwrap(function).__code__.co_filename
                    yield from (Line(file, first + at) for at, text in enumerate(source) if writing.search(text))


def _state(reference: Reference, probe: Probe) -> str:
    model, untouched = reference.copies.fresh(), dict(reference.copies.untouched.named_modules())
    reference.call(model, probe.inputs)
    changed = [
        (f"{path}.{name}".lstrip("."), module, name)
        for path, module in model.named_modules()
        for name, value in kept_parts(module).items()
        if path in untouched and not _is_same(kept_parts(untouched[path]).get(name), value)
    ]
    where = f" in {', '.join(path for path, _, _ in changed[:3])}" if changed else ""
    line = line_to_show([line for _, module, name in changed for line in _lines_that_write(module, name)])
    return "\n".join(
        [
            f"It keeps state between calls{where}, and a file keeps none.",
            *([line.quoted()] if line else []),
            "Take the state as an argument of forward and return the new one, or update it only while training.",
        ]
    )
