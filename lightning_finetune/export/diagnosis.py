"""Turns failed routes into one error that gives the input, the line and the fix."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_finetune.errors import ExportError
from lightning_finetune.torchscript.reads import VALUES, Read, is_users

_LONGEST_CAUSE = 240
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


class RouteError(Exception):
    """One route gave no file that can be trusted. It may know the probe that shows it, or the line at fault."""

    def __init__(self, reason: str, probe: Any = None, read: Read | None = None) -> None:
        super().__init__(reason)
        self.probe = probe
        self.read = read


def last_cause(message: str) -> str:
    """The line of an error's text that says what happened. TorchScript puts it after a traceback."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", re.split(r"\n(?:RuntimeError|builtins\.\w+): ", message)[-1]).splitlines()
    return next((line.strip().rstrip(":") for line in lines if line.strip()), "")[:_LONGEST_CAUSE]


def summarize(error: BaseException) -> str:
    """An error's root cause on one line, with the user's own line if the traceback or the text names one."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    places = [(frame.f_code.co_filename, str(line)) for frame, line in reversed(frames)]
    places = [place for place in places if not place[0].startswith(_NOT_THE_USERS)]
    places = places or re.findall(r'File "([^"<]+)", line (\d+)', str(error))
    where = f" ({Path(places[0][0]).name}:{places[0][1]})" if places else ""
    return f"{type(error).__name__}: {last_cause(str(error))}{where}"


def first_changed_read(traced: Sequence[Read], failed: Sequence[Read]) -> Read | None:
    """The first of the user's reads that gives another value on the input that failed."""
    return next((read for read, other in zip(traced, failed, strict=False) if read != other), None)


def _fix(read: Read) -> str:
    if read.conversion in ("numpy", "__array__"):
        return "A file cannot hold NumPy code. Compute this with torch."
    if read.conversion in ("__bool__", "__contains__", "equal", "allclose", "is_nonzero"):
        return (
            "The file keeps only one side of this branch. Use torch.where, or for a .pt file move the branch into a "
            "small module or function that TorchScript can compile."
        )
    kind = "values" if read.depends_on == VALUES else "size"
    return (
        f"This turns a tensor's {kind} into Python, where the file keeps the example's for ever. Use tensor "
        "operations, or for a .pt file move the code into a small module or function that TorchScript can compile."
    )


def export_error(model_name: str, path: Path, failures: Mapping[str, RouteError], read: Read | None) -> ExportError:
    """The error for an export in which every route failed. `read` is the line to blame, if one is known."""
    lines = [f"{model_name} cannot be exported to {path.name}: no route gives a file that computes what it does."]
    for reason in dict.fromkeys(map(str, failures.values())):
        lines.append(f"  {'; '.join(route for route in failures if str(failures[route]) == reason)}: {reason}")
    if read is not None:
        lines += [f"{read.file}:{read.line}: {linecache.getline(read.file, read.line).strip()}", _fix(read)]
    elif path.suffix == ".pt":
        lines.append("Write forward with tensor operations alone, or in the part of Python that TorchScript compiles.")
    else:
        lines.append("Write forward with tensor operations alone, or export to .pt, which can hold branches and loops.")
    return ExportError("\n".join([*lines, "Nothing was written, and the model is unchanged."]))
