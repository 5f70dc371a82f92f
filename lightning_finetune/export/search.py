"""Tries routes in turn, and keeps the first file that is proven to compute what the model does."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lightning_finetune.errors import ExportError
from lightning_finetune.export import evidence, graph_routes, onnx_routes, torchscript_routes
from lightning_finetune.export.diagnosis import RouteError, line_of, summarize
from lightning_finetune.export.job import Job, NotApplicableError, Route, without_trace_aware
from lightning_finetune.export.quiet import Signals
from lightning_finetune.export.reference import Probe
from lightning_finetune.export.verification import Comparison
from lightning_finetune.own_files import STAGING_PREFIX, atomic_path, stamp
from lightning_finetune.torchscript.dependence import SIZES

ROUTES = {".pt": torchscript_routes.ROUTES, ".onnx": onnx_routes.ROUTES, ".pt2": graph_routes.PT2_ROUTES}
Failures = dict[str, RouteError]


class Written(NamedTuple):
    route: str
    difference: float


@contextmanager
def _discarded_path(path: Path) -> Iterator[Path]:
    """A scratch path on the disk that the file will go to, which shows whether it can be written there."""
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=nearest) as folder:
        yield Path(folder, path.name)


class Search:
    def __init__(self, path: Path, comparison: Comparison, signals: Signals) -> None:
        self._path, self._comparison, self._signals = path, comparison, signals

    def run(self, job: Job, only: str | None = None) -> Written | Failures:
        """Write the file by the first route that holds, or say how each one failed."""
        failures: Failures = {}
        for route in ROUTES[self._path.suffix]:
            try:
                if only in (None, route.name):
                    return self._follow(route, job)
            except NotApplicableError:
                pass
            except RouteError as failure:
                # Its traceback holds the captured model.
                failure.__cause__ = failure.__context__ = None
                failures[route.name] = failure.with_traceback(None)
            except OSError as error:
                raise ExportError(f"{self._path} cannot be written: {error}") from error
            self._signals.check()
        return failures

    def _follow(self, route: Route, job: Job) -> Written:
        captured_on, failures = [job.probes.typical], list[RouteError]()
        while True:
            try:
                with (_discarded_path if job.is_trial else atomic_path)(self._path) as scratch:
                    written = self._attempt(route, job, captured_on, scratch)
                    self._signals.check()
                return written
            except RouteError as failure:
                if failure.is_rejection and job.ease_guards(failure.probe):
                    continue
                failures.append(failure)
                if len(failures) == route.attempts or failure.probe is None or failure.probe in captured_on:
                    raise failures[0] from None
                captured_on.append(failure.probe)

    def _attempt(self, route: Route, job: Job, captured_on: list[Probe], scratch: Path) -> Written:
        job.start_file()
        try:
            baked = route.write(job, captured_on[-1], scratch)
        except (RouteError, NotApplicableError, ExportError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise RouteError(summarize(error), line=line_of(error)) from error
        evidence.require_no_values_in_python(baked)
        stamp(scratch)
        # What failed before is the likeliest to fail again, so it goes first.
        probes = list(dict.fromkeys([*captured_on, *job.probes.all]))
        gap = self._comparison.verify(scratch, probes, job)
        if any(read.depends_on == SIZES for read in without_trace_aware(baked)):
            job.probes.sizes.stretch()
            if further := [probe for probe in job.probes.all if probe not in probes]:
                gap = max(gap, self._comparison.verify(scratch, further, job))
        evidence.require_tested(job, baked)
        evidence.require_limits_met(job, baked, captured_on[-1])
        if not job.is_trial:  # Training will change the outputs.
            evidence.require_telling_outputs(job, baked)
        return Written(route.name, gap)
