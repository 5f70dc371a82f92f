"""The sections for tagged words."""

from collections import Counter
from typing import Any

import numpy as np

from lightning_finetune.markup import table
from lightning_finetune.reading.spans import Span
from lightning_finetune.tasks import Tagging
from lightning_finetune.tasks.sections import Sections, Tested, counts_by_split, mistakes, note, per_label

_MOST_SPANS_SHOWN = 8


def tagging_sections(task: Tagging, tested: Tested) -> Sections:
    true = [set(task.spans(target)) for target in tested.targets]
    found = [set(task.spans(estimate.argmax(1))) for estimate in tested.estimates]
    faults = np.array([len(wanted ^ given) for wanted, given in zip(true, found, strict=True)])
    order = np.argsort(-faults, kind="stable")
    counts = counts_by_split("spans", tested, lambda targets: task.span_counts(targets).sum(0))

    def worded(at: int, spans: set[Span]) -> str:
        row, some = tested.understood(at), sorted(spans, key=lambda span: span.start)[:_MOST_SPANS_SHOWN]
        return "; ".join(
            f"{row.text[row.starts[start] : row.ends[end - 1]]:.80} ({label})" for label, start, end in some
        )

    def cells(at: int) -> list[Any]:
        return [tested.shown(at), worded(at, true[at] - found[at]), worded(at, found[at] - true[at])]

    return {
        "Per kind of span": [
            *per_label("kind", task.kinds, task.tally(tested.targets, tested.estimates), counts),
            note("A span is right if its kind and both its ends are."),
        ],
        "What became of the true spans": [table(["", "spans"], _fates(true, found))],
        "Rows with the most mistakes": mistakes(["row", "missed", "wrongly found"], order[faults[order] > 0], cells),
    }


def _fates(true: list[set[Span]], found: list[set[Span]]) -> list[list[str]]:
    fates = Counter(_fate(span, given) for wanted, given in zip(true, found, strict=True) for span in wanted)
    return [[fate, f"{count:,}"] for fate, count in fates.most_common()]


def _fate(span: Span, found: set[Span]) -> str:
    if span in found:
        return "found"
    if any((other.start, other.end) == (span.start, span.end) for other in found):
        return "found, as another kind"
    if any(other.start < span.end and span.start < other.end for other in found):
        return "found, with other ends"
    return "missed"
