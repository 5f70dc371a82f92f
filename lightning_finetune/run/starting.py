"""Before training: the one pass of the frozen encoder over the rows, and the weights that the head starts from."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from lightning_finetune import console
from lightning_finetune.data.baselines import Baseline, Estimates, Rows
from lightning_finetune.data.encoder import Batch, Encoded
from lightning_finetune.data.task import TaskData
from lightning_finetune.models import frozen
from lightning_finetune.models.frozen import FrozenHeads
from lightning_finetune.models.heads import linear_head
from lightning_finetune.run.machine import ranks
from lightning_finetune.tasks.linear_heads import LinearHead
from lightning_finetune.unpadding import is_unpadded

# The baseline's name.
FROZEN = "frozen_encoder"


@dataclass(frozen=True)
class Start:
    """What the frozen pass leaves. Where it was made, every process has `heads`."""

    heads: FrozenHeads | None = None
    # Fits the frozen encoder's baseline to a split.
    baseline: Callable[[Rows], Baseline] | None = None
    # The last layer as it came, where that has learned something.
    kept: LinearHead | None = None
    # The places of the labels that it does not know.
    new_labels: tuple[int, ...] = ()
    # By example, where the pass has covered the validation rows.
    validation_vectors: Estimates | None = None
    # Whether it has class weights in it already.
    is_weighted: bool = False

    @property
    def competes(self) -> bool:
        """Whether the starting weights are a model that could be served."""
        return bool(self.kept or (self.heads and self.heads.can_be_trained_on))

    def apply(self, model: Any, data: TaskData) -> None:
        """Set the head from the training rows of `data`. Every process must call it."""
        if not self.competes:
            return
        weight, bias = ranks.on_first(partial(self._head, data))
        with torch.no_grad():
            model.head.weight.copy_(torch.from_numpy(weight))
            if data.outputs_take_offsets:
                model.head.bias.copy_(torch.from_numpy(bias))

    def _head(self, data: TaskData) -> LinearHead:
        train = data.splits["train"]
        if self.kept is None:
            assert self.heads is not None
            return self.heads.starting_head(train)
        head = (
            self.heads.beside(self.kept, self.new_labels, train)
            if self.heads and self.new_labels and self.heads.can_be_trained_on
            else self.kept
        )
        return head if self.is_weighted else head.calibrated(frozen.as_trained(data))

    def out_of_fold(self) -> Estimates | None:
        return self.heads.out_of_fold() if self.heads else None


def prepare_start(
    model: nn.Module, data: TaskData, device: torch.device, precision: str, *, may_cache: bool, with_baseline: bool
) -> Start:
    """Every process must call it. With `may_cache`, a run that trains only its head gets `data.cached_vectors`."""
    origin, head = getattr(model, "head_origin", None), linear_head(model)
    kept = _weights_of(head) if origin and origin.is_kept and head is not None and not data.is_old_run else None
    new_labels, is_weighted = tuple(getattr(origin, "new_labels", ())), getattr(origin, "is_weighted", False)
    start = Start(kept=kept, new_labels=new_labels, is_weighted=is_weighted)
    if not (frozen.offers_vectors(model, data) and data.learning_task.has_linear_models()):
        return start
    can_start = frozen.can_start(model, data)
    caches = may_cache and can_start and frozen.trains_only_its_head(model)
    rows = frozen.rows_to_freeze(model, data, at_any_cost=caches)
    has_all = with_baseline and bool(np.isin(np.concatenate(list(data.splits.values())), rows).all())
    fits_the_start = can_start and (kept is None or bool(start.new_labels))
    if len(rows) == 0 or not (has_all or caches or fits_the_start):
        return start
    validates = fits_the_start and data.has_rows_to_choose_on() and bool(np.isin(data.splits["validation"], rows).all())
    is_needed = {"train": True, "validation": validates, "test": False}
    # Each split has batches of its own, so that no baseline changes how the others are rounded.
    parts = [np.intersect1d(rows, part) for split, part in data.splits.items() if is_needed[split] or has_all or caches]
    # Scores from cached vectors must be those of the exported file. And fp16 could overflow, with no scaler to notice.
    exact = rows if precision != "bf16-mixed" or data.is_old_run else data.scored_rows if caches else rows[:0]
    passes = [(np.setdiff1d(part, exact), True) for part in parts] + [
        (np.intersect1d(part, exact), False) for part in parts
    ]
    batches = _frozen_pass(model, data, [each for each in passes if len(each[0])], device)
    vectors = Estimates(*data.row_layout.by_row(batches))
    if not can_start:
        return replace(start, baseline=partial(frozen.plain_baseline, vectors=vectors))
    if not np.isfinite(vectors.values).all():  # Training will name the cause.
        return start
    by_example = Estimates.joined([Estimates(*batch) for batch in batches])
    if caches:
        data.cached_vectors = by_example
    elif validates and len(examples := np.sort(data.row_layout.examples_of(data.splits["validation"]))):
        start = replace(start, validation_vectors=Estimates(examples, by_example.of(examples)))
    if not (heads := FrozenHeads(model, data, vectors)).has_rows:
        return start
    return replace(start, heads=heads, baseline=heads.baseline if has_all else None)


def _weights_of(head: Any) -> LinearHead:
    weight = head.weight.detach().double().numpy()
    bias = getattr(head, "bias", None)
    return LinearHead(weight, np.zeros(len(weight)) if bias is None else bias.detach().double().numpy())


def _batches_of(rows: np.ndarray, model: nn.Module, data: TaskData) -> list[np.ndarray]:
    layout = data.row_layout
    assert isinstance(layout, Encoded)
    if data.is_scored_unpadded:
        return list(layout.batches(rows))
    if not is_unpadded(model):
        return list(layout.padded_batches(rows))
    # Padding costs it nothing, and each call does.
    examples = layout.examples_of(rows)
    return [examples[start : start + data.batch_size] for start in range(0, len(examples), data.batch_size)]


def _frozen_pass(
    model: nn.Module, data: TaskData, passes: list[tuple[np.ndarray, bool]], device: torch.device
) -> list[Batch]:
    """Each pass has rows, and whether bf16 will do. The processes share batches that do not depend on their number."""
    rank, count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    own = [(_batches_of(rows, model, data)[rank::count], in_bf16) for rows, in_bf16 in passes]

    def own_share() -> list[Batch]:
        batches, hidden = [], {} if rank == 0 else {"disable": True}
        model.to(device).eval()
        with console.progress_bar("Frozen encoder", "batch", total=sum(len(each[0]) for each in own), **hidden) as bar:
            for groups, in_bf16 in own:
                with torch.autocast(device.type, torch.bfloat16) if in_bf16 else nullcontext():
                    for batch in frozen.vectors_of(model, data, groups, device):
                        batches.append(batch)
                        bar.update()
        model.cpu()
        return batches

    return [batch for share in ranks.gather(ranks.on_all(own_share)) for batch in share]
