"""What a run or an evaluation found, and result.json, which has the same names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.own_files import IsEarlier, is_ours, stored_json, write_text
from lightning_finetune.tasks.scores import Scores
from lightning_finetune.wording import cut_before_rows

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Failed:
    error: str


@dataclass(frozen=True)
class _File:
    """An exported file. The run's last check adds its scores, its size and its time."""

    route: str
    _: KW_ONLY
    test: Scores | None = None
    bytes: int | None = None
    milliseconds_per_row: float | None = None


@dataclass(frozen=True)
class Verified(_File):
    max_difference: float
    varied: Sequence[str]
    not_varied: Sequence[str]


@dataclass(frozen=True)
class Judged(_File):
    """A file that cannot equal the model. `agreement` is the share of test rows on which their answers do."""

    judged: Mapping[str, Any]
    agreement: float


Written = Verified | Judged
ExportEntry = Written | Failed


@dataclass(frozen=True)
class TrainingFacts:
    steps: int
    best_step: int | None
    weights: str
    stopped_early: bool
    skipped_steps: int
    repaired: Sequence[str]
    precision: str


@dataclass(frozen=True)
class Scoring:
    """How the test scores were got."""

    method: Literal["held_out", "cross_validation"]
    rows: int
    # Into how many parts the rows were cut, and how many of those were scored. Both are 0 for held-out rows.
    folds: int
    folds_run: int
    # The rows on which the probabilities were calibrated.
    calibrated_on: int


@dataclass(frozen=True)
class Comparison:
    """With the best baseline, on the same rows. A `lead` in the headline score up to `margin` could be chance."""

    outcome: str
    baseline: str
    rows: int
    # None for a model with no score.
    lead: float | None
    # None where the two differ on too few rows.
    margin: float | None


@dataclass(frozen=True)
class Result:
    # The DataModule's own summary, so its keys differ.
    data: Mapping[str, Any]
    test: Scores
    intervals: Mapping[str, Sequence[float] | None]
    baselines: Mapping[str, Scores]
    warnings: Sequence[str]

    def as_stored(self) -> dict[str, Any]:
        """It quotes no row. The terminal and the report have the messages whole."""
        stored = {key: value for key, value in vars(self).items() if value is not None}
        return {"format_version": FORMAT_VERSION, **stored, "warnings": list(map(cut_before_rows, self.warnings))}


@dataclass(frozen=True)
class RunResult(Result):
    validation: Scores
    scoring: Scoring
    training: TrainingFacts
    speed: Mapping[str, float]
    export: Mapping[str, ExportEntry]
    # With no credentials, and so only to be shown.
    config: Mapping[str, Any]
    verdict: Comparison | None = field(default=None, kw_only=True)
    advice: Sequence[str] = field(default=(), kw_only=True)

    def as_stored(self) -> dict[str, Any]:
        export = {
            name: {"error": cut_before_rows(entry.error)} if isinstance(entry, Failed) else vars(entry)
            for name, entry in self.export.items()
        }
        return super().as_stored() | {
            "scoring": vars(self.scoring),
            "training": vars(self.training),
            "export": export,
            "verdict": self.verdict and vars(self.verdict),
        }


@dataclass(frozen=True)
class EvaluationResult(Result):
    model: Mapping[str, Any]
    # Only where the model has trained on some of the rows.
    test_on_new_rows: Scores | None


def write_result(path: Path, stored: Mapping[str, Any], is_earlier: IsEarlier = is_ours) -> None:
    write_text(path, json.dumps(stored, indent=2) + "\n", is_earlier)


def read_exports(path: Path) -> dict[str, Written]:
    """The files that the result.json of any release names. The first had no scores, sizes or times for them."""
    try:
        return {
            name: (Judged if "judged" in entry else Verified)(**entry)
            for name, entry in stored_json(path).get("export", {}).items()
            if name in FILE_OF_FORMAT and "error" not in entry
        }
    except (TypeError, AttributeError):  # It has been edited.
        return {}
