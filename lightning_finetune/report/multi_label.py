"""The sections for several labels per row."""

from typing import Any

import numpy as np

from lightning_finetune.tasks import MultiLabel
from lightning_finetune.tasks.multi_label import UNJUDGED
from lightning_finetune.tasks.sections import Sections, Tested, counts_by_split, mistakes, note, per_label


def multi_label_sections(task: MultiLabel, tested: Tested) -> Sections:
    has_label, is_judged = tested.targets == 1, tested.targets != UNJUDGED
    decisions = task.decisions(tested.estimates) & is_judged
    is_wrong = (decisions != has_label).any(1)
    order = np.argsort(-(np.abs(tested.estimates - has_label) * is_judged).sum(1), kind="stable")
    columns = counts_by_split("rows", tested, task.counts)
    columns["threshold"] = [f"{threshold:.2f}" for threshold in task.thresholds]
    remark = (
        "A row gets each label whose probability reaches its threshold. "
        f"In {1 - is_wrong.mean():.1%} of the test rows, all labels are right."
    )
    if not is_judged.all():
        remark += f" {np.sum(~is_judged):,} cells that nobody has judged are left out."

    def cells(at: int) -> list[Any]:
        names = (", ".join(task.names_in(each[at])) or "(none)" for each in (has_label, decisions))
        return [tested.shown(at), *names]

    return {
        "Per label": [
            *per_label("label", task.labels, task.tally(tested.targets, tested.estimates), columns),
            note(remark),
        ],
        "Most confident mistakes": mistakes(["row", "labels", "predicted"], order[is_wrong[order]], cells),
    }
