"""Compares a written file with its model, in another process: a file can be wrong only once reloaded, or crash."""

import math
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.export import worker
from lightning_finetune.export.diagnosis import RouteError, last_cause
from lightning_finetune.export.job import Job
from lightning_finetune.export.reference import TOLERANCE, Probe, Reference, difference, peak
from lightning_finetune.export.rounding import is_rounding

# TorchScript profiles a graph on the first call and optimizes it on the second.
_CALLS = 3
_REPEATED_UP_TO_ELEMENTS = 256
_PATIENCE_SECONDS = 300.0
# A new interpreter, not multiprocessing, which would run the user's script again or fork its threads.
_START = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


class Comparison:
    """Compares a file with its model in this process, and loosely: enough to tell early that a route cannot work."""

    tolerance = 100 * TOLERANCE
    calls = 1

    def __init__(self) -> None:
        self._server = worker.Server()

    def verify(self, path: Path, probes: Sequence[Probe], job: Job) -> float:
        """The largest difference over the probes. Raises RouteError at the first one that the file gets wrong."""
        reference = job.reference
        seconds = _PATIENCE_SECONDS + 50 * reference.slowest_call
        try:
            loading = {
                "path": str(path.absolute()),
                "threads": torch.get_num_threads(),
                "packages": job.needed_packages,
            }
            reply = self._ask(loading, seconds)
            if "error" in reply:
                raise RouteError(f"the file does not load: {last_cause(reply['error'])}")
            peaks = [max(map(peak, each)) for each in zip(*(probe.expected for probe in probes), strict=False)]
            largest = 0.0
            for probe in probes:
                is_small = sum(tensor.numel() for tensor in probe.inputs) <= _REPEATED_UP_TO_ELEMENTS
                is_repeated = path.suffix == ".pt" and (is_small or probe is probes[0])
                for _ in range(self.calls if is_repeated else 1):
                    largest = max(largest, self._compare(probe, reference, peaks, seconds))
            for probe in job.probes.out_of_bounds:
                if "error" not in self._ask({"inputs": list(probe.inputs)}, seconds):
                    raise RouteError(f"the file does not reject {probe.label}, at which it is not right")
            return largest
        finally:
            self._unload()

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

    def _unload(self) -> None:
        self._server.answer({"path": None})


def _where_finite(outputs: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    if [(each.dtype, each.shape) for each in outputs] != [(each.dtype, each.shape) for each in expected]:
        return outputs
    return [got.where(wanted.isfinite(), wanted) for got, wanted in zip(outputs, expected, strict=True)]


class Verifier(Comparison):
    """Owns the other process. It starts at once, so that it imports torch while the model is being captured."""

    tolerance = TOLERANCE
    calls = _CALLS

    def __init__(self) -> None:
        self._start()

    def __enter__(self) -> "Verifier":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-c", _START, worker.__file__, *map(str, sys.path)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._is_busy = False

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                stream.close()

    def _unload(self) -> None:
        if not self._is_busy:  # Else a signal has ended the wait for an answer.
            self._ask({"path": None}, _PATIENCE_SECONDS)

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        watchdog = threading.Timer(seconds, self._process.kill)
        watchdog.daemon = self._is_busy = True
        watchdog.start()
        try:
            with suppress(OSError):
                worker.send(self._process.stdin, request)
                if (reply := worker.receive(self._process.stdout)) is not None:
                    self._is_busy = False
                    return reply
        finally:
            timed_out = watchdog.finished.is_set()
            watchdog.cancel()
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._stop()
        self._start()
        if timed_out:
            return {"error": f"no answer in {seconds:.0f} s"}
        return {"error": f"its process died with status {status} {last_words}".strip()}
