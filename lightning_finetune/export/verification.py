"""Compares a written file with its model, in another process: a file can be wrong only once reloaded, or crash."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_finetune.export import worker
from lightning_finetune.export.diagnosis import RouteError, last_cause
from lightning_finetune.export.reference import TOLERANCE, Probe, Reference, difference

# TorchScript profiles a graph on the first call and optimizes it on the second.
_CALLS = 3
_REPEATED_UP_TO_ELEMENTS = 256
_PATIENCE_SECONDS = 300.0
# A new interpreter, not multiprocessing, which would run the user's script again or fork its threads.
_START = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


class Verifier:
    """Owns the other process. It starts at once, so that it imports torch while the model is being captured."""

    def __init__(self) -> None:
        self._start()

    def __enter__(self) -> "Verifier":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def verify(self, path: Path, probes: Sequence[Probe], reference: Reference) -> float:
        """The largest difference over the probes. Raises RouteError at the first one that the file gets wrong."""
        seconds = _PATIENCE_SECONDS + 50 * reference.slowest_call
        reply = self._ask({"path": str(path), "threads": torch.get_num_threads()}, seconds)
        if "error" in reply:
            raise RouteError(f"the file does not load: {last_cause(reply['error'])}")
        largest = 0.0
        for probe in probes:
            place = f"on {probe.label} ({reference.signature.describe(probe.inputs)})"
            is_small = sum(tensor.numel() for tensor in probe.inputs) <= _REPEATED_UP_TO_ELEMENTS
            for _ in range(_CALLS if is_small or probe is probes[0] else 1):
                reply = self._ask({"inputs": list(probe.inputs)}, seconds)
                if "error" in reply:
                    raise RouteError(f"the file fails {place}: {last_cause(reply['error'])}", probe)
                gap, words = difference(reply["outputs"], probe.expected)
                if gap <= TOLERANCE:
                    largest = max(largest, gap)
                elif probe.derived and gap < 100 * TOLERANCE and gap <= 10 * reference.rounding(probe):
                    break  # An extreme input of ours, on which the model's own answer is no more exact.
                else:
                    raise RouteError(f"the file {words} {place}", probe)
        return largest

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-c", _START, worker.__file__, *map(str, sys.path)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                stream.close()

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        watchdog = threading.Timer(seconds, self._process.kill)
        watchdog.start()
        try:
            with suppress(OSError):
                worker.send(self._process.stdin, request)
                if (reply := worker.receive(self._process.stdout)) is not None:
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
