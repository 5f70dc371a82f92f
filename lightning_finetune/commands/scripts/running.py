"""One run of a script, from its first line to the point where it is ended."""

import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from lightning_finetune.audit.findings import Finding
from lightning_finetune.commands.scripts.files import FileGuard
from lightning_finetune.commands.scripts.processes import Processes
from lightning_finetune.commands.scripts.training import Training

# More than anybody accumulates. A script that never steps its optimizer has to end too.
_MOST_PASSES_IN_A_STEP = 512


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    steps: int
    ending: str
    """How the script came to its end, where that was not after the steps that were asked for."""
    has_failed: bool

    @property
    def status(self) -> int:
        return 2 if self.has_failed else 1 if self.findings else 0


class Ended(BaseException):
    """Leaves the script, where `at_end` has not left the process."""


def check_script(
    script: Path,
    arguments: Sequence[str] = (),
    *,
    steps: int,
    skip: Collection[str] = (),
    at_end: Callable[[Outcome], None] = lambda _: None,
) -> Outcome:
    """Run the script in this process, with the checks on its first steps.

    `at_end` is called where the script stands, before any of its handlers. Its workers are gone by then.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return _Run(Path(scratch).resolve(), steps, skip, at_end).of(script, arguments)


class _Run:
    def __init__(self, scratch: Path, steps: int, skip: Collection[str], at_end: Callable[[Outcome], None]) -> None:
        self._steps, self._at_end = steps, at_end
        self._training = Training(skip, self._after_progress)
        self._files = FileGuard(scratch, self._before_loss)
        self._processes = Processes(scratch, self._refuse)
        self._streams = sys.stdout, sys.stderr
        self._callers = {(frame.filename, frame.lineno) for frame in traceback.extract_stack()}
        self._ending = threading.RLock()
        self._outcome: Outcome | None = None

    def of(self, script: Path, arguments: Sequence[str]) -> Outcome:
        leave = os._exit

        def leaving(status: int) -> NoReturn:
            if self._processes.workers.is_in_worker or self._outcome:
                leave(status)
            self._after_exit(status)

        with (
            suppress(Ended),
            self._training.following(),
            self._files.guarding(),
            self._processes.guarding(),
            patch.object(os, "_exit", leaving),
            _as_main(script, arguments) as names,
        ):
            try:
                exec(compile(script.read_bytes(), names["__file__"], "exec", dont_inherit=True), names)
            except SystemExit as request:
                self._after_exit(request.code)
            except BaseException as error:
                self._after_error(error)
            self._after_exit(0)
        assert self._outcome is not None
        return self._outcome

    def _after_progress(self) -> None:
        if self._processes.workers.is_in_worker:
            return
        if self._training.steps:
            self._files.after_step()
        if self._training.steps >= self._steps:
            self._end("")
        if self._training.passes_since_update >= max(_MOST_PASSES_IN_A_STEP, self._steps):
            self._end(f"The script was ended after {self._training.passes_since_update} backward passes with no step.")

    def _before_loss(self, action: str) -> NoReturn:
        if self._processes.workers.is_in_worker:
            self._processes.workers.before_loss(action)
        advice = "" if self._training.steps else " Give it another folder, or move that out of its way."
        self._end(f"The script was ended before it could {action}.{advice}")

    def _refuse(self, reason: str) -> NoReturn:
        if self._processes.workers.is_in_worker:
            self._processes.workers.refuse(reason)
        self._end(reason, has_failed=True)

    def _after_exit(self, status: object) -> NoReturn:
        if self._processes.workers.is_in_worker:  # One of `os.fork`, which has run the script to its end.
            os._exit(int(bool(status)))
        if status:
            self._end(f"The script failed, and exited with: {status}", has_failed=True)
        self._end("The script came to its own end.")

    def _after_error(self, error: BaseException) -> NoReturn:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        if self._outcome is None:
            self._training.explain(error)
            self._training.end(has_failed=True)
        # A proven fault would have stopped any other watched run before it came to this.
        if any(finding.is_proven for finding in self._training.findings):
            self._end("The script then raised " + "".join(traceback.format_exception_only(error)).strip())
        lines = traceback.format_exception(type(error), error, own_frames)
        self._end(f"{''.join(lines)}The script failed.", has_failed=True)

    def _end(self, ending: str, *, has_failed: bool = False) -> NoReturn:
        with self._ending, self._files.lifted():
            if self._outcome is None:
                self._training.end(has_failed=has_failed)
                findings, steps = list(map(self._placed, self._training.findings)), self._training.steps
                self._outcome = Outcome(findings, steps, ending, has_failed or not (steps or findings))
                self._processes.kill()
                self._files.clear()
                for stream in (sys.stdout, sys.stderr):  # The script may have put its own there.
                    with suppress(Exception):
                        stream.flush()
                sys.stdout, sys.stderr = self._streams
                self._at_end(self._outcome)
        raise Ended

    def _placed(self, finding: Finding) -> Finding:
        """What is found after the script's last line would else get a line of the program that started this one."""
        return replace(finding, file=None, line=None) if (finding.file, finding.line) in self._callers else finding


@contextmanager
def _as_main(script: Path, arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    """What `python SCRIPT` sets up. `runpy` would leave `__file__` relative, and the script's folder off the path."""
    module, earlier = ModuleType("__main__"), sys.modules["__main__"]
    module.__file__ = str(script.absolute())
    # Bytecode would be written beside the script.
    with patch.multiple(
        sys,
        argv=[str(script), *arguments],
        path=[str(script.resolve().parent), *sys.path[1:]],
        dont_write_bytecode=True,
    ):
        sys.modules["__main__"] = module
        try:
            yield vars(module)
        finally:
            sys.modules["__main__"] = earlier
