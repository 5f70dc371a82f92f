"""What the checks find, and whether that stops the run."""

import difflib
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lightning_finetune.errors import ConfigError, FineTuneError, FineTuneWarning, GradientError
from lightning_finetune.introspect.sites import Line, frames, line_to_show, project_lines

# The names of what is found with no class in `checks/`.
NO_GRADIENT, STALE_TENSOR, NOT_IN_OPTIMIZER = "no-gradient", "stale-tensor", "not-in-optimizer"
NOTHING_CHECKED = "nothing-checked"

OnFault = Literal["raise", "warn"]


class Fault(NamedTuple):
    """What a check has to say."""

    check: str
    message: str
    line: Line | None = None
    """None for the user's line that is running."""
    is_proven: bool = True
    """If not, a sound program may do this on purpose."""

    @property
    def text(self) -> str:
        return f"{self.message} [{self.check}]"


@dataclass(frozen=True)
class Finding:
    check: str
    message: str
    file: str | None
    line: int | None
    is_proven: bool


class Reporter:
    """Lists each fault once. A proven one stops the run unless `only_warns`, and any other is a warning."""

    def __init__(self, skip: Collection[str] = (), *, only_warns: bool = False) -> None:
        self.skip, self.only_warns = set(skip), only_warns
        self.findings: list[Finding] = []
        self._listed: set[str] = set()

    def report(self, fault: Fault | None, error: type[FineTuneError] = GradientError, *, quietly: bool = False) -> None:
        """`quietly` leaves the warning to another process."""
        if text := self.weigh(fault, quietly=quietly):
            raise error(text)

    def weigh(self, fault: Fault | None, *, quietly: bool = False) -> str | None:
        """`report`, but it returns the error's text, for a caller that must first tell the other processes."""
        if fault is None or fault.check in self.skip:
            return None
        is_new = self.note(fault)
        if fault.is_proven and not self.only_warns:
            return fault.text
        if is_new and not quietly:
            warnings.warn(fault.text, FineTuneWarning, stacklevel=2)
        return None

    def note(self, fault: Fault) -> bool:
        """Only list it, and say whether it is new."""
        if fault.text in self._listed:
            return False
        self._listed.add(fault.text)
        line = fault.line or line_to_show(project_lines(frames()))
        file, number = (line.file, line.number) if line else (None, None)
        self.findings.append(Finding(fault.check, fault.text, file, number, fault.is_proven))
        return True


def texts_of(value: Any, setting: str, example: str) -> tuple[str, ...]:
    """One text or several."""
    texts = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{setting} takes {example}, not {value!r:.80}.")
    return texts


def require_known(skip: Collection[str], names: Collection[str]) -> None:
    for name in skip:
        if name not in names:
            near = "".join(f" Did you mean '{each}'?" for each in difflib.get_close_matches(name, names, n=1))
            raise ConfigError(f"skip: no check is called '{name}'.{near}\nThe checks: {', '.join(sorted(names))}.")
