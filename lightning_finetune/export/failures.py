"""Why a route failed: the input, the line and the fix."""

import re
from dataclasses import dataclass
from typing import Any

from lightning_finetune.export.tracing.dependence import VALUES
from lightning_finetune.export.tracing.reads import Read
from lightning_finetune.introspect.sites import Line, frames, line_to_show, lines_in, project_lines

_LONGEST_CAUSE = 240


@dataclass(eq=False)
class RouteError(Exception):
    """One route gave no file that can be trusted. It may know the probe that shows it, or the read or line at fault."""

    reason: str
    probe: Any = None
    read: Read | None = None
    line: Line | None = None
    is_rejection: bool = False
    """Whether the file raised an error on the probe, and so gave no wrong answer."""

    def __str__(self) -> str:
        return self.reason


Failures = dict[str, RouteError]
"""By the name of the route."""


def last_cause(message: str) -> str:
    """The line of an error's text that says what happened. TorchScript puts it after a traceback."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", re.split(r"\n(?:RuntimeError|builtins\.\w+): ", message)[-1]).splitlines()
    return next((line.strip().rstrip(":") for line in lines if line.strip()), "")[:_LONGEST_CAUSE]


def failure_from(error: BaseException) -> RouteError:
    """An error's root cause on one line, with the place in the model at which it arose."""
    while error.__cause__ is not None:
        error = error.__cause__
    in_model = [line for line in project_lines(frames(error)) if line.package not in ("onnxscript", "onnx_ir")]
    line = line_to_show(in_model) or line_to_show(lines_in(str(error))[::-1])
    return RouteError(f"{type(error).__name__}: {last_cause(str(error))}{f' ({line})' if line else ''}", line=line)


def _fix(read: Read) -> str:
    if read.conversion in ("numpy", "__array__"):
        return "A file cannot hold NumPy code. Compute this with torch."
    if read.is_branch:
        return (
            "The file keeps only one side of this branch. Use torch.where, or for a .pt file move the branch into a "
            "small module or function that TorchScript can compile."
        )
    kind = "values" if read.depends_on == VALUES else "size"
    return (
        f"This turns a tensor's {kind} into Python, where the file keeps the example's for ever. Use tensor "
        "operations, or for a .pt file move the code into a small module or function that TorchScript can compile."
    )


def quoted(read: Read) -> list[str]:
    """A read's line, after the user's line that led to it."""
    return [line.quoted() for line in dict.fromkeys([read.caller, read.line]) if line and not line.is_ours]


def lines_at_fault(failures: Failures) -> list[Line]:
    # That the compiler stops at some line of Python is usual, and seldom why all else fails.
    return [failure.line for route, failure in failures.items() if failure.line and not route.startswith("script")]


def explained(failures: Failures, read: Read | None, advice: str) -> list[str]:
    """Why each route failed, where, and the fix: that of `read`, if one is to blame, and else the format's `advice`."""
    lines = []
    for reason in dict.fromkeys(map(str, failures.values())):
        lines.append(f"  {'; '.join(route for route in failures if str(failures[route]) == reason)}: {reason}")
    if read is not None:
        return [*lines, *quoted(read), _fix(read)]
    return [*lines, *(line.quoted() for line in lines_at_fault(failures)[:1]), advice]
