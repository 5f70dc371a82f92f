"""The jobs of a sweep side by side: a table for the terminal, and sweep.html."""

import json
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from lightning_finetune.markup import Markup, curves, table, tag
from lightning_finetune.report.figures import aligned
from lightning_finetune.report.page import write_page
from lightning_finetune.tasks.scores import Scores
from lightning_finetune.wording import figure

Record = TypeVar("Record")

_MOST_CURVES = 6
_RANKED_BY = "Jobs are ranked on their validation rows, so that the test scores stay unbiased."
_SPLITS_DIFFER = (
    "The jobs were not validated on the same rows, so part of each gap is chance. data.split_seed=0 keeps one split."
)


class JobSummary(NamedTuple):
    """What a sweep compares. `score` names the main one, and `split` is a digest of the validation rows."""

    score: str
    title: str
    higher_is_better: bool
    validation: Scores
    test: Scores
    split: str
    losses: Sequence[tuple[float, float]]
    curve: Sequence[tuple[float, float]]
    steps: int
    rows_per_second: float
    warnings: int
    report: str


class SweepJob(NamedTuple):
    number: int
    overrides: list[str]
    sweep_folder: str
    status: int = 0
    message: str = ""
    # A dry run and a failed one have none.
    summary: JobSummary | None = None

    def score(self, split: str = "validation") -> float | None:
        return getattr(self.summary, split).get(self.summary.score) if self.summary else None

    def settings(self) -> dict[str, str]:
        pairs = (override.partition("=") for override in self.overrides)
        return {key.lstrip("+"): value.strip("'\"") for key, _, value in pairs}


def with_summary(kind: Callable[..., Record], path: Path) -> Record:
    """Read a named tuple that ends in a summary, as another process wrote it."""
    *fields, summary = json.loads(path.read_bytes())
    return kind(*fields, summary and JobSummary(*summary))


def ranked(jobs: Sequence[SweepJob]) -> list[list[SweepJob]]:
    """A list for each main score that occurs, best first. A tie goes to the lower loss, as it does within a run."""

    def badness(job: SweepJob) -> tuple[bool, float, float]:
        assert job.summary is not None
        sign = -1 if job.summary.higher_is_better else 1
        return job.score() is None, sign * (job.score() or 0), job.summary.validation.get("loss") or 0

    groups: dict[str, list[SweepJob]] = {}
    for job in jobs:
        if job.summary:
            groups.setdefault(job.summary.score, []).append(job)
    return [sorted(group, key=badness) for group in groups.values()]


def comparison_lines(jobs: Sequence[SweepJob]) -> str:
    keys, parts = _varied_keys(jobs), []
    for group in ranked(jobs):
        parts.append(aligned(_ranking(group, keys), text_columns=2 + len(keys)))
        if means := _means_over_seeds(group, keys):
            parts.append(aligned(means, text_columns=len(keys) - 1))
        parts += [_SPLITS_DIFFER] if _splits_differ(group) else []
    failed = [job for job in jobs if job.status]
    lines = [f"{len(jobs) - len(failed)} of {len(jobs)} jobs ended well."]
    for job in failed:
        cause = job.message.partition("\n")[0] or f"Its exit status is {job.status}."
        lines.append(f"Failed: {_name(job, keys)}. {cause}")
    return "\n" + "\n\n".join([*parts, "\n".join(lines)])


def write_comparison(path: Path, jobs: Sequence[SweepJob]) -> None:
    keys = _varied_keys(jobs)
    sections = {f"Ranked by {_title(group)}": _section(group, keys, path.parent) for group in ranked(jobs)}
    sections["Failed jobs"] = [
        tag("p", f"{_name(job, keys)}\n{job.message}", class_="warning") for job in jobs if job.status
    ]
    shared = [[key, value] for key, value in jobs[0].settings().items() if key not in keys]
    sections["Overrides of every job"] = [table(["key", "value"], shared, text_columns=2)]
    write_page(path, f"A sweep over {', '.join(keys)}" if keys else "A sweep", sections)


def _section(group: list[SweepJob], keys: list[str], folder: Path) -> list[Markup]:
    header, *rows = _ranking(group, keys)
    lines: list[list[object]] = []
    for job, row in zip(group, rows, strict=True):
        facts = job.summary
        assert facts is not None
        address = quote(os.fsencode(Path(os.path.relpath(facts.report, folder)).as_posix()))
        more = [f"{facts.steps:,}", f"{facts.rows_per_second:,.1f}", facts.warnings]
        lines.append([row[0], tag("a", row[1], href=address), *row[2:], *more])
    whole = table([*header, "steps", "rows per second", "warnings"], lines, text_columns=2 + len(keys))
    parts = [tag("div", whole, class_="scores"), tag("p", _RANKED_BY, class_="note")]
    if _splits_differ(group):
        parts.append(tag("p", _SPLITS_DIFFER, class_="warning"))
    if means := _means_over_seeds(group, keys):
        parts += [tag("h3", "Mean and standard deviation"), table(means[0], means[1:], text_columns=len(keys) - 1)]
    best = {_name(job, keys): job.summary for job in group[:_MOST_CURVES] if job.summary}
    charts = (
        curves("Loss in training", {name: summary.losses for name, summary in best.items()}),
        curves(f"Validation {_title(group)}", {name: summary.curve for name, summary in best.items()}),
    )
    return [*parts, tag("h3", f"The best {len(best)}"), tag("div", *charts, class_="charts")]


def _ranking(group: list[SweepJob], keys: list[str]) -> list[list[str]]:
    rows = [["rank", "job", *keys, f"validation {_title(group)}", f"test {_title(group)}"]]
    for rank, job in enumerate(group, 1):
        place = "" if job.score() is None else str(rank)
        rows.append([place, str(job.number), *_values(job, keys), figure(job.score()), figure(job.score("test"))])
    return rows


def _means_over_seeds(group: list[SweepJob], keys: list[str]) -> list[list[str]]:
    if "seed" not in keys:
        return []
    others = [key for key in keys if key != "seed"]
    alike: dict[tuple[str, ...], list[SweepJob]] = {}
    for job in group:
        alike.setdefault(tuple(_values(job, others)), []).append(job)
    rows = [
        [*values, str(len(jobs)), *(_spread([job.score(split) for job in jobs]) for split in ("validation", "test"))]
        for values, jobs in alike.items()
    ]
    return [[*others, "seeds", f"validation {_title(group)}", f"test {_title(group)}"], *rows]


def _spread(scores: list[float | None]) -> str:
    known = [score for score in scores if score is not None]
    if len(known) < 2:
        return figure(known[0] if known else None)
    return f"{figure(statistics.mean(known))} +/- {figure(statistics.stdev(known))}"


def _varied_keys(jobs: Sequence[SweepJob]) -> list[str]:
    settings = [job.settings() for job in jobs]
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def _values(job: SweepJob, keys: list[str]) -> list[str]:
    return [job.settings().get(key, "") for key in keys]


def _name(job: SweepJob, keys: list[str]) -> str:
    return ", ".join([f"job {job.number}", *map("=".join, zip(keys, _values(job, keys), strict=True))])


def _title(group: list[SweepJob]) -> str:
    return next(job.summary.title for job in group if job.summary)


def _splits_differ(group: list[SweepJob]) -> bool:
    return len({job.summary.split for job in group if job.summary}) > 1
