"""Compares a written file with its model, in another process: a file can be wrong only once reloaded, or crash."""

import math
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.export.failures import RouteError, last_cause
from lightning_finetune.export.model.reference import TOLERANCE, Probe, Reference, difference, gaps, peak
from lightning_finetune.export.routes import runtime
from lightning_finetune.export.routes.workbench import Workbench

_REPEATED_UP_TO_ELEMENTS = 256
_PATIENCE_SECONDS, _SECONDS_BETWEEN_LOOKS = 300.0, 0.2
# A new interpreter, not multiprocessing, which would run the user's script again or fork its threads.
_START = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"
_LARGEST_ON_GIVEN, _LARGEST_ON_DERIVED = 10 * TOLERANCE, 100 * TOLERANCE
_SHARE_OF_PEAK = 0.01
_TIMES_THE_MODELS = 10
# In any one answer, some elements round well by luck.
_MOST_ROUNDINGS = 16


class Comparison:
    """Compares a file with its model in this process, and loosely: enough to tell early that a route cannot work."""

    tolerance = 100 * TOLERANCE
    calls = 1

    def __init__(self) -> None:
        self._server, self._is_busy = runtime.Server(), False

    def verify(self, path: Path, probes: Sequence[Probe], bench: Workbench) -> float:
        """The largest difference over the probes. Raises RouteError at the first one that the file gets wrong."""
        reference = bench.reference
        seconds = _PATIENCE_SECONDS + 50 * reference.slowest_call
        try:
            setup = {"threads": torch.get_num_threads(), "packages": bench.needed_packages}
            reply = self._ask({"path": str(path.absolute()), **setup}, seconds)
            if "error" in reply:
                raise RouteError(f"the file does not load: {last_cause(reply['error'])}")
            peaks = [max(map(peak, each)) for each in zip(*(probe.expected for probe in probes), strict=False)]
            largest = 0.0
            for probe in probes:
                is_small = sum(tensor.numel() for tensor in probe.inputs) <= _REPEATED_UP_TO_ELEMENTS
                is_repeated = bench.format.is_optimized_in_use and (is_small or probe is probes[0])
                for _ in range(self.calls if is_repeated else 1):
                    largest = max(largest, self._compare(probe, reference, peaks, seconds))
            for probe in bench.probes.out_of_bounds:
                if "error" not in self._ask({"inputs": list(probe.inputs)}, seconds):
                    raise RouteError(f"the file does not reject {probe.label}, at which it is not right")
            return largest
        finally:
            if not self._is_busy:  # Else a signal has ended the wait for an answer.
                self._ask({"path": None}, seconds)

    def _compare(self, probe: Probe, reference: Reference, peaks: list[float], seconds: float) -> float:
        place = f"on {probe.label} ({reference.signature.describe(probe.inputs)})"
        reply = self._ask({"inputs": [tensor.clone() for tensor in probe.inputs]}, seconds)
        if "error" in reply:
            raise RouteError(f"the file fails {place}: {last_cause(reply['error'])}", probe, is_rejection=True)
        outputs = _where_finite(reply["outputs"], probe.expected) if probe.has_missing_values else reply["outputs"]
        gap, words = difference(outputs, probe.expected, peaks)
        if gap <= self.tolerance or (gap < math.inf and is_rounding(outputs, probe, reference, peaks, self.tolerance)):
            return gap
        raise RouteError(f"the file {words} {place}", probe)

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        return self._server.answer(request)


def _where_finite(outputs: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    if [(each.dtype, each.shape) for each in outputs] != [(each.dtype, each.shape) for each in expected]:
        return outputs
    return [got.where(wanted.isfinite(), wanted) for got, wanted in zip(outputs, expected, strict=True)]


class Verifier(Comparison, AbstractContextManager["Verifier"]):
    """Owns the other process. It starts at once, so that it imports torch while the model is being captured."""

    tolerance = TOLERANCE
    calls = 3  # TorchScript profiles a graph on the first call and optimizes it on the second.

    def __init__(self) -> None:
        self._start()

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-c", _START, runtime.__file__, *map(str, sys.path)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._is_busy, self._deadline, self._stopped = False, math.inf, threading.Event()
        threading.Thread(target=self._kill_when_late, args=(self._process, self._stopped), daemon=True).start()

    def _kill_when_late(self, process: Any, stopped: threading.Event) -> None:
        while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
            if time.monotonic() > self._deadline:
                process.kill()

    def _stop(self) -> None:
        self._stopped.set()
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                stream.close()

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        self._is_busy, self._deadline = True, time.monotonic() + seconds
        with suppress(OSError):
            runtime.send(self._process.stdin, request)
            if (reply := runtime.receive(self._process.stdout)) is not None:
                self._is_busy, self._deadline = False, math.inf
                return reply
        timed_out = time.monotonic() > self._deadline
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._stop()
        self._start()
        if timed_out:
            return {"error": f"no answer in {seconds:.0f} s"}
        return {"error": f"its process died with status {status} {last_words}".strip()}


def is_rounding(
    outputs: Sequence[Tensor], probe: Probe, reference: Reference, peaks: Sequence[float], tolerance: float
) -> bool:
    """Whether the model's own rounding explains each element that is beyond the tolerance. The shapes must agree."""
    errors = {}
    for index, (got, wanted) in enumerate(zip(outputs, probe.expected, strict=True)):
        gap = torch.cat(list(gaps(got, wanted, peaks[index]))).view(wanted.shape)
        if not (gap > tolerance).any():
            continue
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return False
        error = errors[index] = (got - wanted).abs().where(gap > tolerance, 0)
        # Our own inputs can blow an output up, and its small elements then carry the rounding of its large ones.
        is_slight = (gap <= _LARGEST_ON_DERIVED) | (error <= _SHARE_OF_PEAK * peak(wanted))
        if not (is_slight if probe.derived else gap <= max(tolerance, _LARGEST_ON_GIVEN)).all():
            return False
    for answer in _rounded_otherwise(probe, reference):
        for index, error in errors.items():
            error[error <= _TIMES_THE_MODELS * (answer[index] - probe.expected[index]).abs()] = 0
        if not any(error.any() for error in errors.values()):
            return True
    return False


def _rounded_otherwise(probe: Probe, reference: Reference) -> Iterator[list[Tensor]]:
    """The model's answers in double precision, and with the last bit of its inputs and weights changed."""
    random = torch.Generator().manual_seed(0)

    def nudged(tensor: Tensor) -> Tensor:
        step = torch.randint(-1, 2, tensor.shape, generator=random, dtype=tensor.dtype) * torch.finfo(tensor.dtype).eps
        return tensor.where(tensor == tensor.round(), tensor + tensor * step)  # A whole number may be a mask or an id.

    for attempt in range(_MOST_ROUNDINGS):
        model, answer = reference.copies.fresh(), []
        with suppress(Exception):  # An answer that cannot be had excuses nothing.
            for weight in model.parameters() if attempt else ():
                weight.data = nudged(weight.data) if weight.is_floating_point() else weight.data
            change = nudged if attempt else Tensor.double
            inputs = tuple(change(each) if each.is_floating_point() else each for each in probe.inputs)
            answer = reference.tensors(model if attempt else model.double(), inputs)
        if [each.shape for each in answer] == [each.shape for each in probe.expected]:
            yield answer
